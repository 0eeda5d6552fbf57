"""The block-scaled pools, with the rows of Llama-3-8B and of DeepSeek-V3."""

from functools import partial
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from kvconform.benchmarks.job import Job, Trial, create
from kvconform.benchmarks.jobs.inputs import floats, scattered_slots
from kvconform.benchmarks.jobs.pools import cold
from kvconform.contract import Backend
from kvconform.contract.pools.scaled import KvFormat, ScaledMhaConfig, ScaledMlaConfig
from kvconform.engine.tensors import bits

PAGE, LAYER = 128, SimpleNamespace(layer_id=0)


def _bytes_of(pool: Any, *names: str) -> list[Tensor]:
    """Gives the first layer of these buffers, without the padding page."""
    return [bits(getattr(pool, f"{name}_buffer")[0]).view(pool.size // PAGE + 1, -1)[1:] for name in names]


def _mha(kv_format: KvFormat, backend: Backend, size: int, operation: str) -> Trial:
    config = ScaledMhaConfig(kv_format=kv_format, size=2 * size, page_size=PAGE, layer_num=1, head_num=8, head_dim=128)
    pool = create(backend, config, "set_kv_buffer", operation)
    slots, others = scattered_slots(2 * size, 2 * size, PAGE).to(backend.device).view(2, size)
    rows = (floats(size, 8, 128, seed=seed).to(backend.device) for seed in (0, 1))
    call = partial(pool.set_kv_buffer, LAYER, slots, *rows)
    if operation != "set_kv_buffer":
        call()
    if operation == "get_key_buffer":
        return Trial(partial(pool.get_key_buffer, 0))
    if operation == "move_kv_cache":
        call = partial(pool.move_kv_cache, others, slots)
    return Trial(call, lambda _: _bytes_of(pool, "k", "v", "k_scale", "v_scale"))


def _store_mla(backend: Backend, size: int) -> Trial:
    config = ScaledMlaConfig(size=2 * size, page_size=PAGE, layer_num=1, kv_lora_rank=512, qk_rope_head_dim=64)
    pool, slots = create(backend, config, "set_mla_kv_buffer"), scattered_slots(size, 2 * size, PAGE)
    parts = (floats(size, 1, width).to(backend.device) for width in (512, 64))
    call = partial(pool.set_mla_kv_buffer, LAYER, slots.to(backend.device), *parts)
    return Trial(call, lambda _: _bytes_of(pool, "kv", "kv_scale"))


def _job(name: str, work: str, kv_format: KvFormat, operation: str) -> Job:
    work += f" of Llama-3-8B in {kv_format}"
    return Job(f"pool.scaled_mha/{name}", work, 512, cold(_mha, kv_format, operation=operation))


JOBS = [
    _job("store-mxfp8", "quantize and store {} tokens", "mxfp8", "set_kv_buffer"),
    _job("store-fp4", "quantize and store {} tokens", "fp4_mx_block16", "set_kv_buffer"),
    _job("move-mxfp8", "move {} tokens", "mxfp8", "move_kv_cache"),
    _job("read-fp4", "dequantize a layer of twice {} keys", "fp4_mx_block16", "get_key_buffer"),
    Job("pool.scaled_mla/store", "quantize and store {} tokens of DeepSeek-V3 in fp4", 1024, cold(_store_mla)),
]
