"""The quantized rows of DeepSeek-V3.2's sparse attention (DSA) and of DeepSeek-V4."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from kvconform.benchmarks.job import Job, Trial, create
from kvconform.benchmarks.jobs.inputs import floats, lengths, scattered_slots
from kvconform.benchmarks.jobs.pools import cold
from kvconform.contract import Backend
from kvconform.contract.pools.dsa import DsaConfig
from kvconform.contract.pools.dsv4 import Dsv4KvConfig, PackedRows
from kvconform.engine.tensors import bits

DSA_PAGE, V4_PAGE = 64, 256


def _without_padding(buffer: Tensor, rows_per_page: int) -> Callable[[Any], Tensor]:
    return lambda _: bits(buffer)[rows_per_page:]


def _dsa(backend: Backend, size: int, operation: str) -> tuple[Any, Tensor]:
    config = DsaConfig(
        size=2 * size, dtype="float8_e4m3fn", layer_num=1, kv_lora_rank=512, qk_rope_head_dim=64, packed=True
    )
    return create(backend, config, operation), scattered_slots(size, 2 * size, DSA_PAGE).to(backend.device)


def _store_dsa(backend: Backend, size: int) -> Trial:
    pool, slots = _dsa(backend, size, "set_mla_kv_buffer")
    parts = [floats(size, 1, width).to(backend.device) for width in (512, 64)]
    call = partial(pool.set_mla_kv_buffer, SimpleNamespace(layer_id=0), slots, *parts)
    return Trial(call, _without_padding(pool.get_key_buffer(0), DSA_PAGE))


def _index(backend: Backend, size: int, gather: bool) -> Trial:
    pool, slots = _dsa(backend, size, "set_index_k_scale_buffer")
    keys, scales = floats(size, 128).to(torch.float8_e4m3fn), floats(size, 1, dtype=torch.float32)
    store = partial(pool.set_index_k_scale_buffer, 0, slots, keys.to(backend.device), scales.to(backend.device))
    if not gather:
        return Trial(store, _without_padding(pool.get_index_k_with_scale_buffer(0), 1))
    store()
    pages = (slots[::DSA_PAGE] // DSA_PAGE).int().view(4, -1)
    seq_lens = torch.full([4], size // 4, device=backend.device)
    return Trial(partial(pool.get_index_k_scale_buffer, 0, seq_lens, pages, size, size // 4))


def _store_v4(backend: Backend, size: int, fused: bool) -> Trial:
    method = "set_key_buffer_fused" if fused else "set_key_buffer"
    pool = create(backend, Dsv4KvConfig(size=2 * size, page_size=V4_PAGE, layer_num=1), method)
    parts = floats(size, 448).to(torch.float8_e4m3fn), floats(size, 64), lengths(120, 130, 7 * size).view(-1, 7).byte()
    rows = floats(size, 512).to(backend.device) if fused else PackedRows(*(part.to(backend.device) for part in parts))
    slots = scattered_slots(size, 2 * size, V4_PAGE).to(backend.device)
    return Trial(partial(getattr(pool, method), 0, slots, rows), _without_padding(pool.get_key_buffer(0), 1))


JOBS = [
    Job("pool.dsa/store", "quantize and store {} tokens of DeepSeek-V3.2", 1024, cold(_store_dsa)),
    Job("pool.dsa/store-index", "store {} index keys", 4096, cold(_index, gather=False)),
    Job("pool.dsa/gather-index", "gather {} index keys of 4 requests", 4096, cold(_index, gather=True)),
    Job("pool.dsv4_kv/store", "store {} packed tokens of DeepSeek-V4", 4096, cold(_store_v4, fused=False)),
    Job("pool.dsv4_kv/store-fused", "quantize and store {} tokens of DeepSeek-V4", 1024, cold(_store_v4, fused=True)),
]
