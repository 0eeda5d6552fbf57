"""The benchmarks' own machinery. No assertion here depends on how long anything takes."""

import json
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import replace
from itertools import count, cycle
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
import torch

from kvconform.backends import load_backend
from kvconform.benchmarks import pace, timing
from kvconform.benchmarks.compare import cpu_targets, gpu_targets
from kvconform.benchmarks.compare.plot import Line, plot
from kvconform.benchmarks.compare.session import Race, Session
from kvconform.benchmarks.compare.workload import Replay
from kvconform.benchmarks.job import Trial, WrongResultError
from kvconform.benchmarks.jobs import JOBS
from kvconform.optimized.backend import assemble
from kvconform.optimized.kernels import cpu

CPU = torch.device("cpu")
TORCH = load_backend("torch", "cpu")
QUICK = ("--device", "cpu", "--seconds", "0.001")

OFF_BY_ONE = assemble("off_by_one", replace(cpu.KERNELS, decode=lambda *a: cpu.KERNELS.decode(*a) + 1), CPU, "hardware")


@pytest.fixture(autouse=True)
def _keep_threads():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def test_bench_times_only_right_results_on_hardware(kvconform, tmp_path):
    backends = [word for name in ("torch", "triton", f"{__name__}:OFF_BY_ONE") for word in ("--backend", name)]
    options = ["-k", "paged/decode", "-rs", "--in-process", "--benchmark-max-time=0.001", "--benchmark-json=times.json"]
    code, output = kvconform("bench", "--device", "cpu", *backends, *options)
    assert code == 1
    assert "1 failed, 1 passed, 1 skipped" in output
    assert "allocator.paged/decode on off_by_one, round 1, slots, element 0: due " in output
    assert "triton is interpreted here, so it is not timed" in output
    timed = json.loads((tmp_path / "times.json").read_text())["benchmarks"]
    assert [each["name"] for each in timed] == ["test_speed[torch-allocator.paged/decode]"]


def test_a_restore_that_does_nothing_is_found():
    job = JOBS["allocator.paged/extend"]
    forgetful = replace(job, make=lambda *on: replace(job.make(*on), restore=lambda: None))
    with pytest.raises(WrongResultError, match="round 2"):
        forgetful.checked(TORCH, job.due(TORCH))


@pytest.mark.parametrize(("rival", "cell"), [("triton", "interpreted"), (f"{__name__}:OFF_BY_ONE", "wrong result")])
def test_compare_gives_no_time_to_such_a_rival(kvconform, tmp_path, rival, cell):
    _, output = kvconform("compare", *QUICK, "--targets", "gpu", "--only", "paged/decode", "--against", rival)
    text = (tmp_path / "kvconform-speed" / "comparison.md").read_text(encoding="utf-8")
    assert text in output
    assert f" | {cell} |  |" in text
    assert "| not measured |" in text


@pytest.mark.parametrize(
    ("options", "code", "message"),
    [
        (["--backend", "triton"], 2, "backend triton is interpreted here"),
        (["--against", "npu"], 2, "backend npu is emulated here"),
        (["--against", "nothing"], 2, "backend nothing: unknown backend"),
        (["--only", "nothing"], 2, "no job has nothing in its id"),
        (["--workload", "missing.jsonl"], 2, "missing.jsonl"),
        (["--against", "none", "--only", "paged/decode", "--backend", f"{__name__}:OFF_BY_ONE"], 1, "round 1, slots"),
    ],
)
def test_compare_refuses(kvconform, tmp_path, options, code, message):
    result = kvconform("compare", *QUICK, *options)
    assert result[0] == code
    assert message in result[1]
    assert not list(tmp_path.rglob("comparison.md"))


def test_compare_replays_a_file(kvconform, write_lines, monkeypatch):
    monkeypatch.setitem(JOBS, "workload/prefill-only", JOBS["workload/prefill-only"].resized(3))
    path = write_lines(*({"input_length": 600, "output_length": 1, "hash_ids": [0, at]} for at in (1, 2, 3)))
    _, output = kvconform("compare", *QUICK, "--only", "prefill-only", "--against", "torch", "--workload", path)
    for page_size in (1, 16, 64):
        assert f"a request of input.jsonl (3 in all), prefill only, page {page_size}," in output


def test_targets_are_judged_by_the_figures(monkeypatch):
    monkeypatch.setattr(cpu_targets, "_time_help", lambda: 0.6)
    figures = {
        "allocator.token/alloc-free": (1.0, 50.0, None, (12.0, 1.0)),
        "allocator.paged/alloc-free": (1.0, 9.9, None, (12.1, 1.0)),
        "pool.mha/store": (1.0, "interpreted", None),
        "cache.radix/match": (1.0, 0.9, None),
    }
    session = Session(TORCH, TORCH, 0, {name: Race(JOBS[name], *each) for name, each in figures.items()})
    lines = [Line("flat", {17: 2.0, 23: 3.0}, False, False), Line("steep", {17: 2.0, 23: 3.1}, False, False)]
    targets = list(cpu_targets.targets(session, lines, [Replay("a file", 1, 64, 1.0, 8.0)]))
    assert [target.met for target in targets] == [True, False, None, True, True, False, False, False, True, False]
    assert targets[6].measured == "0 of 1; not `cache.radix/match` 0.90x"


def test_the_least_time_is_of_the_call_alone(monkeypatch):
    state = SimpleNamespace(now=0.0, costs=count(3))
    monkeypatch.setattr(time, "process_time", lambda: state.now)

    def spend(seconds):
        state.now += seconds

    trials = [Trial(lambda: spend(next(state.costs)), restore=lambda: spend(100)), Trial(lambda: spend(2**-16))]
    assert timing.least_times(trials, CPU, 1e-3) == [3, 2**-16]


def test_growth_compares_a_large_call_with_the_mean_of_the_small_ones(monkeypatch):
    state = SimpleNamespace(now=0.0, costs=cycle([1, 3]))
    monkeypatch.setattr(time, "process_time", lambda: state.now)

    def spend(seconds):
        state.now += seconds

    small, large = Trial(lambda: spend(next(state.costs)), restore=lambda: spend(100)), Trial(lambda: spend(22))
    assert timing.time_growth(small, large, 10, CPU) == 11


@pytest.mark.parametrize("slowdown", [1, 2])
def test_the_paced_clock_takes_out_what_slows_the_yardstick(monkeypatch, slowdown):
    state = SimpleNamespace(now=0.0)
    monkeypatch.setattr(time, "process_time", lambda: state.now)
    monkeypatch.setattr(pace, "_rate", 1.0)
    monkeypatch.setattr(pace, "_small_calls", lambda: setattr(state, "now", state.now + 50e-6 * slowdown))
    pace.restore_and_set_pace(Trial(list))
    start = pace.paced_time()
    state.now += 7 * slowdown
    assert pace.paced_time() - start == pytest.approx(7)


def test_on_an_accelerator_the_paced_clock_counts_the_wait_for_the_device(monkeypatch):
    state = SimpleNamespace(wall=0.0)
    monkeypatch.setattr(time, "process_time", lambda: 0.0)
    monkeypatch.setattr(time, "perf_counter", lambda: state.wall)
    monkeypatch.setattr(pace, "_rate", 0.5)
    monkeypatch.setattr(pace, "_device", CPU)
    pace.restore_and_set_pace(Trial(list), torch.device("cuda"))
    start = pace.paced_time()
    state.wall += 7
    assert pace.paced_time() - start == 7


def test_peak_memory_counts_torch_and_numpy_and_what_is_freed_again():
    def call():
        torch.ones(1 << 20, dtype=torch.uint8).numpy().copy()

    assert 2 << 20 <= timing.peak_bytes(Trial(call)) < (2 << 20) + (1 << 16)


@pytest.mark.parametrize(("replays", "met"), [(True, True), (False, False)])
def test_a_graph_must_do_the_work_when_it_is_replayed(monkeypatch, replays, met):
    """A stand-in for CUDA's graphs, which records the stores of a capture and does not run them."""
    recorded, capturing = [], []

    def store(*arguments):
        return recorded.append(arguments) if capturing else cpu.KERNELS.store(*arguments)

    @contextmanager
    def capture(graph):
        capturing.append(graph)
        yield
        capturing.clear()

    graph = SimpleNamespace(replay=lambda: [store(*each) for each in recorded if replays])
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: graph)
    monkeypatch.setattr(torch.cuda, "graph", capture)
    backend = assemble("recording", replace(cpu.KERNELS, store=store), CPU, "hardware")
    assert gpu_targets.replayed(backend, JOBS["pool.mha/store-decode"])[1] is met


def test_names_stay_text_in_the_plot():
    svg = ElementTree.fromstring(plot("title", [Line("<script>&", {17: 1e-5, 18: 1e-2}, False, False)]))
    assert "<script>&" in [element.text for element in svg]
    assert svg.find("{*}polyline").get("points") == "64,272 490,95"


def test_help_does_not_import_torch():
    """That import alone takes seconds."""
    command = [sys.executable, "-X", "importtime", "-m", "kvconform", "--help"]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "argparse" in imports
    assert not {"torch", "numpy", "pytest"} & set(imports.split())
