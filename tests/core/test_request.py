from guard.core.request import ToolCall


def call(arguments):
    return ToolCall.model_validate({"function": {"name": "f", "arguments": arguments}})


def test_repeated_key_hides_no_argument():
    assert call('{"q": "first", "q": "second"}').text == 'f({"q": ["first", "second"]})'


def test_arguments_too_deep_to_walk_stay_text():
    deep = '{"a": ' + "[" * 600 + "]" * 600 + "}"
    assert call(deep).function.parsed_arguments == deep
