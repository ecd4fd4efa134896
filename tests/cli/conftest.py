import json
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from autoremat.cli import app


class Shell:
    """Runs command lines in this process, in a folder that holds `nets.py`."""

    def run(self, line, status=0):
        result = CliRunner().invoke(app, shlex.split(line), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    def json(self, line, status=0):
        return json.loads(self.run(f"{line} --json", status).stdout)

    def error(self, line, status=2):
        """The one line with which a command fails."""
        result = self.run(line, status)
        assert result.stdout == ""
        (message,) = result.stderr.splitlines()
        return message


@pytest.fixture
def shell(tmp_path, monkeypatch):
    shutil.copy(Path(__file__).with_name("nets.py"), tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return Shell()


@pytest.fixture
def stored_plan(tmp_path):
    source = Path(__file__).parents[1] / "data" / "plan-v1.json"
    return Path(shutil.copy(source, tmp_path / "stored.json"))
