"""pool.mla: one block, with a view of its latent columns and one of its rope columns."""

from functools import cached_property

import torch
from torch import Tensor

from kvconform.contract import MlaConfig
from kvconform.contract.pools import Layer
from kvconform.optimized.kernels import Kernels
from kvconform.optimized.pools.base import KvPool
from kvconform.optimized.pools.prepared import LayerStores


class MlaPool(KvPool):
    def __init__(self, config: MlaConfig, kernels: Kernels, device: torch.device) -> None:
        widths = [config.kv_lora_rank, config.qk_rope_head_dim]
        super().__init__(config, [(1, sum(widths))], kernels, device)
        (self._kv,) = self._blocks
        self._nope, self._rope = torch.split(self._kv, widths, dim=-1)

    def set_kv_buffer(
        self, layer: Layer, loc: Tensor, cache_k: Tensor, cache_v: Tensor | None, layer_id_override: int | None = None
    ) -> None:
        layer_id = layer.layer_id if layer_id_override is None else layer_id_override
        self._store_layer(self._row_stores, layer_id, loc, cache_k, cache_k)

    def set_mla_kv_buffer(self, layer: Layer, loc: Tensor, cache_k_nope: Tensor, cache_k_rope: Tensor) -> None:
        self._store_layer(self._part_stores, layer.layer_id, loc, cache_k_nope, cache_k_rope)

    def get_mla_kv_buffer(
        self, layer: Layer, loc: Tensor, dst_dtype: torch.dtype | None = None
    ) -> tuple[Tensor, Tensor]:
        at = self._await_layer(layer.layer_id)
        nope, rope = self._gather([self._nope[at], self._rope[at]], loc, dst_dtype or self.dtype)
        return nope[0], rope[0]

    def get_key_buffer(self, layer_id: int) -> Tensor:
        return self._kv[self._await_layer(layer_id).start]

    def get_value_buffer(self, layer_id: int) -> Tensor:
        return self._nope[self._await_layer(layer_id).start]

    def get_kv_size_bytes(self) -> int:
        return self._kv.nbytes

    @cached_property
    def _row_stores(self) -> LayerStores:
        return LayerStores(self._kernels, self._kv)

    @cached_property
    def _part_stores(self) -> LayerStores:
        return LayerStores(self._kernels, self._nope, self._rope)


CLASSES = {"pool.mla": MlaPool}
