"""A backend that crashes or hangs is one case's outcome, and the report is whole."""

import re
import shlex
from xml.etree import ElementTree

import pytest

CLEARS = "story/a-group-holds-and-clear-drops-it"


def outcomes(report):
    return {
        each.case.partition("/")[2]: each.outcome for each in report.backends[0].results if each.outcome != "not run"
    }


def test_a_crash_names_its_step_leaves_a_trace_and_the_run_goes_on(run_on, kvconform, tmp_path):
    code, output, report = run_on("segfaults", cases=f"{CLEARS} or trace/0001")
    assert code == 1
    assert outcomes(report) == {CLEARS: "crashed", "trace/0001": "passed"}
    assert re.search(r"step +1 \(shrunk from \d+ steps\): clear", output)
    assert "a crash: signal 11" in output
    assert ElementTree.parse(tmp_path / "report/junit.xml").find("testsuite").get("errors") == "1"

    command = shlex.split(re.search(r"replay +.*? (replay .*)", output)[1])
    code, output = kvconform(*command)
    assert code == 1
    assert "call.no-crash" in output


def test_a_hang_ends_at_the_time_limit(run_on, tmp_path):
    code, output, report = run_on("hangs", "--time-limit", "5", cases=f"{CLEARS} or trace/0001")
    assert code == 1
    assert outcomes(report) == {CLEARS: "timed out", "trace/0001": "passed"}
    assert re.search(r"step +\d+: clear.*\nwhere +unruly.py", output)
    assert len(list((tmp_path / "report/traces").iterdir())) == 1


def test_a_dead_device_stops_the_run_with_one_message(run_on):
    code, _, report = run_on("kills_the_device", cases=f"{CLEARS} or sweep")
    assert code == 1
    assert outcomes(report) == {CLEARS: "crashed"}
    (problem,) = report.problems
    assert "the device is dead" in problem
    assert "no answer from the card" in problem


@pytest.mark.parametrize(("name", "cause"), [("crashes_on_import", "signal 11"), ("raises_on_import", "libdriver.so")])
def test_a_backend_that_does_not_load_fails_with_a_whole_report(run_on, tmp_path, name, cause):
    code, output, report = run_on(name)
    assert code != 0
    assert cause in output
    assert report.backends[0].verdict == "fails"
    assert cause in (tmp_path / "report/report.html").read_text()


def test_a_signature_that_does_not_fit_is_named(run_on):
    _, _, report = run_on("wrong_signature", cases="freed-slots")
    (result,) = (each for each in report.backends[0].results if each.outcome == "failed")
    assert result.broken_rule == "call.signature"
    assert "alloc(" in result.message
