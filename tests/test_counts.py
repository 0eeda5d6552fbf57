"""Counts stand in for times, since no noise moves them. They are taken on the benchmarks' own jobs."""

import tracemalloc
from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from kvconform.backends import load_backend
from kvconform.benchmarks.jobs import JOBS
from kvconform.benchmarks.jobs.allocators import POOLS, alloc_and_free
from kvconform.contract import PagedConfig, TokenConfig
from kvconform.engine.launches import Launches
from kvconform.engine.waits import Waits
from kvconform.optimized.kernels.triton import jit

TRITON = load_backend("triton", "cpu")

POOLS_AND_MAPPINGS = {
    "allocator.paged": 1,
    "allocator.swa": 3,
    "allocator.hisparse": 3,
    "allocator.hisparse_dsv4": 5,
    "allocator.unified_swa": 2,  # One list of virtual pages, and one tensor for both page tables.
}


class AllLaunches(TorchDispatchMode):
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
    with AllLaunches(monkeypatch) as launches:
        assert trial.call() is not None
    assert f"{call}_kernel" in launches.seen
    assert launches.seen.total() <= POOLS_AND_MAPPINGS[component], launches.seen


def test_a_segment_is_freed_in_one_launch(monkeypatch):
    trial = JOBS["allocator.paged/free-segment"].resized(3).on(TRITON)
    with AllLaunches(monkeypatch) as launches:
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


@pytest.mark.parametrize(
    "name",
    [
        *(f"allocator.{kind}/{call}" for kind in ("swa", "hisparse_dsv4") for call in ("extend", "decode")),
        "allocator.paged/free-segment",
        "pool.mla/store-decode",
        "compressor.decode_plan/ratio-4",
    ],
)
def test_a_sweep_of_sizes_compiles_at_most_four_variants(name):
    """The sizes cross what Triton specializes on: 1, and multiples of 16. The lengths are random."""
    watcher = Launches()
    for size in (1, 2, 3, 16, 17):
        trial = JOBS[name].resized(size).on(TRITON)
        with watcher.watching():
            trial.call()
    assert 1 <= max(map(len, watcher.variants.values())) <= 4


@pytest.mark.parametrize("component", POOLS_AND_MAPPINGS)
def test_extend_and_decode_never_wait(component):
    waits = Waits(TRITON.device)
    with waits:
        allocator = TRITON.create(POOLS[component](4))
    on_host = torch.tensor([[0, 0], [-1, -1], [40, 256], [41, 257]])
    empty, no_slots, prefilled, decoded = on_device = on_host.clone()
    waits.mark(on_device)
    waits.seen.clear()
    with waits:
        row = allocator.alloc_extend(empty, on_host[0], prefilled, on_host[2], no_slots, 296)
        waits.mark(row)
        allocator.alloc_decode(decoded, on_host[3], row[39::256])
        if component == "allocator.paged":
            allocator.free_segment(row[:40], start_pos=0)
        assert waits.seen == []
        allocator.free(row[40:])
    assert waits.seen, "a free of slots in any order must wait, and the probe must see that"
