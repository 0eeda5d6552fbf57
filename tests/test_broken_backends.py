"""A planted bug fails on the right rule, shrinks, and replays."""

import re
import shlex
import subprocess
from pathlib import Path

import pytest

from kvconform.backends import load_backend
from kvconform.conformance.catalog import all_cases
from kvconform.engine.runner import run
from kvconform.engine.shrink import shrink
from kvconform.fixtures import TRACES
from kvconform.reference.backend import REFERENCE

CASES = {case.id: case for case in all_cases()}


def fields(report, *names):
    return [re.search(rf"^{name} +(.*)$", report, re.MULTILINE)[1] for name in names]


@pytest.mark.parametrize(
    ("backend", "case", "rule"),
    [
        ("index_off", "allocator.paged/traffic/page16", "allocator.extend"),
        ("index_off", "allocator.paged/trace/0001", "allocator.extend"),
        ("index_off", "allocator.swa/sweep/extend-page4", "allocator.extend"),
        ("stray_byte", "pool.mha/traffic/bfloat16-page16", "pool.stray-write"),
        ("scales_in_place", "pool.mha/story/k-and-v-are-one-tensor", "call.inputs-unchanged"),
        ("rounds_once", "pool.mha/cast/bfloat16-to-float8_e4m3fn-in-range-scale0.3", "pool.cast"),
        ("reuses_its_result", "allocator.paged/sweep/decode-page4", "call.results-last"),
        ("narrow_indices", "allocator.paged/traffic/page16", "allocator.extend"),
        ("raises", "allocator.token/traffic/page1", "call.completes"),
    ],
)
def test_a_planted_bug_breaks_its_rule_within_five_steps(backend, case, rule):
    candidate = load_backend(f"tests.broken:{backend}", "cpu")
    failed = run(CASES[case].scenario(0), REFERENCE, candidate)
    assert failed.failure.rule.id == rule
    small = shrink(failed, REFERENCE, candidate, seconds=30)
    assert small.failure.rule.id == rule
    assert len(small.calls) <= 5


@pytest.mark.parametrize(
    ("backend", "selection", "place"),
    [
        ("index_off", "allocator.paged/traffic/page16-sorted", r"result, request \d+, position \d+"),
        ("stray_byte", "pool.mla/traffic/bfloat16-page16", r"kv, layer \d+, slot \d+ \(page \d+, offset \d+\), head 0"),
    ],
)
def test_the_printed_command_replays_the_same_failure(kvconform, backend, selection, place):
    code, report = kvconform("run", "--backend", f"tests.broken:{backend}", "--level", "smoke", "-k", selection)
    assert code == 1
    assert re.match(place, *fields(report, "where"))
    command = shlex.split(*fields(report, "replay"))
    trace = Path(command[-3])
    assert len(trace.read_text().splitlines()) - 1 <= 5

    replayed = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert replayed.returncode == 1
    same = ("rule", "where", "due", "seen")
    assert fields(replayed.stdout, *same) == fields(report, *same)
    assert kvconform("replay", trace, "--backend", "triton", "--backend", "reference")[0] == 0


def test_replay_shrinks_a_long_trace(kvconform):
    backend = ("--backend", "tests.broken:raises")
    code, report = kvconform("replay", TRACES / "allocator.paged" / "0000.jsonl.gz", *backend)
    assert code == 1
    assert fields(report, "seen") == ["RuntimeError: device lost"]
    (shrunk,) = Path("kvconform-failures").iterdir()
    assert len(shrunk.read_text().splitlines()) - 1 == 2
    assert kvconform("replay", shrunk, *backend)[0] == 1
