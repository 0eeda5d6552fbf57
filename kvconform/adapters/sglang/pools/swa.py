"""SGLang's SWA pool."""

from typing import Any

import torch
from torch import Tensor

from kvconform.adapters.sglang.installation import Installation
from kvconform.adapters.sglang.part import Part, Wrapper, accepted
from kvconform.adapters.sglang.pools import declared_limits, limit_mha
from kvconform.contract.pools import Layer
from kvconform.contract.pools.swa import SwaPoolConfig, WriteLoc


class _Pool(Wrapper):
    def __init__(self, sglang: Installation, pool: Any) -> None:
        super().__init__(pool)
        self._pair = sglang.find("mem_cache.memory_pool:KVWriteLoc")

    def set_kv_buffer(self, layer: Layer, loc_info: Tensor | WriteLoc, *rows_and_scales: Any) -> None:
        """SGLang takes a window layer's slots only as part of a pair."""
        loc, swa_loc = (loc_info, loc_info) if isinstance(loc_info, Tensor) else loc_info
        name = getattr(self.wrapped, "WINDOW_SUB_POOL", None)
        pair = self._pair(loc, swa_loc) if name is None else self._pair(loc, window_locs={name: swa_loc})
        self.wrapped.set_kv_buffer(layer, pair, *rows_and_scales)


@declared_limits()
def swa_pool(sglang: Installation, cls: Any, config: SwaPoolConfig, create: object) -> _Pool:
    full, window = config.parts()
    pool = cls(
        size=config.size,
        size_swa=config.size_swa,
        page_size=config.page_size,
        dtype=getattr(torch, config.dtype),
        head_num=full.head_num,
        head_dim=full.head_dim,
        v_head_dim=full.v_head_dim or full.head_dim,
        swa_head_num=window.head_num,
        swa_head_dim=window.head_dim,
        swa_v_head_dim=window.v_head_dim or window.head_dim,
        swa_attention_layer_ids=list(config.swa_attention_layer_ids),
        full_attention_layer_ids=list(config.full_attention_layer_ids),
        device=sglang.device.type,
        token_to_kv_pool_class=sglang.handed_over("mha") or sglang.find(_MHA[sglang.device.type == "npu"]),
        enable_kv_cache_copy=True,
        **accepted(cls, enable_kvcache_transpose=False),
    )
    limit_mha(sglang, pool.full_kv_pool, full)
    limit_mha(sglang, pool.swa_kv_pool, window)
    return _Pool(sglang, pool)


_MHA = "mem_cache.memory_pool:MHATokenToKVPool", "hardware_backend.npu.memory_pool_npu:NPUMHATokenToKVPool"
PARTS = {SwaPoolConfig.component: Part("mem_cache.swa_memory_pool:SWAKVPool", swa_pool)}
