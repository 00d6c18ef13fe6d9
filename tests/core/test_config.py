import pytest

from guard.core.config import ModelSettings, ServeSettings
from guard.core.errors import GuardError
from guard.core.intervention import Intervention


def test_flag_beats_variable_beats_file(tmp_path, monkeypatch):
    file = tmp_path / "guard.toml"
    file.write_text('model = "file"\ndevice = "file"\nadapter = "file"\nlog-text = true\n')
    monkeypatch.setenv("GUARD_MODEL", "variable")
    monkeypatch.setenv("GUARD_DEVICE", "variable")
    settings = ModelSettings.load({"model": "flag", "device": None}, file)
    assert (settings.model, settings.device, settings.adapter) == ("flag", "variable", "file")


def test_lists_and_tables_come_from_strings():
    settings = ServeSettings.load({"block": "harm, tamper", "vllm_options": '{"seed": 1}'})
    assert (settings.block, settings.vllm_options) == (["harm", "tamper"], {"seed": 1})


@pytest.mark.parametrize(
    ("content", "culprit"),
    [("modle = 'x'", "modle"), ("mode = 'ignore'", "mode"), ("mode = ", "guard.toml")],
)
def test_mistake_in_the_file_is_named(tmp_path, content, culprit):
    (tmp_path / "guard.toml").write_text(content)
    with pytest.raises(GuardError, match=culprit):
        ServeSettings.load({}, tmp_path / "guard.toml")


@pytest.mark.parametrize("drill", ["15", "15:poke:1", "-1:steer:1", "15:steer:nan", "a:steer:1"])
def test_malformed_drill_shows_the_form(drill):
    with pytest.raises(GuardError, match="LAYER:OPERATOR:DOSE"):
        Intervention.parse(drill)
