"""Counts stand in for times, since no noise moves them. They are taken on the benchmarks' own jobs."""

import tracemalloc
from collections import Counter

import pytest
import torch

from kvconform.backends import load_backend
from kvconform.benchmarks.jobs import JOBS
from kvconform.benchmarks.jobs.allocators import POOLS, alloc_and_free
from kvconform.contract import PagedConfig, TokenConfig
from kvconform.devices import counting
from kvconform.engine.launches import Launches

TRITON = load_backend("triton", "cpu")

POOLS_AND_MAPPINGS = {
    "allocator.paged": 1,
    "allocator.swa": 3,
    "allocator.hisparse": 3,
    "allocator.hisparse_dsv4": 5,
    "allocator.unified_swa": 2,  # One list of virtual pages, and one tensor for both page tables.
}


def launches_of(job):
    """Triton's kernels, and PyTorch's: every operator that is neither a view nor an allocation."""
    backend = load_backend("triton", "sim-cuda")
    trial = job.on(backend)
    with counting(backend.device) as counts:
        trial.call()
    return Counter(launch.what for launch in counts.launches)


@pytest.mark.parametrize("call", ["extend", "decode"])
@pytest.mark.parametrize("component", POOLS_AND_MAPPINGS)
def test_one_launch_per_pool_or_mapping(component, call):
    launches = launches_of(JOBS[f"{component}/{call}"].resized(40))
    assert f"{call}_kernel" in launches
    assert launches.total() <= POOLS_AND_MAPPINGS[component], launches


def test_a_segment_is_freed_in_one_launch():
    assert launches_of(JOBS["allocator.paged/free-segment"].resized(3)) == {"release_kernel": 3}


@pytest.mark.parametrize(
    "config", [lambda size: TokenConfig(size=size), lambda size: PagedConfig(size=size, page_size=16)]
)
def test_a_call_on_the_cpu_takes_no_memory_for_the_pool(config):
    """tracemalloc sees NumPy's arrays. The pool's free list takes at least 512 KiB."""
    alloc_and_free(config(1 << 12)).on(load_backend("torch", "cpu")).call()  # NumPy imports some modules on first use.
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
@pytest.mark.parametrize(("name", "device"), [("triton", "sim-cuda"), ("torch", "sim-npu")])
def test_extend_and_decode_never_wait(component, name, device):
    backend = load_backend(name, device)
    allocator = backend.create(POOLS[component](4))
    on_host = torch.tensor([[0, 0], [-1, -1], [40, 256], [41, 257]])
    empty, no_slots, prefilled, decoded = on_host.to(backend.device)
    with counting(backend.device) as counts:
        row = allocator.alloc_extend(empty, on_host[0], prefilled, on_host[2], no_slots, 296)
        allocator.alloc_decode(decoded, on_host[3], row[39::256])
        if component == "allocator.paged":
            allocator.free_segment(row[:40], start_pos=0)
        assert counts.waits == []
        allocator.free(row[40:])
    assert counts.waits, "a free of slots in any order must wait, and the count must show that"
