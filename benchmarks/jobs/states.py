"""The tracking of Mamba states, and the pool of full-attention and linear layers."""

from array import array
from functools import partial
from types import SimpleNamespace
from typing import Any

from kvconform.benchmarks.job import Job, Trial, create
from kvconform.benchmarks.jobs.inputs import floats, scattered_slots
from kvconform.contract import Backend, LifecycleConfig
from kvconform.contract.pools.hybrid_linear import HybridLinearConfig
from kvconform.engine.errors import UnsupportedError
from kvconform.engine.tensors import bits

PAGE, GRID = 16, 64


def _track_decode(backend: Backend, size: int) -> Trial:
    """The lengths are spread over the grid, so one request in 63 tracks a state. Each round flips its place."""
    sizes: dict[str, Any] = {"size": 2 * GRID * size, "max_requests": size, "max_context_len": 2 * GRID}
    sizes |= {"mamba_size": 3 * size, "mamba_chunk_size": GRID, "mamba_track_interval": GRID}
    stack = create(backend, LifecycleConfig(page_size=PAGE, enable_mamba_extra_buffer=True, **sizes))
    if not hasattr(stack, "track_decode"):
        raise UnsupportedError(f"backend {backend.name} does not track Mamba states")
    cache, lengths = stack.tree_cache, [GRID - 1 - at % (GRID - 1) for at in range(size)]
    reqs = [stack.new_request(array("q", range(length))) for length in lengths]
    for req in reqs:
        stack.admit(req, cache)
    stack.alloc_for_extend(reqs, lengths, cache)
    stack.alloc_for_decode(reqs, cache)
    return Trial(partial(stack.track_decode, reqs, [1] * size, cache), list, rotates=True)


def _store(backend: Backend, size: int) -> Trial:
    """A full-attention layer of Qwen3-Next has 2 heads of 256 elements."""
    capacity = 2 * (size + -size % PAGE)
    layers: dict[str, Any] = {"mamba_layer_ids": (0, 1, 2), "full_attention_layer_ids": (3,), "mamba_size": 1}
    config = HybridLinearConfig(size=capacity, page_size=PAGE, dtype="bfloat16", head_num=2, head_dim=256, **layers)
    pool, slots = create(backend, config), scattered_slots(size, capacity, PAGE).to(backend.device)
    k, v = (floats(size, 2, 256, seed=seed).to(backend.device) for seed in (0, 1))
    return Trial(
        partial(pool.set_kv_buffer, SimpleNamespace(layer_id=3), slots, k, v),
        lambda _: [bits(buffer).reshape(capacity + PAGE, -1)[PAGE:] for buffer in pool.get_kv_buffer(3)],
        num_bytes=k.nbytes + v.nbytes,
    )


JOBS = [
    Job("lifecycle/track-decode", "choose the states to track in a decode of {} requests", 256, _track_decode),
    Job("pool.hybrid_linear/store", "store {} tokens in a full-attention layer", 4096, _store),
]
