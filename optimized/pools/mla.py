"""pool.mla: one block, with a view of its latent columns and one of its rope columns."""

import torch
from torch import Tensor

from kvconform.contract import MlaConfig
from kvconform.contract.pools import Layer
from kvconform.optimized.kernels import Kernels
from kvconform.optimized.pools.base import KvPool


class MlaPool(KvPool):
    def __init__(self, config: MlaConfig, kernels: Kernels, device: torch.device) -> None:
        widths = [config.kv_lora_rank, config.qk_rope_head_dim]
        super().__init__(config, [(1, sum(widths))], kernels, device)
        (self._kv,) = self._blocks
        self._nope, self._rope = torch.split(self._kv, widths, dim=-1)

    def set_kv_buffer(
        self, layer: Layer, loc: Tensor, cache_k: Tensor, cache_v: Tensor | None, layer_id_override: int | None = None
    ) -> None:
        at = self._layer(layer.layer_id if layer_id_override is None else layer_id_override)
        self._store(loc, (self._kv[at], cache_k[None], None))

    def set_mla_kv_buffer(self, layer: Layer, loc: Tensor, cache_k_nope: Tensor, cache_k_rope: Tensor) -> None:
        at = self._layer(layer.layer_id)
        self._store(loc, (self._nope[at], cache_k_nope[None], None), (self._rope[at], cache_k_rope[None], None))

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


CLASSES = {"pool.mla": MlaPool}
