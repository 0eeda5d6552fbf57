"""pool.mla: one buffer per layer, each row a latent part followed by a rope part."""

import torch
from torch import Tensor

from kvconform.contract import MlaConfig
from kvconform.contract.pools import Layer
from kvconform.reference.pools.base import KvPool
from kvconform.reference.pools.cast import cast


class MlaPool(KvPool):
    """The pool of multi-head latent attention. A slot's key is its whole row, and its value is the latent part."""

    def __init__(self, config: MlaConfig) -> None:
        super().__init__(config)
        self._kv = self._add_buffers(1, config.kv_lora_rank + config.qk_rope_head_dim)
        self._latent = [kv[..., : config.kv_lora_rank] for kv in self._kv]
        self._rope = [kv[..., config.kv_lora_rank :] for kv in self._kv]

    def set_kv_buffer(
        self, layer: Layer, loc: Tensor, cache_k: Tensor, cache_v: Tensor | None, layer_id_override: int | None = None
    ) -> None:
        """Stores `cache_k` as whole rows, and ignores `cache_v`. Rules: pool.store, pool.cast."""
        index = self._layer_index(layer.layer_id if layer_id_override is None else layer_id_override)
        self._write(loc, (self._kv[index], cast(cache_k, self.dtype)))

    def set_mla_kv_buffer(self, layer: Layer, loc: Tensor, cache_k_nope: Tensor, cache_k_rope: Tensor) -> None:
        """Stores rows from their latent part and their rope part. Rules: pool.store, pool.cast."""
        index = self._layer_index(layer.layer_id)
        self._write(
            loc,
            (self._latent[index], cast(cache_k_nope, self.dtype)),
            (self._rope[index], cast(cache_k_rope, self.dtype)),
        )

    def get_mla_kv_buffer(
        self, layer: Layer, loc: Tensor, dst_dtype: torch.dtype | None = None
    ) -> tuple[Tensor, Tensor]:
        """Copies both parts of these rows, cast to `dst_dtype` if it is given. Rules: pool.read, pool.cast."""
        index = self._wait_for_layer(layer.layer_id)
        dtype = dst_dtype or self.dtype
        return cast(self._read(self._latent[index], loc), dtype), cast(self._read(self._rope[index], loc), dtype)

    def get_key_buffer(self, layer_id: int) -> Tensor:
        """Gives a view of one layer's whole rows. Rules: pool.read, pool.layer-wait."""
        return self._kv[self._wait_for_layer(layer_id)]

    def get_value_buffer(self, layer_id: int) -> Tensor:
        """Gives a view of one layer's latent parts. Rules: pool.read, pool.layer-wait."""
        return self._latent[self._wait_for_layer(layer_id)]

    def get_kv_size_bytes(self) -> int:
        """Counts the bytes of all rows. Rules: pool.sizes."""
        return sum(kv.nbytes for kv in self._kv)


CLASSES = {"pool.mla": MlaPool}
