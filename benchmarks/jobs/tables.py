"""The request tables."""

from functools import partial
from typing import Any

import torch

from kvconform.adapters.sglang.part import real
from kvconform.benchmarks.job import Job, Trial, create
from kvconform.benchmarks.jobs.inputs import lengths, scattered_slots
from kvconform.contract import Backend, ReqToTokenConfig
from kvconform.contract.caches.requests import Req, ReqKv
from kvconform.contract.pools.hybrid_table import HybridReqToTokenConfig
from kvconform.engine.errors import UnsupportedError

CONTEXT = 2048


class _Kv(ReqKv):
    """With these, SGLang's own table takes the request. So its adapter's time is not counted as SGLang's."""

    @property
    def holds_kv(self) -> bool:
        return self.req_pool_idx is not None

    @property
    def holds_mamba(self) -> bool:
        return self.mamba_pool_idx is not None


def _admit(backend: Backend, size: int, hybrid: bool) -> Trial:
    sizes: dict[str, Any] = {"size": 4 * size, "max_context_len": 16}
    config = HybridReqToTokenConfig(**sizes, mamba_size=4 * size) if hybrid else ReqToTokenConfig(**sizes)
    table, reqs = real(create(backend, config)), [Req([0], kv=_Kv()) for _ in range(size)]
    if hybrid and not hasattr(table, "free_mamba_cache"):
        raise UnsupportedError("this SGLang frees a request's states outside its table")

    def call() -> list[int]:
        rows: list[int] = table.alloc(reqs)
        for req in reqs:
            if hybrid:
                table.free_mamba_cache(req)
            table.free(req)
        return rows

    def observe(rows: list[int]) -> list[Any]:
        return [rows, table.available_size(), table.req_index_to_mamba_index_mapping if hybrid else None]

    return Trial(call, observe, rotates=True)


def _write_run(backend: Backend, size: int) -> Trial:
    table = create(backend, ReqToTokenConfig(size=2, max_context_len=2 * size))
    slots = scattered_slots(size, 1 << 20, 16).to(backend.device)
    return Trial(partial(real(table).write, (1, slice(size, 2 * size)), slots), lambda _: table.req_to_token)


def _cells(backend: Backend, size: int, read: bool) -> Trial:
    table = create(backend, ReqToTokenConfig(size=size, max_context_len=CONTEXT))
    rows, positions = (
        scattered_slots(size, size, 1).to(backend.device),
        lengths(0, CONTEXT - 1, size).to(backend.device),
    )
    write = partial(
        real(table).write, (rows, positions), scattered_slots(size, 1 << 16, 1).to(backend.device, torch.int32)
    )
    if not read:
        return Trial(write, lambda _: table.req_to_token)
    write()
    return Trial(partial(table.get_last_loc, rows, positions + 1))


JOBS = [
    Job("pool.req_to_token/alloc-free", "admit and release {} requests", 256, partial(_admit, hybrid=False)),
    Job("pool.req_to_token/write-run", "write {} slots of one row", 4096, _write_run),
    Job("pool.req_to_token/write-cells", "write a slot for {} requests", 256, partial(_cells, read=False)),
    Job("pool.req_to_token/last-loc", "read the last slot of {} requests", 256, partial(_cells, read=True)),
    Job("pool.hybrid_req_to_token/alloc-free", "admit and release {} requests", 64, partial(_admit, hybrid=True)),
]
