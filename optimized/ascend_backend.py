"""The Ascend backends: the optimized classes over Ascend's write operators, with its layouts and int32 slots."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from kvconform.contract import Backend
from kvconform.contract.backend import StockOnly
from kvconform.optimized.allocators.ascend import with_int32_slots
from kvconform.optimized.backend import assemble, classes_in
from kvconform.optimized.kernels import npu
from kvconform.optimized.pools.ascend import AscendHybridReqToTokenPool, AscendMhaPool, AscendMlaPool

_CLASSES: dict[str, Callable[..., Any]] = {
    **{name: with_int32_slots(cls) for name, cls in classes_in("allocators").items()},
    "pool.hybrid_req_to_token": AscendHybridReqToTokenPool,
    "pool.mla": AscendMlaPool,
}
"""With the MHA pool, these are the classes that differ on Ascend. A compound component gets its parts from the
backend, so caches, tiers and the lifecycle have Ascend's slots and layouts too."""


def npu_backend(device: torch.device, operators: npu.Operators, fia: bool = False) -> Backend:
    """Builds the backend `npu`, or with `fia` the backend `npu-fia`, which has only the MHA pool in its FIA form."""
    kernels = npu.kernels(operators)
    shared = assemble("npu-fia" if fia else "npu", kernels, device, "hardware")
    own = {name: partial(cls, kernels=kernels, device=device) for name, cls in _CLASSES.items()}
    own["pool.mha"] = partial(AscendMhaPool, operators=operators, device=device, fia=fia)
    backend = replace(
        shared,
        factories={**shared.factories, **own},
        index_dtype=torch.int32,
        padding_slots=StockOnly((0, -1)),
        keeps_padding_slot=False,
        watched_kernels=False,
        profile="sglang-0.5.19-ascend",
    )
    return backend.only("pool.mha") if fia else backend
