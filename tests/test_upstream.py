"""Known defects, on ports of the reference that claim to be an SGLang release."""

import json
from dataclasses import replace

import pytest

from kvconform.conformance.upstream import DEFECTS
from kvconform.reference.allocators.mamba import MambaAllocator
from kvconform.reference.backend import REFERENCE

MINIMAL = "allocator.mamba/defect/mamba-clear-keeps-reserve"


class KeepsItsReserve(MambaAllocator):
    def clear(self):
        reserve = getattr(self, "reserve", [])
        super().clear()
        self.reserve = reserve


class AlsoLeaks(KeepsItsReserve):
    def free(self, free_index):
        super().free(free_index[:1])


def release(cls, version="0.5.19"):
    factories = {"allocator.mamba": cls}
    return replace(REFERENCE, name="fork", factories=factories, sglang_release=version, checks_calls=False)


STOCK, FIXED, WORSE = release(KeepsItsReserve), release(MambaAllocator), release(AlsoLeaks)


@pytest.fixture
def check(kvconform, tmp_path):
    def run(backend, *words):
        words = ["--backend", f"{__name__}:{backend}", "-k", "allocator.mamba", "--in-process", *words]
        code, output = kvconform("run", *words, "--report", tmp_path / "report")
        results = json.loads((tmp_path / "report" / "report.json").read_text())["backends"][0]["results"]
        return code, output, {each["case"]: each["outcome"] for each in results if each["outcome"] != "not run"}

    return run


def test_other_cases_steer_around_a_defect_and_pass(check):
    code, output, outcomes = check("STOCK", "--waivers", "upstream", "--seed", "7")
    assert code == 0, output
    assert [case for case, outcome in outcomes.items() if outcome == "waived"] == [MINIMAL]


def test_without_the_flag_the_failure_is_labelled(check):
    code, output, outcomes = check("STOCK", "--level", "smoke")
    assert (code, outcomes[MINIMAL]) == (1, "failed")
    assert "docs/sglang-defects.md#mamba-clear-keeps-reserve" in output


def test_a_fixed_defect_is_reported_and_fails_nothing(check):
    code, output, outcomes = check("FIXED", "--waivers", "upstream", "--level", "smoke")
    assert (code, outcomes[MINIMAL]) == (0, "passed")
    assert "fixed here: mamba-clear-keeps-reserve" in output


def test_a_second_bug_is_not_waived(check):
    code, _, outcomes = check("WORSE", "--waivers", "upstream", "--level", "smoke")
    assert code == 1
    assert "failed" in outcomes.values()


@pytest.mark.parametrize(
    ("version", "is_in"), [("0.5.21", True), ("0.5.21.post2+fork", True), ("0.5.22.dev3", True), ("0.5.22", False)]
)
def test_a_version_between_two_releases_may_have_the_defects_of_either(version, is_in):
    assert DEFECTS["decode-crash"].is_in(version) == is_in
