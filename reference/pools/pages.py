"""Pools whose pages are runs of bytes: pool.dsv4_index, and pool.dsv4_kv with its packed page."""

import math

import torch
from torch import Tensor

from kvconform.contract.pools.dsv4 import Dsv4KvConfig, PackedRows, PagesConfig
from kvconform.reference.indices import as_list
from kvconform.reference.pools.cast import cast
from kvconform.reference.pools.quantize import with_power_of_two_scales
from kvconform.reference.pools.slots import targets
from kvconform.reference.preconditions import require, require_within


def as_bytes(rows: Tensor) -> Tensor:
    """From `[tokens, width]` to `[tokens, bytes]`."""
    return torch.empty(rows.shape, dtype=rows.dtype).copy_(rows).view(torch.uint8)


def require_shape(name: str, rows: Tensor, shape: list[int], dtype: torch.dtype | None = None) -> None:
    require(list(rows.shape) == shape, f"{name} has shape {list(rows.shape)}, not {shape}")
    require(dtype in (None, rows.dtype), f"{name} is {rows.dtype}, not {dtype}")


class PagePool:
    def __init__(self, config: PagesConfig, page_bytes: int) -> None:
        self.size = config.size
        self.page_size = config.page_size
        self.layer_num = config.layer_num
        self.device = torch.device("cpu")
        num_pages = (self.size + self.page_size + 1) // self.page_size
        if config.spare_slots is not None:
            num_pages = math.ceil((self.size + config.spare_slots) / self.page_size)
        self.buffers = [torch.zeros(num_pages, page_bytes, dtype=torch.uint8) for _ in range(self.layer_num)]

    def _buffer(self, layer_id: int) -> Tensor:
        require_within([layer_id], 0, self.layer_num - 1, "layer")
        return self.buffers[layer_id]

    def _place(self, buffer: Tensor, slot: int) -> list[Tensor]:
        """Views of the runs of bytes that belong to one slot."""
        raise NotImplementedError

    def _write(self, buffer: Tensor, slots: list[int], *parts: Tensor) -> None:
        for slot, *row in zip(slots, *map(as_bytes, parts), strict=True):
            if slot != 0:
                for place, run in zip(self._place(buffer, slot), row, strict=True):
                    place.copy_(run)


class IndexPool(PagePool):
    def __init__(self, config: PagesConfig) -> None:
        super().__init__(config, 132 * config.page_size)

    def _place(self, buffer: Tensor, slot: int) -> list[Tensor]:
        page, offset = divmod(slot, self.page_size)
        key, scale = 128 * offset, 128 * self.page_size + 4 * offset
        return [buffer[page, key : key + 128], buffer[page, scale : scale + 4]]

    def get_index_k_with_scale_buffer(self, layer_id: int) -> Tensor:
        return self._buffer(layer_id)

    def set_index_k_scale_buffer(self, layer_id: int, loc: Tensor, index_k: Tensor, index_k_scale: Tensor) -> None:
        slots = targets(loc, self.size + self.page_size)
        scales = index_k_scale[:, None] if index_k_scale.dim() == 1 else index_k_scale
        require_shape("index_k", index_k, [len(slots), 128], torch.float8_e4m3fn)
        require_shape("index_k_scale", scales, [len(slots), 1], torch.float32)
        self._write(self._buffer(layer_id), slots, index_k, scales)

    def get_index_k_scale_buffer(
        self, layer_id: int, seq_len_tensor: Tensor, page_indices: Tensor, seq_len_sum: int, max_seq_len: int
    ) -> tuple[Tensor, Tensor]:
        seq_lens = as_list(seq_len_tensor)
        require(page_indices.dim() == 2 and len(page_indices) == len(seq_lens), "each request needs a row of pages")
        require_within(seq_lens, 0, min(max_seq_len, page_indices.shape[1] * self.page_size), "length")
        require(seq_len_sum == sum(seq_lens), f"seq_len_sum is {seq_len_sum}, not {sum(seq_lens)}")
        slots = []
        for seq_len, row in zip(seq_lens, page_indices, strict=True):
            pages = as_list(row)[: math.ceil(seq_len / self.page_size)]
            require_within(pages, 0, self.size // self.page_size, "page")
            slots += [pages[at // self.page_size] * self.page_size + at % self.page_size for at in range(seq_len)]
        return self._read(self._buffer(layer_id), slots)

    def move(self, tgt_slots: list[int], src_slots: list[int]) -> None:
        for buffer in self.buffers:
            self._write(buffer, tgt_slots, *self._read(buffer, src_slots))

    def _read(self, buffer: Tensor, slots: list[int]) -> tuple[Tensor, Tensor]:
        keys, scales = (torch.zeros(len(slots), width, dtype=torch.uint8) for width in (128, 4))
        for at, slot in enumerate(slots):
            keys[at], scales[at] = self._place(buffer, slot)
        return keys, scales


class Dsv4KvPool(PagePool):
    def __init__(self, config: Dsv4KvConfig) -> None:
        super().__init__(config, math.ceil(584 * config.page_size / 576) * 576)
        self._floor = config.scale_floor

    def _place(self, buffer: Tensor, slot: int) -> list[Tensor]:
        page, offset = divmod(slot, self.page_size)
        nope, rope, scales = 576 * offset, 576 * offset + 448, 576 * self.page_size + 8 * offset
        return [buffer[page, nope : nope + 448], buffer[page, rope : rope + 128], buffer[page, scales : scales + 7]]

    def get_key_buffer(self, layer_id: int) -> Tensor:
        return self._buffer(layer_id).view(torch.float8_e4m3fn)

    def set_key_buffer(self, layer_id: int, loc: Tensor, cache_nope_fp8_rope_bf16_pack: PackedRows) -> None:
        slots, pack = targets(loc, self.size + self.page_size), cache_nope_fp8_rope_bf16_pack
        require_shape("k_nope_fp8", pack.k_nope_fp8, [len(slots), 448], torch.float8_e4m3fn)
        require_shape("k_rope_bf16", pack.k_rope_bf16, [len(slots), 64], torch.bfloat16)
        require_shape("scale_k_nope_ue8m0", pack.scale_k_nope_ue8m0, [len(slots), 7], torch.uint8)
        self._write(self._buffer(layer_id), slots, pack.k_nope_fp8, pack.k_rope_bf16, pack.scale_k_nope_ue8m0)

    def set_key_buffer_fused(self, layer_id: int, loc: Tensor, cache_k: Tensor) -> None:
        require_shape("cache_k", cache_k, [len(as_list(loc)), 512])
        nope, scales = with_power_of_two_scales(cache_k[:, :448], self._floor)
        self.set_key_buffer(layer_id, loc, PackedRows(nope, cast(cache_k[:, 448:], torch.bfloat16), scales))
