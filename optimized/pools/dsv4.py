"""pool.dsv4: its parts, and tables from a layer's id to its place in them."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor

from kvconform.contract import IllegalCallError
from kvconform.contract.pools import BufferInfos, TransferCounter
from kvconform.contract.pools.dsv4 import Dsv4Config, KvAndScore, PackedRows, StatePool
from kvconform.optimized.checks import check
from kvconform.optimized.kernels import Kernels
from kvconform.optimized.pools.pages import Dsv4KvPool, IndexPool
from kvconform.optimized.pools.slots import describe, translate

T = TypeVar("T")


class Dsv4Pool:
    def __init__(self, config: Dsv4Config, kernels: Kernels, device: torch.device, create: Callable[..., Any]) -> None:
        self.page_size, self.start_layer = config.page_size, config.start_layer
        self.layer_num, self.device = len(config.compression_ratios), device
        parts = [create(part) for part in config.parts()]
        self.swa_kv_pool: Dsv4KvPool = parts[0]
        self.c4_kv_pool: Dsv4KvPool = parts[1]
        self.c128_kv_pool: Dsv4KvPool = parts[2]
        self.c4_indexer_kv_pool: IndexPool = parts[3]
        self.full_to_swa_index_mapping: Tensor | None = None
        self._config = config
        self._transfer_counter: TransferCounter | None = None

        ratios = dict(enumerate(config.compression_ratios, config.start_layer))
        c4_ids, c128_ids = ([layer_id for layer_id in ratios if ratios[layer_id] == ratio] for ratio in (4, 128))
        self._window = {layer_id: number for number, layer_id in enumerate(ratios)}
        self._index = {layer_id: number for number, layer_id in enumerate(c4_ids)}
        self._extra: dict[int, tuple[Dsv4KvPool, int]] = {
            layer_id: (pool, number)
            for pool, ids in ((self.c4_kv_pool, c4_ids), (self.c128_kv_pool, c128_ids))
            for number, layer_id in enumerate(ids)
        }
        self._c4_ring, self._c128_ring = (ring << config.speculative for ring in (8, 128))
        self._c4_block, c4_states = self._make_states(c4_ids, 4, self._c4_ring, 1024)
        self._c128_block, c128_states = self._make_states(c128_ids, 128, self._c128_ring, 512)
        self._index_block, self._index_states = self._make_states(c4_ids, 4, self._c4_ring, 256)
        self._states = c4_states | c128_states

    def _make_states(self, ids: list[int], ratio: int, ring: int, half: int) -> tuple[Tensor, dict[int, StatePool]]:
        """Makes one block of states, and a view for each layer. A row has `half` values, then as many scores."""
        size = self._config.c4_state_pool_size if ratio == 4 else self._config.c128_state_pool_size
        shape = len(ids), ((size + ring) // ratio + 1) * ratio, 2 * half
        block = torch.zeros(shape, dtype=getattr(torch, self._config.state_dtype), device=self.device)
        block[:, -1, half:] = -torch.inf
        return block, {layer_id: StatePool(ratio, ring, KvAndScore(block[at])) for at, layer_id in enumerate(ids)}

    def register_mapping(self, full_to_swa_index_mapping: Tensor) -> None:
        self.full_to_swa_index_mapping = full_to_swa_index_mapping

    def translate_loc_from_full_to_swa(self, kv_indices: Tensor) -> Tensor:
        return translate(self.full_to_swa_index_mapping, kv_indices, self._config.debug)

    def register_layer_transfer_counter(self, layer_transfer_counter: TransferCounter | None) -> None:
        self._transfer_counter = layer_transfer_counter

    def get_swa_key_buffer(self, layer_id: int) -> Tensor:
        return self.swa_kv_pool.get_key_buffer(self._loaded(self._window, layer_id))

    def set_swa_key_buffer(self, layer_id: int, loc: Tensor, cache_nope_fp8_rope_bf16_pack: PackedRows) -> None:
        self.swa_kv_pool.set_key_buffer(_find(self._window, layer_id), loc, cache_nope_fp8_rope_bf16_pack)

    def set_swa_key_buffer_radix_fused(self, layer_id: int, swa_loc: Tensor, cache_k: Tensor) -> None:
        self.swa_kv_pool.set_key_buffer_fused(_find(self._window, layer_id), swa_loc, cache_k)

    def get_extra_key_buffer(self, layer_id: int) -> Tensor:
        pool, number = self._loaded(self._extra, layer_id)
        return pool.get_key_buffer(number)

    def set_extra_key_buffer(self, layer_id: int, loc: Tensor, cache_nope_fp8_rope_bf16_pack: PackedRows) -> None:
        pool, number = _find(self._extra, layer_id)
        pool.set_key_buffer(number, loc, cache_nope_fp8_rope_bf16_pack)

    def set_extra_key_buffer_fused(self, layer_id: int, loc: Tensor, cache_k: Tensor) -> None:
        pool, number = _find(self._extra, layer_id)
        pool.set_key_buffer_fused(number, loc, cache_k)

    def get_index_k_with_scale_buffer(self, layer_id: int) -> Tensor:
        return self.c4_indexer_kv_pool.get_index_k_with_scale_buffer(self._loaded(self._index, layer_id))

    def set_index_k_scale_buffer(self, layer_id: int, loc: Tensor, index_k: Tensor, index_k_scale: Tensor) -> None:
        self.c4_indexer_kv_pool.set_index_k_scale_buffer(_find(self._index, layer_id), loc, index_k, index_k_scale)

    def get_index_k_scale_buffer(
        self, layer_id: int, seq_len_tensor: Tensor, page_indices: Tensor, seq_len_sum: int, max_seq_len: int
    ) -> tuple[Tensor, Tensor]:
        pool, number = self.c4_indexer_kv_pool, self._loaded(self._index, layer_id)
        return pool.get_index_k_scale_buffer(number, seq_len_tensor, page_indices, seq_len_sum, max_seq_len)

    def get_attention_compress_states(self, layer_id: int) -> StatePool:
        return self._loaded(self._states, layer_id)

    def get_indexer_compress_states(self, layer_id: int) -> StatePool:
        return self._loaded(self._index_states, layer_id)

    def clear_c128_req_state(self, req_pool_idx: int) -> None:
        start, stop = req_pool_idx * self._c128_ring, (req_pool_idx + 1) * self._c128_ring
        fits = start >= 0 and stop <= self._config.c128_state_pool_size
        check(fits or not len(self._c128_block), f"request row {req_pool_idx} has no ring")
        self._c128_block[:, start:stop, :512] = 0
        self._c128_block[:, start:stop, 512:] = -torch.inf

    def get_contiguous_buf_infos(self) -> BufferInfos:
        return describe([*self.c4_kv_pool.block, *self.c4_indexer_kv_pool.block, *self.c128_kv_pool.block])

    def get_state_buf_infos(self) -> BufferInfos:
        pages, rings = (
            describe([*self.swa_kv_pool.block]),
            describe([*self._c4_block, *self._index_block], self._c4_ring),
        )
        return pages[0] + rings[0], pages[1] + rings[1], pages[2] + rings[2]

    def get_c128_state_buf_infos(self) -> BufferInfos:
        return describe([*self._c128_block], 128)

    def _loaded(self, table: Mapping[int, T], layer_id: int) -> T:
        found = _find(table, layer_id)
        if self._transfer_counter is not None:
            self._transfer_counter.wait_until(layer_id - self.start_layer)
        return found


def _find(table: Mapping[int, T], layer_id: int) -> T:
    if layer_id not in table:
        raise IllegalCallError(f"layer {layer_id} has no such buffer; layers {sorted(table)} do")
    return table[layer_id]


CLASSES = {"pool.dsv4": Dsv4Pool}
