import json

import pytest

from kvconform.cli import main


@pytest.fixture
def kvconform(capfd, monkeypatch, tmp_path):
    """Runs the command line in this process, in an empty folder. Gives the exit code and all that it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)

    def call(*arguments):
        code = main([str(argument) for argument in arguments])
        return code, "".join(capfd.readouterr())

    return call


@pytest.fixture
def write_lines(tmp_path):
    def write(*lines, name="input.jsonl"):
        path = tmp_path / name
        path.write_text("".join(f"{line if isinstance(line, str) else json.dumps(line)}\n" for line in lines))
        return path

    return write
