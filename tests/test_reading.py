"""What a run tells its reader: failures by cause, a folder that can be sent, and the difference of two reports."""

import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from kvconform.engine.report import without_paths
from tests.verdict_ports import TOKEN

STORY = f"{TOKEN}/story/freed-slots"
STORIES = f"{TOKEN}/story/"
FIRST_RELEASE = Path(__file__).parent / "samples/report-1.json"


def test_failures_of_one_cause_show_one_example_and_a_count(run_port):
    _, output, _ = run_port("one_off", f"{STORIES} or {TOKEN}/trace/000")
    assert f"9 cases of {TOKEN} failed: allocator.alloc, result, token N" in output
    assert re.findall(r"^trace .*\((.*)\)$", output, re.MULTILINE) == ["1 step"]


@pytest.mark.parametrize(
    ("port", "line"),
    [("refuses", r"seen +None \(a refusal\)"), ("refuses_too_late", "where .*, after the call was refused")],
)
def test_a_refused_call_says_that_it_was_refused(run_port, port, line):
    assert re.search(line, run_port(port, STORY)[1])


def test_a_report_has_no_absolute_path_and_its_traces_replay_from_a_copy(run_port, kvconform, tmp_path, monkeypatch):
    run_port("names_a_file", STORY, "--failures", tmp_path / "else where", report=tmp_path / "my report")
    assert kvconform("merge", tmp_path / "my report", "--report", "sent")[0] == 1
    shutil.rmtree(tmp_path / "else where")
    for folder in ("my report", "sent"):
        texts = {path.suffix: path.read_text() for path in (tmp_path / folder).rglob("*.*")}
        assert texts.keys() == {".json", ".jsonl", ".xml", ".html"}
        for text in texts.values():
            assert "no firmware in .../chip.bin" in text
            assert [each for each in (tmp_path.name, sys.prefix, str(Path(__file__).parent)) if each in text] == []
    monkeypatch.chdir(tmp_path / "sent")
    program, *command = shlex.split(re.search(r"^replay +([^<]*)", texts[".xml"], re.MULTILINE)[1])
    code, output = kvconform(*command, "--in-process")
    assert (program, code, "no firmware" in output) == ("kvconform", 1, True)


@pytest.mark.parametrize(
    ("text", "sent"),
    [
        ('File "/home/me/port/alloc.py", line 3', 'File ".../alloc.py", line 3'),
        ("PATH=/opt/a/bin:/usr/lib/x", "PATH=.../bin:.../x"),
        ("file:///home/me/x.so", "file://.../x.so"),
        ("https://example.com/tracker/1", "https://example.com/tracker/1"),
        ("pool.mha/story/x, */sweep/* and 1/2", "pool.mha/story/x, */sweep/* and 1/2"),
    ],
)
def test_only_absolute_paths_are_cut(text, sent):
    assert without_paths(text) == sent


def test_diff_gives_what_newly_fails_newly_passes_and_is_lost(run_port, kvconform):
    for port in ("sound", "never_clears", "without_clear"):
        run_port(port, STORIES, report=port)
    clears = f"{STORIES}a-group-holds-and-clear-drops-it"

    def diff(old, new):
        code, output = kvconform("diff", old, new)
        return code, output.splitlines()[2:]

    nothing = ["newly failing: 0 cases", "newly passing: 0 cases", "coverage lost: none"]
    assert diff("never_clears", "never_clears/report.json") == (0, nothing)
    assert diff("never_clears", "sound") == (0, [nothing[0], "newly passing: 1 case", f"  {clears}", nothing[2]])
    code, lines = diff("sound", "never_clears")
    assert (code, lines[0], lines[2].strip()) == (1, "newly failing: 1 case", clears)
    for old in ("sound", "never_clears"):  # Leaving out the call that fails is no fix.
        lost = ["coverage lost:", f"  1 case that ran before, now unsupported: {clears}"]
        code, lines = diff(old, "without_clear")
        assert (code, lines[:4]) == (1, nothing[:2] + lost)


def test_diff_sees_a_loss_in_a_case_that_still_passes(run_port, kvconform):
    for port in ("sound", "without_groups"):
        assert run_port(port, f"{TOKEN}/traffic/page1", report=port)[0] == 0
    code, output = kvconform("diff", "sound", "without_groups")
    assert (code, f"{TOKEN} is no longer compared with free_group_" in output) == (1, True)


def test_diff_names_a_file_that_is_no_report(kvconform, tmp_path):
    (tmp_path / "other.json").write_text('{"format": "kvconform-report/2"}')
    for name, cause in {"other.json": "unknown format", "missing": "cannot be read"}.items():
        code, output = kvconform("diff", FIRST_RELEASE, name)
        assert (code, output.startswith(name), cause in output) == (2, True, True)


def test_a_report_of_the_first_release_can_be_merged_and_compared(kvconform, tmp_path):
    code, output = kvconform("merge", FIRST_RELEASE, "--report", "again")
    assert (code, "the report has no record of what its cases compared" in output) == (0, True)
    assert "The slots of one call come back to front." in (tmp_path / "again/report.html").read_text()
    assert kvconform("diff", FIRST_RELEASE, "again")[0] == 0
