"""One rank's part of a store, under decode context parallelism."""

from functools import partial
from types import SimpleNamespace

import torch

from kvconform.benchmarks.job import Job, Trial, create
from kvconform.benchmarks.jobs.inputs import floats, scattered_slots
from kvconform.contract import Backend
from kvconform.contract.pools.dcp import DcpMhaConfig, DcpMlaConfig
from kvconform.engine.tensors import bits

RANKS, RANK, PAGE = 4, 1, 16


def _store(is_mla: bool, backend: Backend, size: int) -> Trial:
    """The rank gets the whole batch, and keeps a quarter of it."""
    capacity = 2 * (size + -size % (PAGE * RANKS))
    slots = scattered_slots(size, capacity, PAGE * RANKS).to(backend.device)
    make = partial(DcpMlaConfig, kv_lora_rank=512, qk_rope_head_dim=64)
    kind = make if is_mla else partial(DcpMhaConfig, head_num=8, head_dim=128)
    config = kind(size=capacity // RANKS, page_size=PAGE, dtype="bfloat16", layer_num=1, dcp_size=RANKS, dcp_rank=RANK)
    pool, layer = create(backend, config), SimpleNamespace(layer_id=0)
    shapes = [(1, 512), (1, 64)] if is_mla else [(8, 128)] * 2
    rows = [floats(size, *shape, seed=at).to(backend.device) for at, shape in enumerate(shapes)]
    if is_mla:
        call = partial(pool.set_mla_kv_buffer, layer, slots, *rows)
    else:
        call = partial(pool.set_kv_buffer, layer, slots // RANKS, *rows, dcp_kv_mask=slots % RANKS == RANK)

    def content(_: object) -> torch.Tensor:
        """Without the padding page."""
        views = pool.get_key_buffer(0), pool.get_value_buffer(0)
        return torch.cat([bits(view).reshape(config.size + PAGE, -1)[PAGE:] for view in views], dim=1)

    return Trial(call, content, num_bytes=sum(each.nbytes for each in rows) // RANKS)


JOBS = [
    Job("pool.dcp_mha/store", "store one rank's quarter of {} tokens of Llama-3-8B", 4096, partial(_store, False)),
    Job("pool.dcp_mla/store", "store one rank's quarter of {} tokens of DeepSeek-V3", 4096, partial(_store, True)),
]
