"""Counts stand in for times, since no noise moves them. They are taken on the benchmarks' own jobs."""

import tracemalloc
from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from kvconform.backends import load_backend
from kvconform.benchmarks.jobs import JOBS
from kvconform.benchmarks.jobs.allocators import alloc_and_free
from kvconform.conformance.catalog import all_cases
from kvconform.contract import PagedConfig, TokenConfig
from kvconform.engine.runner import run
from kvconform.optimized.backend import assemble
from kvconform.optimized.kernels import portable
from kvconform.optimized.kernels.triton import jit
from kvconform.reference.backend import REFERENCE

TRITON = load_backend("triton", "cpu")

POOLS_AND_MAPPINGS = {
    "allocator.paged": 1,
    "allocator.swa": 3,
    "allocator.hisparse": 3,
    "allocator.hisparse_dsv4": 5,
    "allocator.unified_swa": 2,  # One list of virtual pages, and one tensor for both page tables.
}


class Launches(TorchDispatchMode):
    """Triton's kernels, and PyTorch's: every operator that is neither a view nor an allocation."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.seen, launch = Counter(), jit.Function.launch

        def counted(function, *args, **constants):
            self.seen[function.__name__] += 1
            with _disable_current_modes():
                launch(function, *args, **constants)

        monkeypatch.setattr(jit.Function, "launch", counted)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if not operator.is_view and "empty" not in operator.__name__:
            self.seen[operator.__name__] += 1
        return operator(*args, **(kwargs or {}))


@pytest.mark.parametrize("call", ["extend", "decode"])
@pytest.mark.parametrize("component", POOLS_AND_MAPPINGS)
def test_one_launch_per_pool_or_mapping(monkeypatch, component, call):
    trial = JOBS[f"{component}/{call}"].resized(40).on(TRITON)
    with Launches(monkeypatch) as launches:
        assert trial.call() is not None
    assert f"{call}_kernel" in launches.seen
    assert launches.seen.total() <= POOLS_AND_MAPPINGS[component], launches.seen


def test_a_segment_is_freed_in_one_launch(monkeypatch):
    trial = JOBS["allocator.paged/free-segment"].resized(3).on(TRITON)
    with Launches(monkeypatch) as launches:
        trial.call()
    assert launches.seen == {"release_kernel": 3}


@pytest.mark.parametrize(
    "config", [lambda size: TokenConfig(size=size), lambda size: PagedConfig(size=size, page_size=16)]
)
def test_a_call_on_the_cpu_takes_no_memory_for_the_pool(config):
    """tracemalloc sees NumPy's arrays. The pool's free list takes at least 512 KiB."""
    trial = alloc_and_free(config(1 << 20)).on(load_backend("torch", "cpu"))
    tracemalloc.start()
    try:
        trial.call()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert 512 * 8 <= peak < 1 << 16


def test_the_torch_kernels_of_other_devices_pass_the_smoke_level():
    """On the CPU the backend torch has kernels of its own, so a conformance run leaves these out."""
    backend = assemble("portable", portable.KERNELS, torch.device("cpu"), "emulated")
    with_kernels = ("allocator.", "pool.", "compressor.")
    cases = [case for case in all_cases() if case.level == "smoke" and case.id.startswith(with_kernels)]
    failures = {case.id: run(case.scenario(0), REFERENCE, backend).failure for case in cases}
    assert len(failures) > 100
    assert {case: failure for case, failure in failures.items() if failure} == {}
