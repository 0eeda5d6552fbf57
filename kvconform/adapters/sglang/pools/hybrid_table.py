"""SGLang's request table with Mamba slots."""

import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from kvconform.adapters.sglang.installation import Installation
from kvconform.adapters.sglang.part import Part
from kvconform.adapters.sglang.pools.req_to_token import ROWS, Table, arguments, as_request
from kvconform.contract.pools.hybrid_table import HybridReqToTokenConfig, MambaRequest

_ACQUIRE = "mem_cache.static_kv_storage:acquire_rows"


class _HybridTable(Table):
    """From 1.0.1 on, the table's `state` hands out the Mamba slots, and the scheduler's storage calls both."""

    def alloc(self, reqs: Sequence[Any]) -> Any:
        if (state := getattr(self.wrapped, "state", None)) is None:
            return self._with_last_places(super().alloc(reqs), reqs)
        if not reqs:
            return []
        try:
            return self._sglang.find(_ACQUIRE)(self.wrapped, state, [as_request(req) for req in reqs])
        except self._sglang.find("mem_cache.kv.state_storage:StateSlotsExhausted"):
            return None

    def free_mamba_cache(self, req: MambaRequest, mamba_ping_pong_track_buffer_to_keep: int | None = None) -> None:
        """From 0.5.20 on, SGLang may also reset `mamba_needs_clear`, which means nothing without a state."""
        needs_clear = req.kv.mamba_needs_clear
        if (state := getattr(self.wrapped, "state", None)) is None:
            self.wrapped.free_mamba_cache(as_request(req), mamba_ping_pong_track_buffer_to_keep)
        else:
            state.release(self.wrapped, as_request(req), mamba_ping_pong_track_buffer_to_keep)
        req.kv.mamba_needs_clear = needs_clear
        self._with_last_places(None, [req])

    def _with_last_places(self, result: Any, reqs: Sequence[Any]) -> Any:
        """Before 0.5.18 a request has no `mamba_last_track_idx`, and the table works that place out when asked."""
        keep = getattr(self._sglang.find(_STOCK), "get_mamba_ping_pong_keep_idx", None)
        for req in map(as_request, reqs) if keep and "mamba_last_track_idx" not in keep.__code__.co_names else ():
            has_tracks = req.mamba_ping_pong_track_buffer is not None
            req.mamba_last_track_idx = self.get_mamba_ping_pong_keep_idx(req) if has_tracks else None
        return result

    def translate_mamba_indices(self, slots: Tensor) -> Any:
        """In 0.5.14 a slot has one number only, so there is no such method."""
        return getattr(self.wrapped, "translate_mamba_indices", lambda same: same)(slots)

    def set_mamba_ping_pong_slot(self, req: MambaRequest, idx: int, value: int | Tensor) -> None:
        self.wrapped.set_mamba_ping_pong_slot(as_request(req), idx, value)

    def donate_mamba_ping_pong_slot(self, req: MambaRequest, new_slot: Tensor) -> Any:
        return self.wrapped.donate_mamba_ping_pong_slot(as_request(req), new_slot)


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
        **arguments(sglang, cls, config),
    )
    if on_ascend:
        conv = table.mamba_pool.mamba_cache.conv
        conv[:] = [each.view(*each.shape[:2], *shape) for each, shape in zip(conv, config.conv_shapes, strict=True)]
    return _HybridTable(sglang, table)


_STOCK = "mem_cache.memory_pool:HybridReqToTokenPool"
PARTS = {HybridReqToTokenConfig.component: Part(_STOCK, hybrid_table, members=(*ROWS, "mamba2_layer_cache"))}
