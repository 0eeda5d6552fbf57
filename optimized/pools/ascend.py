"""The pools that differ on Ascend, in their layouts or in the width of their slots."""

from functools import partial

import torch
from torch import Tensor

from kvconform.contract import MhaConfig
from kvconform.contract.pools import Layer, Scale
from kvconform.contract.pools.hybrid_table import MambaRequest
from kvconform.optimized.allocators.ascend import with_int32_slots
from kvconform.optimized.allocators.mamba import MambaAllocator
from kvconform.optimized.checks import check
from kvconform.optimized.kernels import npu
from kvconform.optimized.pools.base import KvPool
from kvconform.optimized.pools.hybrid_table import HybridReqToTokenPool
from kvconform.optimized.pools.mha import PrefixWrites
from kvconform.optimized.pools.mla_indexed import SplitMlaPool


class AscendMhaPool(KvPool, PrefixWrites):
    """One `[2, layers, pages, page_size, heads, dim]` block, or a block each if K and V differ in size.

    The plain form gives a layer as `[pages, page_size, heads, dim]`. The FIA form, for Ascend's fused attention,
    gives the same bytes as `[slots, 1, heads, dim]`. Each form is written by its own operator.

    `k_buffer` and `v_buffer` hold those layers in `store_dtype`: as one tensor, or in the FIA form as a list.
    `kv_buffer` is the one block in both forms, or None if there are two.
    """

    def __init__(self, config: MhaConfig, operators: npu.Operators, device: torch.device, fia: bool) -> None:
        super().__init__(config, [], npu.kernels(operators), device)
        self._operators, self.use_fia = operators, fia
        self.head_num, self.head_dim = config.head_num, config.head_dim
        self.v_head_dim = config.v_head_dim or config.head_dim
        shape = (self.layer_num, self.size // self.page_size + 1, self.page_size, self.head_num)
        zeros = partial(torch.zeros, dtype=self.store_dtype, device=device)
        self.kv_buffer = zeros((2, *shape, self.head_dim)) if self.head_dim == self.v_head_dim else None
        if self.kv_buffer is None:
            stored = [zeros((*shape, dim)) for dim in (self.head_dim, self.v_head_dim)]
        else:
            stored = list(self.kv_buffer)
        self._k, self._v = self._blocks = [block.flatten(1, 2).view(self.dtype) for block in stored]
        self.k_buffer, self.v_buffer = (list(block.flatten(1, 2).unsqueeze(2)) if fia else block for block in stored)

    def set_kv_buffer(
        self,
        layer: Layer,
        loc: Tensor,
        cache_k: Tensor,
        cache_v: Tensor,
        k_scale: Scale = None,
        v_scale: Scale = None,
        layer_id_override: int | None = None,
    ) -> None:
        at = self._layer(layer.layer_id if layer_id_override is None else layer_id_override)
        check(cache_k.dtype == cache_v.dtype, "K and V have different dtypes")
        parts = (self._k[at], cache_k[None], k_scale), (self._v[at], cache_v[None], v_scale)
        if self.use_fia:
            self._store(loc, *parts)
            return
        self._check_store(loc, *parts)
        if len(loc):
            npu.store_pair(self._operators, self.page_size, loc, *parts)

    def get_key_buffer(self, layer_id: int) -> Tensor:
        return self._view(self.k_buffer, layer_id)

    def get_value_buffer(self, layer_id: int) -> Tensor:
        return self._view(self.v_buffer, layer_id)

    def get_kv_size_bytes(self) -> tuple[int, int]:
        return self._k.nbytes, self._v.nbytes

    def _view(self, layers: Tensor | list[Tensor], layer_id: int) -> Tensor:
        return layers[self._await_layer(layer_id).start].view(self.dtype)


class AscendMlaPool(SplitMlaPool):
    """Ascend's MLA pool. A write may give latent and rope parts, as Ascend's attention does, or whole rows."""

    def set_kv_buffer(
        self, layer: Layer, loc: Tensor, cache_k: Tensor, cache_v: Tensor | None, layer_id_override: int | None = None
    ) -> None:
        super().set_kv_buffer(layer, loc, cache_k, None if self._is_whole_row(cache_k) else cache_v, layer_id_override)


class AscendHybridReqToTokenPool(HybridReqToTokenPool):
    """The request table of a Mamba model, whose own allocator gives int32 state slots."""

    _allocator_class = with_int32_slots(MambaAllocator)

    def donate_mamba_ping_pong_slot(self, req: MambaRequest, new_slot: Tensor) -> Tensor:
        return super().donate_mamba_ping_pong_slot(req, new_slot).int()
