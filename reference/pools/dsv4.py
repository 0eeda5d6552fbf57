"""pool.dsv4: a window pool, a pool for each ratio, an index pool, and the compressor's states."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kvconform.contract.pools import BufferInfos, TransferCounter
from kvconform.contract.pools.dsv4 import Dsv4Config, KvAndScore, PackedRows, StatePool
from kvconform.reference.pools.pages import Dsv4KvPool, IndexPool
from kvconform.reference.pools.slots import buffer_infos, look_up
from kvconform.reference.preconditions import require, require_within


class Dsv4Pool:
    def __init__(self, config: Dsv4Config, create: Callable[..., Any]) -> None:
        self.page_size = config.page_size
        self.start_layer = config.start_layer
        self.layer_num = len(config.compression_ratios)
        self.device = torch.device("cpu")
        window, c4, c128, index = config.parts()
        self.swa_kv_pool: Dsv4KvPool = create(window)
        self.c4_kv_pool: Dsv4KvPool = create(c4)
        self.c128_kv_pool: Dsv4KvPool = create(c128)
        self.c4_indexer_kv_pool: IndexPool = create(index)
        self.full_to_swa_index_mapping: Tensor | None = None
        self._ratios = config.compression_ratios
        self._counter: TransferCounter | None = None
        self._c128_state_size = config.c128_state_pool_size
        self._c4_states = [_state_pool(config, 4, 512) for _ in range(c4.layer_num)]
        self._c128_states = [_state_pool(config, 128, 512) for _ in range(c128.layer_num)]
        self._index_states = [_state_pool(config, 4, 128) for _ in range(c4.layer_num)]

    def register_mapping(self, full_to_swa_index_mapping: Tensor) -> None:
        self.full_to_swa_index_mapping = full_to_swa_index_mapping

    def translate_loc_from_full_to_swa(self, kv_indices: Tensor) -> Tensor:
        return look_up(self.full_to_swa_index_mapping, kv_indices)

    def register_layer_transfer_counter(self, layer_transfer_counter: TransferCounter | None) -> None:
        self._counter = layer_transfer_counter

    def get_swa_key_buffer(self, layer_id: int) -> Tensor:
        self._wait(layer_id)
        return self.swa_kv_pool.get_key_buffer(self._local(layer_id))

    def set_swa_key_buffer(self, layer_id: int, loc: Tensor, cache_nope_fp8_rope_bf16_pack: PackedRows) -> None:
        self.swa_kv_pool.set_key_buffer(self._local(layer_id), loc, cache_nope_fp8_rope_bf16_pack)

    def set_swa_key_buffer_radix_fused(self, layer_id: int, swa_loc: Tensor, cache_k: Tensor) -> None:
        self.swa_kv_pool.set_key_buffer_fused(self._local(layer_id), swa_loc, cache_k)

    def get_extra_key_buffer(self, layer_id: int) -> Tensor:
        self._wait(layer_id)
        return self._extra_pool(layer_id).get_key_buffer(self._number(layer_id, 4, 128))

    def set_extra_key_buffer(self, layer_id: int, loc: Tensor, cache_nope_fp8_rope_bf16_pack: PackedRows) -> None:
        self._extra_pool(layer_id).set_key_buffer(self._number(layer_id, 4, 128), loc, cache_nope_fp8_rope_bf16_pack)

    def set_extra_key_buffer_fused(self, layer_id: int, loc: Tensor, cache_k: Tensor) -> None:
        self._extra_pool(layer_id).set_key_buffer_fused(self._number(layer_id, 4, 128), loc, cache_k)

    def get_index_k_with_scale_buffer(self, layer_id: int) -> Tensor:
        self._wait(layer_id)
        return self.c4_indexer_kv_pool.get_index_k_with_scale_buffer(self._number(layer_id, 4))

    def set_index_k_scale_buffer(self, layer_id: int, loc: Tensor, index_k: Tensor, index_k_scale: Tensor) -> None:
        self.c4_indexer_kv_pool.set_index_k_scale_buffer(self._number(layer_id, 4), loc, index_k, index_k_scale)

    def get_index_k_scale_buffer(
        self, layer_id: int, seq_len_tensor: Tensor, page_indices: Tensor, seq_len_sum: int, max_seq_len: int
    ) -> tuple[Tensor, Tensor]:
        self._wait(layer_id)
        return self.c4_indexer_kv_pool.get_index_k_scale_buffer(
            self._number(layer_id, 4), seq_len_tensor, page_indices, seq_len_sum, max_seq_len
        )

    def get_attention_compress_states(self, layer_id: int) -> StatePool:
        self._wait(layer_id)
        states = self._c4_states if self._ratios[self._local(layer_id)] == 4 else self._c128_states
        return states[self._number(layer_id, 4, 128)]

    def get_indexer_compress_states(self, layer_id: int) -> StatePool:
        self._wait(layer_id)
        return self._index_states[self._number(layer_id, 4)]

    def clear_c128_req_state(self, req_pool_idx: int) -> None:
        for state in self._c128_states:
            require_within([req_pool_idx], 0, self._c128_state_size // state.ring_size - 1, "request row")
            start = req_pool_idx * state.ring_size
            _clear(state.kv_score_buffer.kv_score[start : start + state.ring_size])

    def get_contiguous_buf_infos(self) -> BufferInfos:
        return buffer_infos(self.c4_kv_pool.buffers + self.c4_indexer_kv_pool.buffers + self.c128_kv_pool.buffers)

    def get_state_buf_infos(self) -> BufferInfos:
        addresses, lens, item_lens = buffer_infos(self.swa_kv_pool.buffers)
        for state in self._c4_states + self._index_states:
            rows = state.kv_score_buffer.kv_score
            addresses.append(rows.data_ptr())
            lens.append(rows.nbytes)
            item_lens.append(rows[: state.ring_size].nbytes)
        return addresses, lens, item_lens

    def get_c128_state_buf_infos(self) -> BufferInfos:
        return buffer_infos([state.kv_score_buffer.kv_score for state in self._c128_states], 128)

    def _local(self, layer_id: int) -> int:
        require_within([layer_id], self.start_layer, self.start_layer + self.layer_num - 1, "layer")
        return layer_id - self.start_layer

    def _number(self, layer_id: int, *ratios: int) -> int:
        """The layer's place among those of its ratio, which must be one of these."""
        local = self._local(layer_id)
        ratio = self._ratios[local]
        require(ratio in ratios, f"layer {layer_id} has ratio {ratio}, and so no such buffer")
        return self._ratios[:local].count(ratio)

    def _extra_pool(self, layer_id: int) -> Dsv4KvPool:
        return self.c4_kv_pool if self._ratios[self._local(layer_id)] == 4 else self.c128_kv_pool

    def _wait(self, layer_id: int) -> None:
        if self._counter is not None:
            self._counter.wait_until(self._local(layer_id))


def _state_pool(config: Dsv4Config, ratio: int, head_dim: int) -> StatePool:
    if ratio == 4:
        size, ring_size, width = config.c4_state_pool_size, 16 if config.speculative else 8, 4 * head_dim
    else:
        size, ring_size, width = config.c128_state_pool_size, 256 if config.speculative else 128, 2 * head_dim
    num_rows = math.ceil((size + ring_size + 1) / ratio) * ratio
    rows = torch.zeros(num_rows, width, dtype=getattr(torch, config.state_dtype))
    _clear(rows[-1:])
    return StatePool(ratio, ring_size, KvAndScore(rows))


def _clear(rows: Tensor) -> None:
    values, scores = rows.chunk(2, dim=1)
    values.fill_(0)
    scores.fill_(-math.inf)
