"""pool.dsa: an MLA pool and an index pool. The index block has only the layers that have pages."""

from itertools import compress
from typing import Any

import msgspec
import torch
from torch import Tensor

from kvconform.contract.pools import BufferInfos, Layer
from kvconform.contract.pools.dsa import DsaConfig
from kvconform.contract.pools.dsv4 import Dsv4IndexConfig
from kvconform.optimized.checks import check
from kvconform.optimized.kernels import SHORT_MOVE, Kernels
from kvconform.optimized.kernels.portable.rows import carried, cast
from kvconform.optimized.pools.mla import MlaPool
from kvconform.optimized.pools.pages import FNUZ_LIMITS, IndexPool, check_floats, quantize
from kvconform.optimized.pools.prepared import short_move
from kvconform.optimized.pools.slots import check_move, describe


class DsaPool(MlaPool):
    def __init__(self, config: DsaConfig, kernels: Kernels, device: torch.device, index_ratio: int = 1) -> None:
        self._packed = config.packed
        if config.packed:  # To the MLA pool, scales and rope values are 144 more fp8 columns.
            config = msgspec.structs.replace(config, packed=False, qk_rope_head_dim=656 - 512)
        super().__init__(config, kernels, device)
        layer_ids = range(self.start_layer, self.end_layer + 1)
        with_pages = sorted({*layer_ids} - {*compress(layer_ids, config.skip_topk_layers)})
        self._index_numbers = {layer_id: number for number, layer_id in enumerate(with_pages)}
        index = Dsv4IndexConfig(
            size=self.size * index_ratio,
            page_size=self.page_size,
            layer_num=len(with_pages),
            fp8_dtype=config.fp8_dtype,
            debug=config.debug,
        )
        self._index = IndexPool(index, kernels, device)
        self._short_move_of_all = short_move(kernels, self._blocks, self._index.lanes)
        block = self._index.block
        self._index_buffers = [
            block[self._index_numbers[layer_id]] if layer_id in with_pages else block.new_empty((0, block.shape[2]))
            for layer_id in layer_ids
        ]

    def set_kv_buffer(
        self, layer: Layer, loc: Tensor, cache_k: Tensor, cache_v: Tensor | None, layer_id_override: int | None = None
    ) -> None:
        check(not self._packed, "a packed pool takes rows through set_mla_kv_buffer only")
        super().set_kv_buffer(layer, loc, cache_k, cache_v, layer_id_override)

    def set_mla_kv_buffer(self, layer: Layer, loc: Tensor, cache_k_nope: Tensor, cache_k_rope: Tensor) -> None:
        if not self._packed:
            super().set_mla_kv_buffer(layer, loc, cache_k_nope, cache_k_rope)
            return
        check_floats(cache_k_nope, loc.numel(), 1, 512)
        check_floats(cache_k_rope, loc.numel(), 1, 64)
        values, scales = quantize(
            cache_k_nope[:, 0], 128, None, self._kernels, self._debug, FNUZ_LIMITS.get(self.dtype)
        )
        rope = cast(cache_k_rope[:, 0], torch.bfloat16, None)
        tail = torch.cat([scales.view(torch.float16), carried(rope)], dim=1).view(self.dtype)
        super().set_mla_kv_buffer(layer, loc, values[:, None], tail[:, None])

    def get_mla_kv_buffer(
        self, layer: Layer, loc: Tensor, dst_dtype: torch.dtype | None = None
    ) -> tuple[Tensor, Tensor]:
        check(not self._packed, "a packed pool gives rows through get_key_buffer only")
        return super().get_mla_kv_buffer(layer, loc, dst_dtype)

    def get_index_k_with_scale_buffer(self, layer_id: int) -> Tensor:
        return self._index_buffers[self._await_layer(layer_id)][0]

    def set_index_k_scale_buffer(self, layer_id: int, loc: Tensor, index_k: Tensor, index_k_scale: Tensor) -> None:
        self._index.set_index_k_scale_buffer(self._index_number(layer_id), loc, index_k, index_k_scale)

    def get_index_k_scale_buffer(
        self, layer_id: int, seq_len_tensor: Tensor, page_indices: Tensor, seq_len_sum: int, max_seq_len: int
    ) -> tuple[Tensor, Tensor]:
        number = self._index_number(layer_id)
        self._await_layer(layer_id)
        return self._index.get_index_k_scale_buffer(number, seq_len_tensor, page_indices, seq_len_sum, max_seq_len)

    def get_index_k_continuous(self, layer_id: int, seq_len: int, page_indices: Tensor) -> Tensor:
        return self._one_request(layer_id, seq_len, page_indices)[0]

    def get_index_k_scale_continuous(self, layer_id: int, seq_len: int, page_indices: Tensor) -> Tensor:
        return self._one_request(layer_id, seq_len, page_indices)[1]

    def move_kv_cache(self, tgt_loc: Tensor, src_loc: Tensor) -> None:
        if self._short_move_of_all is not None and 0 < tgt_loc.numel() <= SHORT_MOVE:
            check_move(tgt_loc, src_loc, self.size + self.page_size, self._debug)
            self._short_move_of_all(tgt_loc, src_loc)
        else:
            super().move_kv_cache(tgt_loc, src_loc)
            self._index.move(tgt_loc, src_loc)

    def get_cpu_copy(self, indices: Tensor) -> Any:
        rows = super().get_cpu_copy(indices)
        return rows, self._index.block[:, self._pages(indices)].cpu()

    def load_cpu_copy(self, kv_cache_cpu: Any, indices: Tensor) -> None:
        check(isinstance(kv_cache_cpu, tuple), "the backup is from another kind of pool")
        self._check_slots(indices, written=True)
        (rows, saved), pages, block = kv_cache_cpu, self._pages(indices), self._index.block
        check(saved.shape == (len(block), len(pages), block.shape[2]), "the backup's index pages do not fit")
        super().load_cpu_copy(rows, indices)
        block[:, pages] = saved.to(self.device)

    def get_state_buf_infos(self) -> BufferInfos:
        return describe(self._index_buffers)

    def get_kv_size_bytes(self) -> int:
        return super().get_kv_size_bytes() + self._index.block.nbytes

    def _index_number(self, layer_id: int) -> int:
        check(layer_id in self._index_numbers, f"this pool has no index pages for layer {layer_id}")
        return self._index_numbers[layer_id]

    def _one_request(self, layer_id: int, seq_len: int, page_indices: Tensor) -> tuple[Tensor, Tensor]:
        lengths = torch.full((1,), seq_len, device=self.device)
        return self.get_index_k_scale_buffer(layer_id, lengths, page_indices[None], seq_len, seq_len)

    def _pages(self, row: Tensor) -> Tensor:
        pages = row[:: self.page_size].long().clamp(min=0) // self.page_size  # -1 must not be the last page.
        if self._debug:
            whole = pages[:, None] * self.page_size + torch.arange(self.page_size, device=row.device)
            check(pages.all() and (whole.flatten()[: len(row)] == row).all(), "expected a row from a page's start")
        return pages


CLASSES = {"pool.dsa": DsaPool}
