"""pool.mla_indexed: a latent block, a rope block and an index-K block."""

from functools import cached_property

import torch
from torch import Tensor

from kvconform.contract import MlaConfig
from kvconform.contract.pools import BufferInfos, Layer
from kvconform.contract.pools.mla_indexed import MlaIndexedConfig
from kvconform.optimized.checks import check
from kvconform.optimized.kernels import Kernels
from kvconform.optimized.pools.base import KvPool
from kvconform.optimized.pools.prepared import LayerStores
from kvconform.optimized.pools.slots import describe


class SplitMlaPool(KvPool):
    """An MLA pool whose key is a latent block and whose value is a rope block. `index_head_dim` adds an index-K block.

    `k_buffer`, `v_buffer` and `index_k_buffer` are the blocks as `[layers, pages, page_size, 1, width]`, in
    `store_dtype`. The last is None if there is no such block.
    """

    def __init__(
        self, config: MlaConfig, kernels: Kernels, device: torch.device, index_head_dim: int | None = None
    ) -> None:
        self.kv_lora_rank, self.qk_rope_head_dim = self._widths = [config.kv_lora_rank, config.qk_rope_head_dim]
        self.index_head_dim = index_head_dim
        super().__init__(config, [(1, width) for width in (*self._widths, index_head_dim) if width], kernels, device)
        self._nope, self._rope = self._blocks[:2]
        paged = [torch.unflatten(block.view(self.store_dtype), 1, (-1, self.page_size)) for block in self._blocks]
        self.k_buffer, self.v_buffer = paged[:2]
        self.index_k_buffer = paged[2] if index_head_dim else None

    def set_kv_buffer(
        self, layer: Layer, loc: Tensor, cache_k: Tensor, cache_v: Tensor | None, layer_id_override: int | None = None
    ) -> None:
        layer_id = layer.layer_id if layer_id_override is None else layer_id_override
        if cache_v is None:
            check(self._is_whole_row(cache_k), "without cache_v, cache_k must hold the latent and the rope part")
            cache_k, cache_v = torch.split(cache_k, self._widths, dim=-1)
        self._store_layer(self._part_stores, layer_id, loc, cache_k, cache_v)

    def set_mla_kv_buffer(self, layer: Layer, loc: Tensor, cache_k_nope: Tensor, cache_k_rope: Tensor) -> None:
        self._store_layer(self._part_stores, layer.layer_id, loc, cache_k_nope, cache_k_rope)

    def get_mla_kv_buffer(
        self, layer: Layer, loc: Tensor, dst_dtype: torch.dtype | None = None
    ) -> tuple[Tensor, Tensor]:
        at = self._await_layer(layer.layer_id)
        nope, rope = self._gather([self._nope[at], self._rope[at]], loc, dst_dtype or self.dtype)
        return nope[0], rope[0]

    def get_key_buffer(self, layer_id: int) -> Tensor:
        return self._pages(self._nope, layer_id)

    def get_value_buffer(self, layer_id: int) -> Tensor:
        return self._pages(self._rope, layer_id)

    def get_kv_size_bytes(self) -> int:
        return sum(block.nbytes for block in self._blocks)

    def get_state_buf_infos(self) -> BufferInfos:
        return describe([] if self.index_k_buffer is None else list(self.index_k_buffer))

    @cached_property
    def _part_stores(self) -> LayerStores:
        return LayerStores(self._kernels, self._nope, self._rope)

    def _pages(self, block: Tensor, layer_id: int) -> Tensor:
        return block[self._await_layer(layer_id).start].view(-1, self.page_size, *block.shape[2:])

    def _is_whole_row(self, rows: Tensor) -> bool:
        return rows.shape[-1:] == (sum(self._widths),)


class MlaIndexedPool(SplitMlaPool):
    def __init__(self, config: MlaIndexedConfig, kernels: Kernels, device: torch.device) -> None:
        super().__init__(config, kernels, device, config.index_head_dim)
        self._index_k = self._blocks[2]

    def set_index_k_buffer(self, layer_id: int, loc: Tensor, index_k: Tensor) -> None:
        rows = index_k[:, None] if index_k.dim() == 2 else index_k
        self._store_layer(self._index_stores, layer_id, loc, rows, rows)

    def get_index_k_buffer(self, layer_id: int) -> Tensor:
        return self._pages(self._index_k, layer_id)

    @cached_property
    def _index_stores(self) -> LayerStores:
        return LayerStores(self._kernels, self._index_k)


CLASSES = {"pool.mla_indexed": MlaIndexedPool}
