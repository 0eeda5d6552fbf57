"""pool.mla: one buffer per layer, each row a latent part followed by a rope part."""

import torch
from torch import Tensor

from kvconform.contract import MlaConfig
from kvconform.contract.pools import Layer
from kvconform.reference.pools.base import KvPool
from kvconform.reference.pools.cast import cast


class MlaPool(KvPool):
    def __init__(self, config: MlaConfig) -> None:
        super().__init__(config)
        self._kv = self._add_buffers(1, config.kv_lora_rank + config.qk_rope_head_dim)
        self._latent = [kv[..., : config.kv_lora_rank] for kv in self._kv]
        self._rope = [kv[..., config.kv_lora_rank :] for kv in self._kv]

    def set_kv_buffer(
        self, layer: Layer, loc: Tensor, cache_k: Tensor, cache_v: Tensor | None, layer_id_override: int | None = None
    ) -> None:
        """`cache_k` is the whole row. `cache_v` is ignored."""
        index = self._layer_index(layer.layer_id if layer_id_override is None else layer_id_override)
        self._write(loc, (self._kv[index], cast(cache_k, self.dtype)))

    def set_mla_kv_buffer(self, layer: Layer, loc: Tensor, cache_k_nope: Tensor, cache_k_rope: Tensor) -> None:
        index = self._layer_index(layer.layer_id)
        self._write(
            loc,
            (self._latent[index], cast(cache_k_nope, self.dtype)),
            (self._rope[index], cast(cache_k_rope, self.dtype)),
        )

    def get_mla_kv_buffer(
        self, layer: Layer, loc: Tensor, dst_dtype: torch.dtype | None = None
    ) -> tuple[Tensor, Tensor]:
        index = self._loaded_layer_index(layer.layer_id)
        dtype = dst_dtype or self.dtype
        return cast(self._read(self._latent[index], loc), dtype), cast(self._read(self._rope[index], loc), dtype)

    def get_key_buffer(self, layer_id: int) -> Tensor:
        return self._kv[self._loaded_layer_index(layer_id)]

    def get_value_buffer(self, layer_id: int) -> Tensor:
        return self._latent[self._loaded_layer_index(layer_id)]

    def get_kv_size_bytes(self) -> int:
        return sum(kv.nbytes for kv in self._kv)
