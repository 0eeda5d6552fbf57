"""Counts stand in for times, since no noise moves them. They are taken on the benchmarks' own jobs."""

import tracemalloc
from collections import Counter
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from kvconform.backends import load_backend
from kvconform.benchmarks.jobs import JOBS
from kvconform.benchmarks.jobs.allocators import POOLS, alloc_and_free
from kvconform.contract import MhaConfig, MlaConfig, PagedConfig, TokenConfig
from kvconform.contract.pools.dsa import DsaConfig
from kvconform.contract.pools.mla_indexed import MlaIndexedConfig
from kvconform.contract.pools.scaled import ScaledMhaConfig
from kvconform.devices import counting
from kvconform.engine.launches import Launches
from tests.test_kernels import ElementsMade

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


POOL = {"size": 512, "page_size": 64, "layer_num": 2}
MHA, MLA = POOL | {"head_num": 2, "head_dim": 16}, POOL | {"kv_lora_rank": 32, "qk_rope_head_dim": 8}


def cost_of(call, device):
    """The launches of a pool's first such call, which may neither wait, nor upload, nor make a tensor."""
    with ElementsMade() as made, counting(device) as counts:
        call()
    assert (counts.waits, counts.uploads, made.count) == ([], [], 0)
    return [launch.what for launch in counts.launches]


@pytest.mark.parametrize("scale", [None, 0.5, "cpu", "cuda"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn"])
def test_an_mha_store_is_one_launch(dtype, scale):
    backend = load_backend("triton", "sim-cuda")
    pool, device = backend.create(MhaConfig(**MHA, v_head_dim=8, dtype=dtype)), backend.device
    k, v = torch.ones(40, 2, 24, dtype=torch.bfloat16, device=device).split([16, 8], dim=-1)
    scale = torch.tensor(0.5, device=scale) if isinstance(scale, str) else scale
    arguments = SimpleNamespace(layer_id=1), torch.arange(40, device=device), k, v, scale, scale
    assert cost_of(lambda: pool.set_kv_buffer(*arguments), device) == ["store_layer_kernel"]


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn"])
@pytest.mark.parametrize("config", [MlaConfig, partial(MlaIndexedConfig, index_head_dim=16)], ids=["joined", "split"])
def test_an_mla_store_of_two_parts_is_one_launch(config, dtype):
    backend = load_backend("triton", "sim-cuda")
    pool, device = backend.create(config(**MLA, dtype=dtype)), backend.device
    parts = [torch.ones(40, 1, dim, dtype=torch.bfloat16, device=device) for dim in (32, 8)]
    arguments = SimpleNamespace(layer_id=1), torch.arange(40, device=device), *parts
    assert cost_of(lambda: pool.set_mla_kv_buffer(*arguments), device) == ["store_layer_kernel"]


@pytest.mark.parametrize("count", [1, 256])
@pytest.mark.parametrize(
    "config",
    [
        MhaConfig(**MHA, v_head_dim=8, dtype="bfloat16"),
        MlaConfig(**MLA, dtype="float8_e4m3fn"),
        MlaIndexedConfig(**MLA, index_head_dim=16, dtype="bfloat16"),
        DsaConfig(**MLA, dtype="bfloat16"),
        ScaledMhaConfig(**MHA, kv_format="fp4_mx_block16"),
    ],
    ids=lambda config: config.component,
)
def test_a_move_of_up_to_256_slots_is_one_launch_with_no_scratch(config, count):
    backend = load_backend("triton", "sim-cuda")
    pool, slots = backend.create(config), torch.arange(64, 65 + count, device=backend.device)
    assert cost_of(partial(pool.move_kv_cache, slots[1:], slots[:-1]), backend.device) == ["move_kernel"]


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
