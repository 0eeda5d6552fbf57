"""Pools whose pages are runs of bytes: pool.dsv4_index, and pool.dsv4_kv with its packed page."""

import math

import torch
from torch import Tensor

from kvconform.contract.pools.dsv4 import Dsv4KvConfig, PackedRows, PagesConfig
from kvconform.reference.indices import as_list
from kvconform.reference.pools import preconditions
from kvconform.reference.pools.cast import cast
from kvconform.reference.pools.quantize import LIMITS, with_power_of_two_scales


def as_bytes(rows: Tensor) -> Tensor:
    """Copies `[tokens, width]` values into `[tokens, bytes]` of uint8."""
    return torch.empty(rows.shape, dtype=rows.dtype).copy_(rows).view(torch.uint8)


class PagePool:
    """A pool with a uint8 buffer `[pages, page_bytes]` for each layer. A subclass lays out the page.

    Rules: pool.sizes.
    """

    def __init__(self, config: PagesConfig, page_bytes: int) -> None:
        self.size = config.size
        self.page_size = config.page_size
        self.layer_num = config.layer_num
        self.device = torch.device("cpu")
        self.fp8_dtype: torch.dtype = getattr(torch, config.fp8_dtype)
        num_pages = (self.size + self.page_size + 1) // self.page_size
        if config.spare_slots is not None:
            num_pages = math.ceil((self.size + config.spare_slots) / self.page_size)
        self.buffers = [torch.zeros(num_pages, page_bytes, dtype=torch.uint8) for _ in range(self.layer_num)]

    def _buffer(self, layer_id: int) -> Tensor:
        preconditions.layer(layer_id, 0, self.layer_num)
        return self.buffers[layer_id]

    def _byte_runs(self, buffer: Tensor, slot: int) -> list[Tensor]:
        """Gives views of the runs of bytes that belong to one slot."""
        raise NotImplementedError

    def _write(self, buffer: Tensor, slots: list[int], *parts: Tensor) -> None:
        """Stores row `i` of each part in one run of `slots[i]`. Padding rows are skipped.

        Rules: pool.padding, pool.padding-minus-one, pool.stray-write.
        """
        for slot, *row in zip(slots, *map(as_bytes, parts), strict=True):
            if slot not in preconditions.PADDING_SLOTS:
                for place, run in zip(self._byte_runs(buffer, slot), row, strict=True):
                    place.copy_(run)


class IndexPool(PagePool):
    """A pool of index keys. A page has `page_size` keys of 128 bytes, and then their float32 scales."""

    def __init__(self, config: PagesConfig) -> None:
        super().__init__(config, 132 * config.page_size)

    def _byte_runs(self, buffer: Tensor, slot: int) -> list[Tensor]:
        page, offset = divmod(slot, self.page_size)
        key, scale = 128 * offset, 128 * self.page_size + 4 * offset
        return [buffer[page, key : key + 128], buffer[page, scale : scale + 4]]

    def get_index_k_with_scale_buffer(self, layer_id: int) -> Tensor:
        """Gives a view of one layer's pages. Rules: index.store."""
        return self._buffer(layer_id)

    def set_index_k_scale_buffer(self, layer_id: int, loc: Tensor, index_k: Tensor, index_k_scale: Tensor) -> None:
        """Stores a quantized key and its scale in each slot. Rules: index.store."""
        scales = index_k_scale[:, None] if index_k_scale.dim() == 1 else index_k_scale
        preconditions.set_index_keys(self, loc, index_k, scales)
        self._write(self._buffer(layer_id), as_list(loc), index_k, scales)

    def get_index_k_scale_buffer(
        self, layer_id: int, seq_len_tensor: Tensor, page_indices: Tensor, seq_len_sum: int, max_seq_len: int
    ) -> tuple[Tensor, Tensor]:
        """Gives the bytes of each request's keys and scales, in token order. Rules: index.read."""
        seq_lens = as_list(seq_len_tensor)
        preconditions.get_index_keys(self, seq_lens, page_indices, seq_len_sum, max_seq_len)
        slots = []
        for seq_len, row in zip(seq_lens, page_indices, strict=True):
            pages = as_list(row)
            slots += [pages[at // self.page_size] * self.page_size + at % self.page_size for at in range(seq_len)]
        return self._read(self._buffer(layer_id), slots)

    def move(self, tgt_slots: list[int], src_slots: list[int]) -> None:
        """Copies each source slot's key and scale to its target, in every layer. Rules: dsa-pool.move."""
        for buffer in self.buffers:
            self._write(buffer, tgt_slots, *self._read(buffer, src_slots))

    def _read(self, buffer: Tensor, slots: list[int]) -> tuple[Tensor, Tensor]:
        keys, scales = (torch.zeros(len(slots), width, dtype=torch.uint8) for width in (128, 4))
        for at, slot in enumerate(slots):
            keys[at], scales[at] = self._byte_runs(buffer, slot)
        return keys, scales


class Dsv4KvPool(PagePool):
    """A pool of DeepSeek-V4's quantized keys. A page has every slot's values, and then every slot's scales."""

    def __init__(self, config: Dsv4KvConfig) -> None:
        super().__init__(config, math.ceil(584 * config.page_size / 576) * 576)
        self._floor = config.scale_floor
        self._limit = config.fnuz_limit or LIMITS[self.fp8_dtype]

    def _byte_runs(self, buffer: Tensor, slot: int) -> list[Tensor]:
        page, offset = divmod(slot, self.page_size)
        nope, rope, scales = 576 * offset, 576 * offset + 448, 576 * self.page_size + 8 * offset
        return [buffer[page, nope : nope + 448], buffer[page, rope : rope + 128], buffer[page, scales : scales + 7]]

    def get_key_buffer(self, layer_id: int) -> Tensor:
        """Gives a view of one layer's pages, as `fp8_dtype`. Rules: dsv4-pool.page."""
        return self._buffer(layer_id).view(self.fp8_dtype)

    def set_key_buffer(self, layer_id: int, loc: Tensor, cache_nope_fp8_rope_bf16_pack: PackedRows) -> None:
        """Stores rows that the caller has quantized. Rules: dsv4-pool.page."""
        pack = cache_nope_fp8_rope_bf16_pack
        preconditions.set_key_buffer(self, loc, pack)
        self._write(self._buffer(layer_id), as_list(loc), pack.k_nope_fp8, pack.k_rope_bf16, pack.scale_k_nope_ue8m0)

    def set_key_buffer_fused(self, layer_id: int, loc: Tensor, cache_k: Tensor) -> None:
        """Quantizes the first 448 values of each row, and stores the row. Rules: dsv4-pool.quantize."""
        preconditions.set_key_buffer_fused(loc, cache_k)
        nope, scales = with_power_of_two_scales(cache_k[:, :448], self._floor, self.fp8_dtype, self._limit)
        self.set_key_buffer(layer_id, loc, PackedRows(nope, cast(cache_k[:, 448:], torch.bfloat16), scales))


CLASSES = {"pool.dsv4_kv": Dsv4KvPool, "pool.dsv4_index": IndexPool}
