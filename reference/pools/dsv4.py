"""pool.dsv4: a window pool, a pool for each ratio, an index pool, and the compressor's states."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kvconform.contract.pools import BufferInfos, TransferCounter
from kvconform.contract.pools.dsv4 import Dsv4Config, KvAndScore, PackedRows, StatePool
from kvconform.reference.pools import preconditions
from kvconform.reference.pools.pages import Dsv4KvPool, IndexPool
from kvconform.reference.pools.slots import buffer_infos, look_up


class Dsv4Pool:
    """The pool of DeepSeek-V4. It passes each call on to the part that has the layer's buffer.

    Every layer has window rows. A layer of ratio 4 or 128 also has compressed rows, which SGLang calls *extra* keys.

    Rules: pool.sizes.
    """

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
        """Keeps the allocator's own tensor, so that later changes to it show here. Rules: pool.translate."""
        self.full_to_swa_index_mapping = full_to_swa_index_mapping

    def translate_loc_from_full_to_swa(self, kv_indices: Tensor) -> Tensor:
        """Gives the window slot of each full slot. Rules: pool.translate."""
        return look_up(self.full_to_swa_index_mapping, kv_indices)

    def register_layer_transfer_counter(self, layer_transfer_counter: TransferCounter | None) -> None:
        """Sets the counter on which each getter waits for its layer. Rules: pool.layer-wait."""
        self._counter = layer_transfer_counter

    def get_swa_key_buffer(self, layer_id: int) -> Tensor:
        """Gives a view of one layer's window pages. Rules: dsv4-pool.page, pool.layer-wait."""
        self._wait(layer_id)
        return self.swa_kv_pool.get_key_buffer(self._layer_index(layer_id))

    def set_swa_key_buffer(self, layer_id: int, loc: Tensor, cache_nope_fp8_rope_bf16_pack: PackedRows) -> None:
        """Stores quantized rows in slots of the window pool. Rules: dsv4-pool.page."""
        self.swa_kv_pool.set_key_buffer(self._layer_index(layer_id), loc, cache_nope_fp8_rope_bf16_pack)

    def set_swa_key_buffer_radix_fused(self, layer_id: int, swa_loc: Tensor, cache_k: Tensor) -> None:
        """Quantizes rows, and stores them in slots of the window pool. Rules: dsv4-pool.quantize."""
        self.swa_kv_pool.set_key_buffer_fused(self._layer_index(layer_id), swa_loc, cache_k)

    def get_extra_key_buffer(self, layer_id: int) -> Tensor:
        """Gives a view of one layer's compressed pages. Rules: dsv4-pool.page, pool.layer-wait."""
        self._wait(layer_id)
        return self._extra_pool(layer_id).get_key_buffer(self._index_in_part(layer_id, 4, 128))

    def set_extra_key_buffer(self, layer_id: int, loc: Tensor, cache_nope_fp8_rope_bf16_pack: PackedRows) -> None:
        """Stores quantized rows in the pool of the layer's ratio. Rules: dsv4-pool.page."""
        self._extra_pool(layer_id).set_key_buffer(
            self._index_in_part(layer_id, 4, 128), loc, cache_nope_fp8_rope_bf16_pack
        )

    def set_extra_key_buffer_fused(self, layer_id: int, loc: Tensor, cache_k: Tensor) -> None:
        """Quantizes rows, and stores them in the pool of the layer's ratio. Rules: dsv4-pool.quantize."""
        self._extra_pool(layer_id).set_key_buffer_fused(self._index_in_part(layer_id, 4, 128), loc, cache_k)

    def get_index_k_with_scale_buffer(self, layer_id: int) -> Tensor:
        """Gives a view of a ratio-4 layer's index pages. Rules: index.store, pool.layer-wait."""
        self._wait(layer_id)
        return self.c4_indexer_kv_pool.get_index_k_with_scale_buffer(self._index_in_part(layer_id, 4))

    def set_index_k_scale_buffer(self, layer_id: int, loc: Tensor, index_k: Tensor, index_k_scale: Tensor) -> None:
        """Stores index keys and their scales in a ratio-4 layer. Rules: index.store."""
        self.c4_indexer_kv_pool.set_index_k_scale_buffer(self._index_in_part(layer_id, 4), loc, index_k, index_k_scale)

    def get_index_k_scale_buffer(
        self, layer_id: int, seq_len_tensor: Tensor, page_indices: Tensor, seq_len_sum: int, max_seq_len: int
    ) -> tuple[Tensor, Tensor]:
        """Gives the index keys and scales of a batch of requests. Rules: index.read, pool.layer-wait."""
        self._wait(layer_id)
        return self.c4_indexer_kv_pool.get_index_k_scale_buffer(
            self._index_in_part(layer_id, 4), seq_len_tensor, page_indices, seq_len_sum, max_seq_len
        )

    def get_attention_compress_states(self, layer_id: int) -> StatePool:
        """Gives the state pool of the layer's compressor. Rules: dsv4-pool.state, pool.layer-wait."""
        self._wait(layer_id)
        states = self._c4_states if self._ratios[self._layer_index(layer_id)] == 4 else self._c128_states
        return states[self._index_in_part(layer_id, 4, 128)]

    def get_indexer_compress_states(self, layer_id: int) -> StatePool:
        """Gives the state pool of a ratio-4 layer's indexer. Rules: dsv4-pool.state, pool.layer-wait."""
        self._wait(layer_id)
        return self._index_states[self._index_in_part(layer_id, 4)]

    def clear_c128_req_state(self, req_pool_idx: int) -> None:
        """Clears one request's ring of states in every ratio-128 layer. Rules: dsv4-pool.state."""
        for state in self._c128_states:
            preconditions.state_ring(req_pool_idx, self._c128_state_size // state.ring_size)
            start = req_pool_idx * state.ring_size
            _clear(state.kv_score_buffer.kv_score[start : start + state.ring_size])

    def get_contiguous_buf_infos(self) -> BufferInfos:
        """Describes the buffers of ratio 4, then of the index, then of ratio 128. Rules: pool.buffer-infos."""
        return buffer_infos(self.c4_kv_pool.buffers + self.c4_indexer_kv_pool.buffers + self.c128_kv_pool.buffers)

    def get_state_buf_infos(self) -> BufferInfos:
        """Describes the window buffers, then the ratio-4 states, then the index states. A state's item is one ring.

        Rules: pool.buffer-infos.
        """
        addresses, lens, item_lens = buffer_infos(self.swa_kv_pool.buffers)
        for state in self._c4_states + self._index_states:
            rows = state.kv_score_buffer.kv_score
            addresses.append(rows.data_ptr())
            lens.append(rows.nbytes)
            item_lens.append(rows[: state.ring_size].nbytes)
        return addresses, lens, item_lens

    def get_c128_state_buf_infos(self) -> BufferInfos:
        """Describes the ratio-128 states, in items of 128 rows. Rules: pool.buffer-infos."""
        return buffer_infos([state.kv_score_buffer.kv_score for state in self._c128_states], 128)

    def _layer_index(self, layer_id: int) -> int:
        preconditions.layer(layer_id, self.start_layer, self.layer_num)
        return layer_id - self.start_layer

    def _index_in_part(self, layer_id: int, *ratios: int) -> int:
        """Counts the earlier layers of the same ratio. The layer's ratio must be one of `ratios`."""
        local = self._layer_index(layer_id)
        ratio = self._ratios[local]
        preconditions.layer_ratio(layer_id, ratio, ratios)
        return self._ratios[:local].count(ratio)

    def _extra_pool(self, layer_id: int) -> Dsv4KvPool:
        return self.c4_kv_pool if self._ratios[self._layer_index(layer_id)] == 4 else self.c128_kv_pool

    def _wait(self, layer_id: int) -> None:
        if self._counter is not None:
            self._counter.wait_until(self._layer_index(layer_id))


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
    """Gives the rows values 0 and scores minus infinity, so that they have no weight. Rules: dsv4-pool.state."""
    values, scores = rows.chunk(2, dim=1)
    values.fill_(0)
    scores.fill_(-math.inf)


CLASSES = {"pool.dsv4": Dsv4Pool}
