"""The suite and the commands on the simulated devices."""

import json
import re
import shlex

import pytest

from kvconform.backends import load_backend
from kvconform.conformance.catalog import all_cases
from kvconform.engine import runner
from kvconform.fixtures import TRACES
from kvconform.reference.backend import REFERENCE
from kvconform.verdict.model import read_report

DECODES = ("-k", "allocator.paged/story/decode", "--level", "smoke")


@pytest.mark.parametrize(
    ("port", "seen"), [("mixes_devices", "on the same device"), ("uses_numpy", "can't convert cuda:0 device type")]
)
def test_a_port_that_is_right_on_a_cpu_fails_with_a_trace(kvconform, port, seen):
    selection = ("--backend", f"tests.device_ports:{port}", "-k", "allocator.paged/story/two-requests and not debug")
    assert kvconform("run", *selection, "--device", "cpu")[0] == 0
    code, output = kvconform("run", *selection, "--device", "sim-cuda")
    assert (code, seen in output, "port (emulated, sim-cuda)" in output) == (1, True, True)
    replay = shlex.split(re.search(r"^replay +.* (replay .*)$", output, re.MULTILINE)[1])
    assert (replay[-1], kvconform(*replay)[0], kvconform(*replay[:-1], "cpu")[0]) == ("sim-cuda", 1, 0)


def test_any_triton_kernel_is_interpreted_and_needs_memory_that_the_device_can_reach(kvconform):
    code, output = kvconform("run", "--backend", "tests.device_ports:plain_triton", "--device", "sim-cuda", *DECODES)
    assert (code, "3 passed, 0 failed" in output) == (0, True)
    port = "tests.device_ports:passes_host_memory"
    code, output = kvconform("run", "--backend", port, "--device", "sim-cuda", *DECODES, "-x")
    assert (code, "kernel _copy cannot reach argument 1, which is in pageable host memory" in output) == (1, True)


def test_an_invariant_that_is_given_a_device_result_fails_on_a_simulated_device(monkeypatch):
    """The pool's invariant computes with CPU tensors, so the runner must bring each result to the host first."""
    scenario = next(case for case in all_cases() if case.id == "pool.mla/traffic/bfloat16-page16").scenario(0)
    assert runner.run(scenario, REFERENCE, load_backend("torch", "sim-cuda")).failure is None
    monkeypatch.setattr(runner, "to_host", lambda value: value)
    assert runner.run(scenario, REFERENCE, load_backend("torch", "cpu")).failure is None
    with pytest.raises(RuntimeError, match="on the same device"):
        runner.run(scenario, REFERENCE, load_backend("torch", "sim-cuda"))


@pytest.mark.parametrize("device", ["sim-cuda", "sim-npu"])
def test_a_whole_run_passes_and_never_conforms(kvconform, tmp_path, device):
    code, output = kvconform("run", "--backend", "tests.unruly:sound", "--device", device, "--report", "report")
    (backend,) = read_report(tmp_path / "report" / "report.json").backends
    assert (code, backend.verdict, backend.facts.mode, backend.facts.device) == (0, "passes", "emulated", device)
    assert re.search(r"the simulated device counted \d+ waits, [1-9]\d* launches, \d+ uploads", output)


@pytest.mark.parametrize(("backend", "device"), [("torch", "sim-cuda"), ("npu", "sim-npu")])
def test_the_other_commands(kvconform, backend, device):
    choice = ("--backend", backend, "--device", device)
    assert f"on {backend} (emulated, {device})" in kvconform("replay", TRACES / "pool.mha/0000.jsonl.gz", *choice)[1]
    code, output = kvconform(
        "workload", *choice, "--check", "--limit", 2, "--pool-size", 64, "--page-size", 4, "--json"
    )
    assert (code, json.loads(output)["mode"], json.loads(output)["device"]) == (0, "emulated", device)
    code, output = kvconform("compare", *choice, "--against", "none")
    assert (code, "is emulated here, so its times would mean nothing" in output) == (2, True)
