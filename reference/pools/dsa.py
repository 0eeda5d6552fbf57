"""pool.dsa: an MLA pool, with an index pool beside it for the layers that choose their own top-k."""

from typing import Any

import msgspec
import torch
from torch import Tensor

from kvconform.contract.pools import BufferInfos, Layer
from kvconform.contract.pools.dsa import DsaConfig
from kvconform.contract.pools.dsv4 import Dsv4IndexConfig
from kvconform.reference.indices import as_list
from kvconform.reference.pools.cast import cast
from kvconform.reference.pools.mla import MlaPool
from kvconform.reference.pools.pages import IndexPool, as_bytes, require_shape
from kvconform.reference.pools.quantize import with_float_scales
from kvconform.reference.pools.slots import buffer_infos, sources, targets
from kvconform.reference.preconditions import require, require_same_length


class DsaPool(MlaPool):
    def __init__(self, config: DsaConfig, index_ratio: int = 1) -> None:
        # A packed row is an e4m3fn row whose second part has the bytes of four scales and of the rope values.
        packed = msgspec.structs.replace(config, packed=False, qk_rope_head_dim=4 * 4 + 64 * 2)
        super().__init__(packed if config.packed else config)
        self._packed = config.packed
        skips = config.skip_topk_layers or [False] * self.layer_num
        self._indexed = [index for index, skip in enumerate(skips) if not skip]
        self._index = IndexPool(
            Dsv4IndexConfig(size=self.size * index_ratio, page_size=self.page_size, layer_num=len(self._indexed))
        )

    def set_kv_buffer(
        self, layer: Layer, loc: Tensor, cache_k: Tensor, cache_v: Tensor | None, layer_id_override: int | None = None
    ) -> None:
        require(not self._packed, "packed rows are written by set_mla_kv_buffer")
        super().set_kv_buffer(layer, loc, cache_k, cache_v, layer_id_override)

    def set_mla_kv_buffer(self, layer: Layer, loc: Tensor, cache_k_nope: Tensor, cache_k_rope: Tensor) -> None:
        if self._packed:
            require_shape("cache_k_nope", cache_k_nope, [len(as_list(loc)), 1, 512])
            require_shape("cache_k_rope", cache_k_rope, [len(as_list(loc)), 1, 64])
            nope, scales = with_float_scales(cache_k_nope[:, 0])
            rest = torch.cat([as_bytes(scales), as_bytes(cast(cache_k_rope[:, 0], torch.bfloat16))], dim=1)
            cache_k_nope, cache_k_rope = nope[:, None], rest.view(self.dtype)[:, None]
        super().set_mla_kv_buffer(layer, loc, cache_k_nope, cache_k_rope)

    def get_mla_kv_buffer(
        self, layer: Layer, loc: Tensor, dst_dtype: torch.dtype | None = None
    ) -> tuple[Tensor, Tensor]:
        require(not self._packed, "packed rows are read through get_key_buffer")
        return super().get_mla_kv_buffer(layer, loc, dst_dtype)

    def get_index_k_with_scale_buffer(self, layer_id: int) -> Tensor:
        return self._index_buffers()[self._loaded_layer_index(layer_id)]

    def set_index_k_scale_buffer(self, layer_id: int, loc: Tensor, index_k: Tensor, index_k_scale: Tensor) -> None:
        self._index.set_index_k_scale_buffer(self._index_layer(layer_id), loc, index_k, index_k_scale)

    def get_index_k_scale_buffer(
        self, layer_id: int, seq_len_tensor: Tensor, page_indices: Tensor, seq_len_sum: int, max_seq_len: int
    ) -> tuple[Tensor, Tensor]:
        self._loaded_layer_index(layer_id)
        number = self._index_layer(layer_id)
        return self._index.get_index_k_scale_buffer(number, seq_len_tensor, page_indices, seq_len_sum, max_seq_len)

    def get_index_k_continuous(self, layer_id: int, seq_len: int, page_indices: Tensor) -> Tensor:
        return self.get_index_k_scale_buffer(layer_id, torch.tensor([seq_len]), page_indices[None], seq_len, seq_len)[0]

    def get_index_k_scale_continuous(self, layer_id: int, seq_len: int, page_indices: Tensor) -> Tensor:
        return self.get_index_k_scale_buffer(layer_id, torch.tensor([seq_len]), page_indices[None], seq_len, seq_len)[1]

    def move_kv_cache(self, tgt_loc: Tensor, src_loc: Tensor) -> None:
        self._move_rows(tgt_loc, src_loc)
        self._index.move(as_list(tgt_loc), as_list(src_loc))

    def get_cpu_copy(self, indices: Tensor) -> Any:
        pages = self._pages_of_row(sources(indices, self._num_slots))
        return {"kv": super().get_cpu_copy(indices), "index_k": [buffer[pages] for buffer in self._index.buffers]}

    def load_cpu_copy(self, kv_cache_cpu: Any, indices: Tensor) -> None:
        pages = self._pages_of_row(targets(indices, self._num_slots))
        require(isinstance(kv_cache_cpu, dict), "the backup is of another kind of pool")
        shapes = [(len(pages), buffer.shape[1]) for buffer in self._index.buffers]
        require([saved.shape for saved in kv_cache_cpu["index_k"]] == shapes, "the backup has other index pages")
        super().load_cpu_copy(kv_cache_cpu["kv"], indices)
        for buffer, saved in zip(self._index.buffers, kv_cache_cpu["index_k"], strict=True):
            buffer[pages] = saved

    def get_state_buf_infos(self) -> BufferInfos:
        return buffer_infos(self._index_buffers())

    def get_kv_size_bytes(self) -> int:
        return super().get_kv_size_bytes() + sum(buffer.nbytes for buffer in self._index.buffers)

    def _move_rows(self, tgt_loc: Tensor, src_loc: Tensor) -> None:
        require_same_length(tgt_loc=as_list(tgt_loc), src_loc=as_list(src_loc))
        super().load_cpu_copy(super().get_cpu_copy(src_loc), tgt_loc)

    def _index_layer(self, layer_id: int) -> int:
        require(self._layer_index(layer_id) in self._indexed, f"layer {layer_id} has no index pages")
        return self._indexed.index(self._layer_index(layer_id))

    def _index_buffers(self) -> list[Tensor]:
        buffers = dict(zip(self._indexed, self._index.buffers, strict=True))
        no_pages = torch.zeros(0, 132 * self.page_size, dtype=torch.uint8)
        return [buffers.get(index, no_pages) for index in range(self.layer_num)]

    def _pages_of_row(self, slots: list[int]) -> list[int]:
        pages = [slot // self.page_size for slot in slots[:: self.page_size]]
        whole = [page * self.page_size + offset for page in pages for offset in range(self.page_size)]
        require(slots == whole[: len(slots)] and 0 not in pages, "the slots are not a row from the start of a page")
        return pages
