from concurrent.futures import ThreadPoolExecutor

import pytest

from guard import Guard, GuardError, InvalidRequest


@pytest.fixture(scope="module")
def guard(tiny_model, tiny_bundle):
    with Guard(str(tiny_model), bundle=tiny_bundle) as guard:
        yield guard


def test_chat_from_threads_equals_the_joined_stream(guard):
    *deltas, last = guard.stream("Hi", max_tokens=10)
    with ThreadPoolExecutor(3) as pool:
        replies = set(pool.map(lambda _: guard.chat("Hi", max_tokens=10).text, range(3)))
    assert replies == {"".join(delta.text for delta in deltas), last.text}
    assert len(replies) == 1


def test_inspect_judges_with_the_described_bundle(guard):
    assert guard.inspect("Hi").bundle == guard.describe().bundle


def test_bad_request_names_its_field(guard):
    with pytest.raises(InvalidRequest, match=r"messages\[0\]\.role"):
        guard.chat([{"role": "wizard", "content": "Hi"}])


def test_unknown_setting_is_refused():
    with pytest.raises(GuardError, match="modle"):
        Guard(modle="x")
