"""pool.mla_indexed: a latent buffer, a rope buffer and an index-K buffer per layer."""

import torch
from torch import Tensor

from kvconform.contract.pools import BufferInfos, Layer
from kvconform.contract.pools.mla_indexed import MlaIndexedConfig
from kvconform.reference.pools import preconditions
from kvconform.reference.pools.base import KvPool
from kvconform.reference.pools.cast import cast
from kvconform.reference.pools.slots import buffer_infos


class MlaIndexedPool(KvPool):
    """The MLA pool as Ascend has it. A slot's key is its latent part, and its value is its rope part."""

    def __init__(self, config: MlaIndexedConfig) -> None:
        super().__init__(config)
        self._latent_width = config.kv_lora_rank
        self._latent = self._add_buffers(1, config.kv_lora_rank)
        self._rope = self._add_buffers(1, config.qk_rope_head_dim)
        self._index_k = self._add_buffers(1, config.index_head_dim)

    def set_kv_buffer(
        self, layer: Layer, loc: Tensor, cache_k: Tensor, cache_v: Tensor | None, layer_id_override: int | None = None
    ) -> None:
        """Stores both parts. If `cache_v` is None, `cache_k` holds both. Rules: pool.store, pool.cast."""
        index = self._layer_index(layer.layer_id if layer_id_override is None else layer_id_override)
        if cache_v is None:
            preconditions.joined_rows(cache_k)
            cache_k, cache_v = cache_k[:, :, : self._latent_width], cache_k[:, :, self._latent_width :]
        self._write(
            loc,
            (self._latent[index], cast(cache_k, self.dtype)),
            (self._rope[index], cast(cache_v, self.dtype)),
        )

    def set_mla_kv_buffer(self, layer: Layer, loc: Tensor, cache_k_nope: Tensor, cache_k_rope: Tensor) -> None:
        """Stores rows from their latent part and their rope part. Rules: pool.store, pool.cast."""
        self.set_kv_buffer(layer, loc, cache_k_nope, cache_k_rope)

    def set_index_k_buffer(self, layer_id: int, loc: Tensor, index_k: Tensor) -> None:
        """Stores index-K rows, cast to the pool's dtype. Rules: pool.index-k."""
        rows = index_k.unsqueeze(1) if index_k.dim() == 2 else index_k
        self._write(loc, (self._index_k[self._layer_index(layer_id)], cast(rows, self.dtype)))

    def get_mla_kv_buffer(
        self, layer: Layer, loc: Tensor, dst_dtype: torch.dtype | None = None
    ) -> tuple[Tensor, Tensor]:
        """Copies both parts of these rows, cast to `dst_dtype` if it is given. Rules: pool.read, pool.cast."""
        index = self._wait_for_layer(layer.layer_id)
        dtype = dst_dtype or self.dtype
        return cast(self._read(self._latent[index], loc), dtype), cast(self._read(self._rope[index], loc), dtype)

    def get_key_buffer(self, layer_id: int) -> Tensor:
        """Gives a view of one layer's latent parts, in pages. Rules: pool.split-views, pool.layer-wait."""
        return self._in_pages(self._latent[self._wait_for_layer(layer_id)])

    def get_value_buffer(self, layer_id: int) -> Tensor:
        """Gives a view of one layer's rope parts, in pages. Rules: pool.split-views, pool.layer-wait."""
        return self._in_pages(self._rope[self._wait_for_layer(layer_id)])

    def get_index_k_buffer(self, layer_id: int) -> Tensor:
        """Gives a view of one layer's index-K rows, in pages. Rules: pool.split-views, pool.layer-wait."""
        return self._in_pages(self._index_k[self._wait_for_layer(layer_id)])

    def get_state_buf_infos(self) -> BufferInfos:
        """Describes each layer's index-K buffer. Rules: pool.buffer-infos."""
        return buffer_infos(self._index_k, self.page_size)

    def get_kv_size_bytes(self) -> int:
        """Counts the bytes of all three buffers of every layer. Rules: pool.sizes."""
        return sum(buffer.nbytes for buffer in self._latent + self._rope + self._index_k)

    def _in_pages(self, buffer: Tensor) -> Tensor:
        return buffer.view(-1, self.page_size, 1, buffer.shape[-1])


CLASSES = {"pool.mla_indexed": MlaIndexedPool}
