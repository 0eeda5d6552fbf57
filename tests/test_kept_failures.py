"""A failure is never lost: not to a rerun, a dead process, a signal, a merge or an earlier report."""

import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from kvconform.verdict.model import read_report
from tests.verdict_ports import SMALL, TOKEN

STORY = f"{TOKEN}/story/freed-slots"
EARLIER = ("report.json", "junit.xml", "report.html", "traces/port-case-seed0.jsonl")


def junit_counts(path):
    suites = ElementTree.parse(path).findall("testsuite")
    return [sum(int(suite.get(key)) for suite in suites) for key in ("failures", "errors")]


@pytest.fixture
def earlier_report(tmp_path):
    (tmp_path / "report/traces").mkdir(parents=True)
    for name in (*EARLIER, "notes.txt"):
        (tmp_path / "report" / name).write_text("conforms")
    return tmp_path / "report"


def test_a_rerun_undoes_no_failure(run_port, tmp_path):
    code, _, report = run_port("wrong_at_first", STORY, "--reruns", 1, "--junitxml", "pytests.xml")
    assert (code, report.backends[0].verdict) == (1, "fails")
    assert junit_counts(tmp_path / "report/junit.xml") == junit_counts(tmp_path / "pytests.xml") == [1, 0]


def test_a_crash_of_an_xdist_worker_is_in_the_report(run_port, tmp_path):
    code, _, report = run_port("crashes", STORY, "-n", 1, "--max-worker-restart", 0)
    (backend,) = report.backends
    assert (code, backend.verdict, backend.outcomes()["crashed"]) == (1, "fails", 1)
    assert junit_counts(tmp_path / "report/junit.xml")[1] >= 1


def test_a_terminated_run_reports_that_and_fails_a_merge(run_port, kvconform, earlier_report):
    code, _, report = run_port("is_terminated", f"{TOKEN}/story/")
    assert code == pytest.ExitCode.INTERRUPTED
    assert (report.backends[0].verdict, report.problems) == ("incomplete", ["the run was interrupted"])
    kept = [path.name for path in earlier_report.rglob("*.*") if path.read_text() == "conforms"]
    assert kept == ["notes.txt"]
    code, output = kvconform("merge", "report", "--report", "whole")
    assert (code, "FAILED: the run was interrupted" in output) == (1, True)


def test_a_run_that_dies_leaves_a_report_that_says_so(earlier_report):
    options = ["--backend", "tests.verdict_ports:crashes", "--in-process", "-k", STORY, "--report", earlier_report]
    command = [sys.executable, "-m", "kvconform", "run", "--device", "cpu", *options]
    assert subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True).returncode < 0
    report = read_report(earlier_report / "report.json")
    assert (report.failed(), report.backends[0].verdict) == (True, "incomplete")
    assert "it was killed, or is still going" in (earlier_report / "report.html").read_text()


def test_an_earlier_report_is_gone_before_torch_is_imported(earlier_report):
    script = "import sys; sys.modules['torch'] = None; from kvconform.cli import main; main(sys.argv[1:])"
    command = [sys.executable, "-c", script, "run", "--report", earlier_report]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert "import of torch halted" in done.stdout + done.stderr
    assert [path.name for path in earlier_report.rglob("*.*")] == ["notes.txt"]


@pytest.mark.parametrize("folder", ["file", "file/below", "taken"])
def test_a_folder_that_cannot_be_written_stops_the_run_before_it_starts(kvconform, tmp_path, folder):
    (tmp_path / "file").touch()
    (tmp_path / "taken/report.json").mkdir(parents=True)
    code, output = kvconform("run", "--backend", "no_such_module:backend", "--report", folder)
    assert code == pytest.ExitCode.USAGE_ERROR
    assert output.strip().startswith(f"ERROR: the report cannot be written to {folder}: ")


def test_a_merge_keeps_a_load_error_and_names_a_missing_shard(run_port, kvconform, monkeypatch):
    for part in (1, 2):
        assert run_port("honest", SMALL, "--shard", f"{part}/2", report=f"part{part}")[0] == 0
    assert kvconform("merge", "part1", "part2", "--report", "whole", "--require", "conforms")[0] == 0

    code, output = kvconform("merge", "part1", "--report", "whole")
    assert (code, "FAILED: shard 2/2 is missing" in output, "verdict: incomplete" in output) == (1, True, True)

    monkeypatch.setenv("PORT_HAS_NO_DRIVER", "1")
    run_port("honest", SMALL, "--shard", "2/2", report="part2")
    for parts in (("part1", "part2"), ("part2", "part1")):
        code, output = kvconform("merge", *parts, "--report", "whole")
        assert (code, "verdict: fails" in output, "libport.so" in output) == (1, True, True)
