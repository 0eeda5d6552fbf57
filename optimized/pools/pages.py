"""pool.dsv4_index and pool.dsv4_kv: one block of bytes, `[layers, pages, bytes]`.

Each kind of value in a page is a *lane*: a strided view `[layers, pages, page_size, 1, width]` in its own dtype.
So the transfer kernel reads and writes them all.
"""

import torch
from torch import Tensor

from kvconform.contract import IllegalCallError
from kvconform.contract.configs import ALL_DTYPE_NAMES
from kvconform.contract.pools.dsv4 import Dsv4KvConfig, PackedRows, PagesConfig
from kvconform.optimized.checks import check, check_range, check_vectors
from kvconform.optimized.kernels import SHORT_MOVE, Kernels, Rows
from kvconform.optimized.kernels.portable.rows import cast, widen
from kvconform.optimized.pools.prepared import short_move
from kvconform.optimized.pools.slots import check_slots

_FLOATS = frozenset(getattr(torch, name) for name in ALL_DTYPE_NAMES)
FNUZ_LIMITS = {torch.float8_e4m3fnuz: 224}
"""The limit that the quantizer gets for a format, unless a config names another."""


def check_floats(rows: Tensor, *shape: int) -> None:
    if rows.shape != shape or rows.dtype not in _FLOATS:
        raise IllegalCallError(f"expected float rows {shape}, got {rows.dtype} {tuple(rows.shape)}")


def quantize(
    rows: Tensor, group: int, floor: float | None, kernels: Kernels, debug: bool, fnuz_limit: int | None = None
) -> tuple[Tensor, Tensor]:
    """Turns `[tokens, width]` values into as many fp8 values, and `[tokens, width // group]` scales.

    The values are e4m3fn, or e4m3fnuz if there is a `fnuz_limit`. Only then does the kernel get a third argument.
    """
    check(not debug or widen(rows).isfinite().all(), "a value to quantize is not finite")
    groups = torch.unflatten(rows, 1, (-1, group))
    if len(rows) == 0:
        scales = rows.new_empty(groups.shape[:2], dtype=torch.float32 if floor is None else torch.uint8)
        return rows.new_empty(rows.shape, dtype=torch.float8_e4m3fnuz if fnuz_limit else torch.float8_e4m3fn), scales
    values, scales = kernels.quantize(groups, floor, *[fnuz_limit] if fnuz_limit else [])
    return values.flatten(1), scales


class PagePool:
    lanes: list[Tensor]

    def __init__(self, config: PagesConfig, page_bytes: int, kernels: Kernels, device: torch.device) -> None:
        self.size, self.page_size, self.layer_num = config.size, config.page_size, config.layer_num
        self.device = device
        self.fp8_dtype: torch.dtype = getattr(torch, config.fp8_dtype)
        self._debug, self._kernels = config.debug, kernels
        last_slot = self.size + (1 if config.spare_slots is None else config.spare_slots - 1)
        num_pages = last_slot // self.page_size + 1
        self.block = torch.zeros((self.layer_num, num_pages, page_bytes), dtype=torch.uint8, device=device)

    def _lane(self, start: int, pitch: int, dtype: torch.dtype) -> Tensor:
        """Gives a view that has `pitch` bytes for each slot, from byte `start` of each page."""
        run = self.block[..., start : start + pitch * self.page_size]
        return torch.unflatten(run, 2, (self.page_size, 1, pitch)).view(dtype)

    def _layer(self, layer_id: int) -> slice:
        if not 0 <= layer_id < self.layer_num:
            raise IllegalCallError(f"layer {layer_id} is not in [0, {self.layer_num})")
        return slice(layer_id, layer_id + 1)

    def _store(self, layer_id: int, loc: Tensor, *parts: Tensor) -> None:
        layer = self._layer(layer_id)
        check_slots(loc, self.size + self.page_size, True, self._debug)
        for lane, rows in zip(self.lanes, parts, strict=True):
            if (rows.dtype, rows.shape) != (lane.dtype, shape := (len(loc), lane.shape[-1])):
                raise IllegalCallError(f"expected {lane.dtype} {shape}, got {rows.dtype} {tuple(rows.shape)}")
        if len(loc):
            for lane, rows in zip(self.lanes, parts, strict=True):
                self._kernels.copy(Rows(lane[layer], loc), Rows(rows[None, :, None, None]), True)

    def _gather(self, lane: Tensor, slots: Tensor) -> Tensor:
        rows = lane.new_empty((len(lane), len(slots), 1, *lane.shape[3:]))
        if rows.numel():
            self._kernels.copy(Rows(rows), Rows(lane, slots), False)
        return rows


class IndexPool(PagePool):
    def __init__(self, config: PagesConfig, kernels: Kernels, device: torch.device) -> None:
        super().__init__(config, (128 + 4) * config.page_size, kernels, device)
        self.lanes = [self._lane(0, 128, self.fp8_dtype), self._lane(128 * self.page_size, 4, torch.float32)]
        self._short_move = short_move(kernels, (), self.lanes)

    def get_index_k_with_scale_buffer(self, layer_id: int) -> Tensor:
        return self.block[self._layer(layer_id).start]

    def set_index_k_scale_buffer(self, layer_id: int, loc: Tensor, index_k: Tensor, index_k_scale: Tensor) -> None:
        self._store(layer_id, loc, index_k, index_k_scale.unsqueeze(1) if index_k_scale.dim() == 1 else index_k_scale)

    def get_index_k_scale_buffer(
        self, layer_id: int, seq_len_tensor: Tensor, page_indices: Tensor, seq_len_sum: int, max_seq_len: int
    ) -> tuple[Tensor, Tensor]:
        layer = self._layer(layer_id)
        check_vectors(seq_len_tensor)
        check(page_indices.shape[:-1] == seq_len_tensor.shape, "page_indices needs one row for each length")
        check(page_indices.dtype in (torch.int32, torch.int64), "page_indices must be integers")
        lengths = seq_len_tensor.long()
        if self._debug:
            check_range(lengths, 0, min(max_seq_len, page_indices.shape[1] * self.page_size) + 1, "length")
            check(lengths.sum() == seq_len_sum, "seq_len_sum is not the sum of the lengths")
        token, ends = torch.arange(seq_len_sum, device=self.device), lengths.cumsum(0)
        request = torch.searchsorted(ends, token, right=True)
        position = token - (ends - lengths)[request]
        slots = page_indices[request, position // self.page_size].long() * self.page_size + position % self.page_size
        check_slots(slots, self.size + self.page_size, False, self._debug)
        keys, scales = (self._gather(lane[layer], slots)[0, :, 0, 0].view(torch.uint8) for lane in self.lanes)
        return keys, scales

    def move(self, tgt_loc: Tensor, src_loc: Tensor) -> None:
        if self._short_move is not None and 0 < tgt_loc.numel() <= SHORT_MOVE:
            self._short_move(tgt_loc, src_loc)
            return
        src_loc = src_loc.clamp(min=0)  # A padding pair may have -1 as its source.
        for lane in self.lanes:
            if (rows := self._gather(lane, src_loc)).numel():
                self._kernels.copy(Rows(lane, tgt_loc), Rows(rows), True)


class Dsv4KvPool(PagePool):
    def __init__(self, config: Dsv4KvConfig, kernels: Kernels, device: torch.device) -> None:
        super().__init__(config, 576 * (config.page_size - (-8 * config.page_size // 576)), kernels, device)
        self._floor = config.scale_floor
        self._fnuz_limit = config.fnuz_limit or FNUZ_LIMITS.get(self.fp8_dtype)
        self.lanes = [
            self._lane(0, 576, self.fp8_dtype)[..., :448],
            self._lane(0, 576, torch.bfloat16)[..., -64:],
            self._lane(576 * self.page_size, 8, torch.uint8)[..., :7],
        ]

    def get_key_buffer(self, layer_id: int) -> Tensor:
        return self.block[self._layer(layer_id).start].view(self.fp8_dtype)

    def set_key_buffer(self, layer_id: int, loc: Tensor, cache_nope_fp8_rope_bf16_pack: PackedRows) -> None:
        pack = cache_nope_fp8_rope_bf16_pack
        self._store(layer_id, loc, pack.k_nope_fp8, pack.k_rope_bf16, pack.scale_k_nope_ue8m0)

    def set_key_buffer_fused(self, layer_id: int, loc: Tensor, cache_k: Tensor) -> None:
        check_floats(cache_k, loc.numel(), 512)
        nope, rope = cache_k[:, :448], cache_k[:, 448:]
        values, scales = quantize(nope, 64, self._floor, self._kernels, self._debug, self._fnuz_limit)
        self.set_key_buffer(layer_id, loc, PackedRows(values, cast(rope, torch.bfloat16, None), scales))


CLASSES = {"pool.dsv4_kv": Dsv4KvPool, "pool.dsv4_index": IndexPool}
