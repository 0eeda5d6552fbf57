"""`kvconform run`, `kvconform backends` and the pytest options."""

import re
import subprocess
import sys
from pathlib import Path
from random import Random

import pytest

from kvconform.backends import load_backend
from kvconform.conformance.allocators.workload import sample, workload_cases
from kvconform.conformance.catalog import COMPONENTS, all_cases
from kvconform.engine.runner import run
from kvconform.reference.backend import REFERENCE
from kvconform.scheduling.requests import Lengths

STORIES = ("--level", "smoke", "-k", "allocator.token/story or allocator.paged/story/merge")


def test_the_summary_tells_the_four_outcomes_apart_and_says_how_each_backend_ran(kvconform):
    code, output = kvconform(
        "run", "--backend", "tests.broken:token_only", "--backend", "triton", "--device", "cpu", *STORIES
    )
    assert code == 0
    assert re.search(
        r"token_only \(interpreted, cpu\): 3 passed, 0 failed, 3 unsupported, [1-9]\d+ not run; 21 steps", output
    )
    assert re.search(r"triton \(interpreted, cpu\): 6 passed, .*\n +\d+ kernels launched: decode 1, extend 5", output)


def test_a_run_that_compares_nothing_fails(kvconform):
    code, output = kvconform("run", "--backend", "tests.broken:token_only", "-k", "allocator.paged/story")
    assert code == 1
    assert "nothing was compared" in output
    assert kvconform("run", "--backend", "torch", "-k", "no-such-case")[0] != 0


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--backend", "tritn"], "unknown backend"),
        (["--backend", "no_such_module:backend"], "No module named 'no_such_module'"),
        (["--backend", "math:pi"], "not a Backend"),
        (["--backend", "torch", "--device", "cuda:99"], "device cuda:99 cannot be used here"),
        (["--workload", "missing.jsonl"], "missing.jsonl: cannot be read"),
    ],
)
def test_a_wrong_option_is_a_usage_error(kvconform, options, cause):
    code, output = kvconform("run", *options)
    assert code == pytest.ExitCode.USAGE_ERROR
    assert cause in output


def test_the_counts_of_parallel_workers_add_up():
    command = [sys.executable, "-m", "pytest", "conformance", "-n", "2", "--backend", "torch", *STORIES]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0
    assert "6 passed, 0 failed, 0 unsupported" in done.stdout


def test_backends_says_why_one_cannot_run(kvconform):
    code, output = kvconform("backends", "--device", "meta")
    assert code == 0
    assert re.search(r"reference +can run here: hardware, cpu", output)
    assert re.search(r"triton +cannot run here: device meta cannot be used here", output)


def test_case_ids_are_unique_and_name_their_component():
    ids = [case.id for case in all_cases()]
    assert len(ids) == len(set(ids))
    assert {name.partition("/")[0] for name in ids} == set(COMPONENTS)


@pytest.mark.parametrize("name", ["reference", "torch", "triton", "npu"])
def test_a_built_in_backend_has_every_component(name):
    assert set(load_backend(name, "cpu").factories) == set(COMPONENTS)


def test_the_seed_alone_decides_a_generated_scenario():
    (case,) = (case for case in all_cases() if case.id == "allocator.swa/traffic/page16")
    assert case.scenario(1) == case.scenario(1) != case.scenario(2)


def test_a_workload_allocates_every_token_of_its_requests(write_lines):
    lengths = [(20_000, 3), (0, 5), (17, 0), (5000, 700)]
    path = write_lines(
        *({"timestamp": 0, "input_length": prompt, "output_length": output} for prompt, output in lengths)
    )
    for case in workload_cases(path, "smoke"):
        scenario = case.scenario(0)
        outcome = run(type(scenario)(scenario.component, scenario.config, scenario.steps[:-1]), REFERENCE, REFERENCE)
        assert outcome.failure is None
        assert sum(len(call.returns.tensor) for call in outcome.calls if call.operation.returns) == 25_725


def test_a_sample_holds_the_longest_request():
    requests = [Lengths(length % 700, 1) for length in range(1000)]
    chosen = sample(requests, 20, Random(0))
    assert len(chosen) >= 20
    assert Lengths(699, 1) in chosen


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ({"input_length": 5}, "missing required field `output_length`"),
        ({"input_length": -5, "output_length": 1}, "Expected `int` >= 0"),
        ({"input_length": 2**40, "output_length": 1}, "past the limit"),
    ],
)
def test_a_wrong_workload_line_is_named(kvconform, write_lines, line, cause):
    path = write_lines({"input_length": 5, "output_length": 1}, line)
    code, output = kvconform("run", "--workload", path)
    assert code == pytest.ExitCode.USAGE_ERROR
    assert f"{path}:2: " in output
    assert cause in output
