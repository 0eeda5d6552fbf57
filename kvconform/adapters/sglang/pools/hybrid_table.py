"""SGLang's request table with Mamba slots."""

import math
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from kvconform.adapters.sglang.installation import Installation
from kvconform.adapters.sglang.part import Part, before_1_0
from kvconform.adapters.sglang.pools.req_to_token import RequestView, Table, arguments
from kvconform.contract.pools.hybrid_table import HybridReqToTokenConfig, MambaRequest


class _HybridTable(Table):
    def free_mamba_cache(self, req: MambaRequest, mamba_ping_pong_track_buffer_to_keep: int | None = None) -> None:
        self.wrapped.free_mamba_cache(RequestView(req), mamba_ping_pong_track_buffer_to_keep)

    def set_mamba_ping_pong_slot(self, req: MambaRequest, idx: int, value: int | Tensor) -> None:
        self.wrapped.set_mamba_ping_pong_slot(RequestView(req), idx, value)

    def donate_mamba_ping_pong_slot(self, req: MambaRequest, new_slot: Tensor) -> Any:
        return self.wrapped.donate_mamba_ping_pong_slot(RequestView(req), new_slot)


def hybrid_table(sglang: Installation, cls: Any, config: HybridReqToTokenConfig) -> Table:
    on_ascend = sglang.device.type == "npu"
    # On Ascend a shape must be (channels, window), and SGLang stores the state with those two axes swapped.
    shapes = [(shape[-1], math.prod(shape[:-1])) if on_ascend else shape for shape in config.conv_shapes]
    states = SimpleNamespace(
        shape=SimpleNamespace(conv=shapes, temporal=config.temporal_shape),
        dtype=SimpleNamespace(conv=getattr(torch, config.conv_dtype), temporal=getattr(torch, config.temporal_dtype)),
        is_kda=False,
    )
    table = cls(
        mamba_size=config.mamba_size,
        mamba_spec_state_size=config.size,
        cache_params=states,
        mamba_layer_ids=list(config.mamba_layer_ids),
        start_layer=config.start_layer,
        enable_mamba_extra_buffer=config.enable_mamba_extra_buffer,
        enable_mamba_extra_buffer_lazy=config.enable_mamba_extra_buffer_lazy,
        enable_overlap_schedule=config.enable_overlap_schedule,
        **arguments(sglang, config),
    )
    if on_ascend:
        conv = table.mamba_pool.mamba_cache.conv
        conv[:] = [each.view(*each.shape[:2], *shape) for each, shape in zip(conv, config.conv_shapes, strict=True)]
    return _HybridTable(sglang, table)


_STOCK = "mem_cache.memory_pool:HybridReqToTokenPool"
PARTS = {HybridReqToTokenConfig.component: Part(_STOCK, hybrid_table, obstacle=before_1_0)}
