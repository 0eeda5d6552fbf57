"""pool.dsa: an MLA pool, with an index pool beside it for the layers that choose their own top-k."""

from typing import Any

import msgspec
import torch
from torch import Tensor

from kvconform.contract.pools import BufferInfos, Layer
from kvconform.contract.pools.dsa import DsaConfig
from kvconform.contract.pools.dsv4 import Dsv4IndexConfig
from kvconform.reference.indices import as_list
from kvconform.reference.pools import preconditions
from kvconform.reference.pools.cast import cast
from kvconform.reference.pools.mla import MlaPool
from kvconform.reference.pools.pages import IndexPool, as_bytes
from kvconform.reference.pools.quantize import with_float_scales
from kvconform.reference.pools.slots import buffer_infos, without_padding


class DsaPool(MlaPool):
    """The pool of DeepSeek sparse attention. It has `index_ratio` index slots for each slot of its rows."""

    def __init__(self, config: DsaConfig, index_ratio: int = 1) -> None:
        # A packed row is an fp8 row whose second part has the bytes of four scales and of the rope values.
        packed = msgspec.structs.replace(config, packed=False, qk_rope_head_dim=4 * 4 + 64 * 2)
        super().__init__(packed if config.packed else config)
        self._packed = config.packed
        skips = config.skip_topk_layers or [False] * self.layer_num
        self._indexed_ids = [layer_id for layer_id, skip in enumerate(skips, self.start_layer) if not skip]
        index = Dsv4IndexConfig(
            size=self.size * index_ratio,
            page_size=self.page_size,
            layer_num=len(self._indexed_ids),
            fp8_dtype=config.fp8_dtype,
        )
        self._index = IndexPool(index)

    def set_kv_buffer(
        self, layer: Layer, loc: Tensor, cache_k: Tensor, cache_v: Tensor | None, layer_id_override: int | None = None
    ) -> None:
        """Stores whole rows, in a pool that is not packed. Rules: dsa-pool.row."""
        preconditions.dsa_set_kv_buffer(self._packed)
        super().set_kv_buffer(layer, loc, cache_k, cache_v, layer_id_override)

    def set_mla_kv_buffer(self, layer: Layer, loc: Tensor, cache_k_nope: Tensor, cache_k_rope: Tensor) -> None:
        """Stores rows from their two parts. A packed pool first quantizes the latent part. Rules: dsa-pool.row."""
        if self._packed:
            preconditions.dsa_packed_rows(loc, cache_k_nope, cache_k_rope)
            nope, scales = with_float_scales(cache_k_nope[:, 0], self.dtype)
            rest = torch.cat([as_bytes(scales), as_bytes(cast(cache_k_rope[:, 0], torch.bfloat16))], dim=1)
            cache_k_nope, cache_k_rope = nope[:, None], rest.view(self.dtype)[:, None]
        super().set_mla_kv_buffer(layer, loc, cache_k_nope, cache_k_rope)

    def get_mla_kv_buffer(
        self, layer: Layer, loc: Tensor, dst_dtype: torch.dtype | None = None
    ) -> tuple[Tensor, Tensor]:
        """Copies both parts of these rows out of a pool that is not packed. Rules: pool.read."""
        preconditions.dsa_get_mla_kv_buffer(self._packed)
        return super().get_mla_kv_buffer(layer, loc, dst_dtype)

    def get_index_k_with_scale_buffer(self, layer_id: int) -> Tensor:
        """Gives a view of one layer's index pages. Rules: index.store, pool.layer-wait."""
        return self._index_buffers()[self._wait_for_layer(layer_id)]

    def set_index_k_scale_buffer(self, layer_id: int, loc: Tensor, index_k: Tensor, index_k_scale: Tensor) -> None:
        """Stores an index key and its scale in each slot. Rules: index.store."""
        self._index.set_index_k_scale_buffer(self._index_layer(layer_id), loc, index_k, index_k_scale)

    def get_index_k_scale_buffer(
        self, layer_id: int, seq_len_tensor: Tensor, page_indices: Tensor, seq_len_sum: int, max_seq_len: int
    ) -> tuple[Tensor, Tensor]:
        """Gives the index keys and scales of a batch of requests. Rules: index.read, pool.layer-wait."""
        self._wait_for_layer(layer_id)
        number = self._index_layer(layer_id)
        return self._index.get_index_k_scale_buffer(number, seq_len_tensor, page_indices, seq_len_sum, max_seq_len)

    def get_index_k_continuous(self, layer_id: int, seq_len: int, page_indices: Tensor) -> Tensor:
        """Gives the index keys of one request. Rules: index.read."""
        return self.get_index_k_scale_buffer(layer_id, torch.tensor([seq_len]), page_indices[None], seq_len, seq_len)[0]

    def get_index_k_scale_continuous(self, layer_id: int, seq_len: int, page_indices: Tensor) -> Tensor:
        """Gives the index scales of one request. Rules: index.read."""
        return self.get_index_k_scale_buffer(layer_id, torch.tensor([seq_len]), page_indices[None], seq_len, seq_len)[1]

    def move_kv_cache(self, tgt_loc: Tensor, src_loc: Tensor) -> None:
        """Copies each slot's row, index key and scale in every layer. Rules: dsa-pool.move."""
        self._move_rows(tgt_loc, src_loc)
        self._index.move(*map(as_list, without_padding(tgt_loc, src_loc)))

    def get_cpu_copy(self, indices: Tensor) -> Any:
        """Copies these rows, and the whole index pages that they lie in. Rules: dsa-pool.backup."""
        pages = self._pages_of_row(indices)
        return {"kv": super().get_cpu_copy(indices), "index_k": [buffer[pages] for buffer in self._index.buffers]}

    def load_cpu_copy(self, kv_cache_cpu: Any, indices: Tensor) -> None:
        """Writes a snapshot's rows and its whole index pages to these slots. Rules: dsa-pool.backup."""
        pages = self._pages_of_row(indices)
        preconditions.dsa_load_cpu_copy(kv_cache_cpu, len(pages), self._index.buffers)
        super().load_cpu_copy(kv_cache_cpu["kv"], indices)
        for buffer, saved in zip(self._index.buffers, kv_cache_cpu["index_k"], strict=True):
            buffer[pages] = saved

    def get_state_buf_infos(self) -> BufferInfos:
        """Describes each layer's index buffer. Rules: pool.buffer-infos."""
        return buffer_infos(self._index_buffers())

    def get_kv_size_bytes(self) -> int:
        """Counts the bytes of all rows and index pages. Rules: pool.sizes."""
        return super().get_kv_size_bytes() + sum(buffer.nbytes for buffer in self._index.buffers)

    def _move_rows(self, tgt_loc: Tensor, src_loc: Tensor) -> None:
        preconditions.move(tgt_loc, src_loc, self._num_slots)
        tgt_loc, src_loc = without_padding(tgt_loc, src_loc)
        super().load_cpu_copy(super().get_cpu_copy(src_loc), tgt_loc)

    def _index_layer(self, layer_id: int) -> int:
        """Gives the layer's number in the index pool, which leaves out the layers that have no index pages."""
        preconditions.layer(layer_id, self.start_layer, self.layer_num)
        preconditions.dsa_index_layer(layer_id, self._indexed_ids)
        return self._indexed_ids.index(layer_id)

    def _index_buffers(self) -> list[Tensor]:
        """Gives each layer's index buffer. That of a layer with no index pages is empty."""
        buffers = dict(zip(self._indexed_ids, self._index.buffers, strict=True))
        no_pages = torch.zeros(0, 132 * self.page_size, dtype=torch.uint8)
        return [buffers.get(layer_id, no_pages) for layer_id in range(self.start_layer, self.end_layer + 1)]

    def _pages_of_row(self, indices: Tensor) -> list[int]:
        preconditions.dsa_row(indices, self._num_slots, self.page_size)
        return [slot // self.page_size for slot in as_list(indices)[:: self.page_size]]


CLASSES = {"pool.dsa": DsaPool}
