"""pool.mla_indexed: a latent buffer, a rope buffer and an index-K buffer per layer."""

import torch
from torch import Tensor

from kvconform.contract.pools import Layer
from kvconform.contract.pools.mla_indexed import MlaIndexedConfig
from kvconform.reference.pools.base import KvPool
from kvconform.reference.pools.cast import cast
from kvconform.reference.preconditions import require


class MlaIndexedPool(KvPool):
    def __init__(self, config: MlaIndexedConfig) -> None:
        super().__init__(config)
        self._latent_width = config.kv_lora_rank
        self._latent = self._add_buffers(1, config.kv_lora_rank)
        self._rope = self._add_buffers(1, config.qk_rope_head_dim)
        self._index_k = self._add_buffers(1, config.index_head_dim)

    def set_kv_buffer(
        self, layer: Layer, loc: Tensor, cache_k: Tensor, cache_v: Tensor | None, layer_id_override: int | None = None
    ) -> None:
        index = self._layer_index(layer.layer_id if layer_id_override is None else layer_id_override)
        if cache_v is None:
            require(cache_k.dim() == 3, f"rows have shape {list(cache_k.shape)}, not [tokens, 1, width]")
            cache_k, cache_v = cache_k[:, :, : self._latent_width], cache_k[:, :, self._latent_width :]
        self._write(
            loc,
            (self._latent[index], cast(cache_k, self.dtype)),
            (self._rope[index], cast(cache_v, self.dtype)),
        )

    def set_mla_kv_buffer(self, layer: Layer, loc: Tensor, cache_k_nope: Tensor, cache_k_rope: Tensor) -> None:
        self.set_kv_buffer(layer, loc, cache_k_nope, cache_k_rope)

    def set_index_k_buffer(self, layer_id: int, loc: Tensor, index_k: Tensor) -> None:
        rows = index_k.unsqueeze(1) if index_k.dim() == 2 else index_k
        self._write(loc, (self._index_k[self._layer_index(layer_id)], cast(rows, self.dtype)))

    def get_mla_kv_buffer(
        self, layer: Layer, loc: Tensor, dst_dtype: torch.dtype | None = None
    ) -> tuple[Tensor, Tensor]:
        index = self._loaded_layer_index(layer.layer_id)
        dtype = dst_dtype or self.dtype
        return cast(self._read(self._latent[index], loc), dtype), cast(self._read(self._rope[index], loc), dtype)

    def get_key_buffer(self, layer_id: int) -> Tensor:
        return self._in_pages(self._latent[self._loaded_layer_index(layer_id)])

    def get_value_buffer(self, layer_id: int) -> Tensor:
        return self._in_pages(self._rope[self._loaded_layer_index(layer_id)])

    def get_index_k_buffer(self, layer_id: int) -> Tensor:
        return self._in_pages(self._index_k[self._loaded_layer_index(layer_id)])

    def get_state_buf_infos(self) -> tuple[list[int], list[int], list[int]]:
        return (
            [buffer.data_ptr() for buffer in self._index_k],
            [buffer.nbytes for buffer in self._index_k],
            [buffer[: self.page_size].nbytes for buffer in self._index_k],
        )

    def get_kv_size_bytes(self) -> int:
        return sum(buffer.nbytes for buffer in self._latent + self._rope + self._index_k)

    def _in_pages(self, buffer: Tensor) -> Tensor:
        return buffer.view(-1, self.page_size, 1, buffer.shape[-1])
