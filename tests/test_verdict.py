"""Verdicts, waivers, shards and other orders."""

from pathlib import Path

import msgspec
import pytest

from kvconform.engine.errors import BadInputError
from kvconform.verdict import required
from kvconform.verdict.judge import judge
from kvconform.verdict.model import read_report
from kvconform.verdict.waivers import Waiver, read_waivers

SAMPLES = Path(__file__).parent / "samples"
FAILING = "allocator.token/story/freed-slots-go-to-the-back"


def test_a_whole_run_conforms_and_its_shards_merge_to_the_same(run_on, kvconform, tmp_path):
    for part in (1, 2):
        code, _, report = run_on("sound", "--shard", f"{part}/2", cases=None, report=f"part{part}")
        assert (code, report.backends[0].verdict) == (0, "incomplete")
    code, output = kvconform("merge", "part1", "part2", "--report", "whole")
    assert code == 0
    assert "verdict: conforms" in output
    assert kvconform("merge", "part1", "part1", "--report", "twice") == (
        2,
        "part1/report.json: shard 1/2 is there twice\n",
    )

    for mode in ("interpreted", "emulated"):
        report = read_report(tmp_path / "whole/report.json")
        report.backends[0].facts = msgspec.structs.replace(report.backends[0].facts, mode=mode)
        judge(report)
        assert report.backends[0].verdict == "passes"
        assert mode in report.backends[0].reasons[0]


def test_another_order_passes_only_when_asked_for_and_safety_is_still_checked(run_on):
    assert run_on("other_order", cases="freed-slots")[0] == 1
    code, output, report = run_on("other_order", "--order", "any", cases=None)
    assert (code, report.backends[0].verdict) == (0, "passes")
    assert "only the safety rules and the content were checked" in output
    code, output, _ = run_on("hands_out_twice", "--order", "any", cases="traffic/page1-sorted")
    assert code == 1
    assert "one-owner" in output


def test_a_waived_failure_passes_the_run(run_on):
    code, _, report = run_on("other_order", "--waivers", SAMPLES / "waivers-1.toml", cases="freed-slots")
    assert code == 0
    assert [each.case for each in report.backends[0].results if each.outcome == "waived"] == [FAILING]


@pytest.mark.parametrize(
    ("waiver", "problem"),
    [
        ({"case": "allocator.token/story/no-such-*"}, "there is no such case"),
        ({"rule": "no.such-rule"}, "there is no such rule"),
        ({"case": FAILING, "expires": "2020-01-01"}, "expired on 2020-01-01"),
        ({"case": "allocator.token/trace/0000"}, "covers only passing cases"),
        ({"case": FAILING, "rule": "call.no-crash"}, "fail on other rules"),
    ],
)
def test_a_waiver_that_does_no_work_fails_the_run(waiver, problem):
    report = read_report(SAMPLES / "report-1.json")
    judge(report)
    assert not report.failed()
    report.waivers.append(msgspec.convert({"reason": "why"} | waiver, Waiver))
    judge(report)
    assert report.failed()
    assert problem in report.problems[0]


def test_a_stored_report_opens_whole():
    path = SAMPLES / "report-1.json"
    assert msgspec.json.decode(msgspec.json.encode(read_report(path))) == msgspec.json.decode(path.read_bytes())


def test_waivers_as_windows_saves_them_are_the_same(tmp_path):
    text = (SAMPLES / "waivers-1.toml").read_text()
    (tmp_path / "saved.toml").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert read_waivers(tmp_path / "saved.toml") == read_waivers(SAMPLES / "waivers-1.toml") != []


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('[[waiver]]\nreason = "why"', "needs a `case`, a `rule`"),
        ('[[waiver]]\ncase = "*"', "`reason`"),
        ('[[waivers]]\ncase = "*"', "unknown field `waivers`"),
        ('format = "kvconform-waivers/2"', "kvconform-waivers/2"),
        ("[[waiver]\n", "line 1"),
    ],
)
def test_a_wrong_waiver_file_names_the_cause(tmp_path, text, cause):
    (tmp_path / "waivers.toml").write_text(text)
    with pytest.raises(BadInputError, match=cause):
        read_waivers(tmp_path / "waivers.toml")


def test_the_list_of_required_cases_is_current():
    assert required.PATH.read_text() == required.from_catalog(), "run python -m kvconform.verdict.required"
