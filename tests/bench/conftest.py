import sys
from types import SimpleNamespace

import pytest

from guard.cli.main import main


@pytest.fixture
def bench(monkeypatch, capsys):
    """`guard bench ...` in this process."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["guard", "bench", *map(str, arguments)])
        with pytest.raises(SystemExit) as ending:
            main()
        out, err = capsys.readouterr()
        return SimpleNamespace(code=ending.value.code, out=out, err=err)

    return run
