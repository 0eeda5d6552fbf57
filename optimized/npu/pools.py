"""The KV pools in Ascend's layouts."""

import torch
from torch import Tensor

from kvconform.contract import MhaConfig
from kvconform.contract.pools import Layer, Scale
from kvconform.optimized.checks import check
from kvconform.optimized.kernels import npu
from kvconform.optimized.mla_indexed.pool import SplitMlaPool
from kvconform.optimized.pools.base import KvPool
from kvconform.optimized.pools.mha import PrefixWrites


class AscendMhaPool(KvPool, PrefixWrites):
    """One `[2, layers, pages, page_size, heads, dim]` block, or a block each if K and V differ in size.

    The plain form gives a layer as `[pages, page_size, heads, dim]`. The FIA form, for Ascend's fused attention,
    gives the same bytes as `[slots, 1, heads, dim]`. Each form is written by its own operator.
    """

    def __init__(self, config: MhaConfig, operators: npu.Operators, device: torch.device, fia: bool) -> None:
        super().__init__(config, [], npu.kernels(operators), device)
        self._operators, self._fia = operators, fia
        k_dim, v_dim = config.head_dim, config.v_head_dim or config.head_dim
        shape = (self.layer_num, self.size // self.page_size + 1, self.page_size, config.head_num)
        for count, dim in [(2, k_dim)] if k_dim == v_dim else [(1, k_dim), (1, v_dim)]:
            block = torch.zeros(count, *shape, dim, dtype=self.store_dtype, device=device)
            self._blocks += block.view(self.dtype).flatten(2, 3).unbind()
        self._k, self._v = self._blocks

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
        if self._fia:
            self._store(loc, *parts)
            return
        self._check_store(loc, *parts)
        if len(loc):
            npu.store_pair(self._operators, self.page_size, loc, *parts)

    def get_key_buffer(self, layer_id: int) -> Tensor:
        return self._view(self._k, layer_id)

    def get_value_buffer(self, layer_id: int) -> Tensor:
        return self._view(self._v, layer_id)

    def get_kv_size_bytes(self) -> tuple[int, int]:
        return self._k.nbytes, self._v.nbytes

    def _view(self, block: Tensor, layer_id: int) -> Tensor:
        layer = block[self._await_layer(layer_id).start]
        return layer.view(-1, 1 if self._fia else self.page_size, *layer.shape[1:])


class AscendMlaPool(SplitMlaPool):
    """It takes both kinds of call: latent and rope parts, as Ascend's attention passes them, and whole rows."""

    def set_kv_buffer(
        self, layer: Layer, loc: Tensor, cache_k: Tensor, cache_v: Tensor | None, layer_id_override: int | None = None
    ) -> None:
        super().set_kv_buffer(layer, loc, cache_k, None if self._is_whole_row(cache_k) else cache_v, layer_id_override)
