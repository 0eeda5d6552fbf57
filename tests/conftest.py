import json

import pytest

from kvconform.cli import main
from kvconform.devices import close_simulation
from kvconform.verdict.model import read_report


@pytest.fixture(autouse=True)
def _no_simulation_outlasts_a_test():
    yield
    close_simulation()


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


@pytest.fixture
def run_on(kvconform, tmp_path):
    """Runs cases of the token allocator on a backend of tests/unruly.py. Gives the exit code, output and report."""

    def call(name, *options, cases="story", report="report"):
        selection = ["-k", f"allocator.token/ and ({cases}) and not /debug/"] if cases else ["-k", "allocator.token/"]
        arguments = ["--backend", f"tests.unruly:{name}", "--device", "cpu", "--report", report, *selection, *options]
        code, output = kvconform("run", *arguments)
        path = tmp_path / report / "report.json"
        return code, output, read_report(path) if path.exists() else None

    return call


@pytest.fixture
def run_port(kvconform, tmp_path):
    """Runs the cases that `-k` selects on a port of tests/verdict_ports.py. Gives the exit code, output and report."""

    def call(name, cases, *options, report="report", device="cpu", in_process=True):
        arguments = ["--backend", f"tests.verdict_ports:{name}", "--device", device, "--report", report, "-k", cases]
        code, output = kvconform("run", *arguments, *["--in-process"] * in_process, *options)
        return code, output, read_report(tmp_path / report / "report.json")

    return call


@pytest.fixture
def waivers(tmp_path):
    """Writes a file with one waiver that has these keys, and gives the options that apply it."""

    def write(**keys):
        lines = [f"{key} = {json.dumps(value)}" for key, value in {"reason": "known", **keys}.items()]
        (tmp_path / "waivers.toml").write_text("\n".join(["[[waiver]]", *lines]))
        return "--waivers", tmp_path / "waivers.toml"

    return write
