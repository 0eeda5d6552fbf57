"""pool.scaled_mha and pool.scaled_mla: blocks of value bytes and of scale bytes, which the transfer kernel moves."""

import math
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from kvconform.contract import IllegalCallError
from kvconform.contract.configs import ALL_DTYPE_NAMES
from kvconform.contract.pools import BufferInfos, Layer, Scale
from kvconform.contract.pools.scaled import KvFormat, ScaledConfig, ScaledMhaConfig, ScaledMlaConfig
from kvconform.optimized.checks import check
from kvconform.optimized.device import to_device
from kvconform.optimized.kernels import SHORT_MOVE, Kernels, Rows
from kvconform.optimized.kernels.portable.blocks import quantize_blocks
from kvconform.optimized.kernels.portable.rows import cast
from kvconform.optimized.pools.base import KvPool
from kvconform.optimized.pools.prepared import short_move
from kvconform.optimized.pools.slots import check_move, describe

_ALL_LAYERS = slice(None)


class Lane:
    """The value bytes or the scale bytes of all layers. `block` is `[layers, slots, heads, width]` bytes long.

    A page whose bytes are not in that order has a table of their places, and the kernel gets each byte as a row.
    """

    def __init__(self, block: Tensor, kernels: Kernels, places: Tensor | None = None) -> None:
        self.block, self._kernels, self.in_order = block, kernels, places is None
        self._places = None if places is None else to_device(places.flatten(1), block.device)

    def read(self, slots: Tensor, layers: slice = _ALL_LAYERS) -> Tensor:
        block = self.block[layers]
        rows = block.new_empty((len(block), len(slots), *block.shape[2:]))
        if len(slots):
            self._kernels.copy(Rows(self._as_pages(rows)), Rows(self._as_pages(block), self._rows_of(slots)), False)
        return rows

    def write(self, slots: Tensor, rows: Tensor, layers: slice = _ALL_LAYERS) -> None:
        """Stores `[layers, tokens, heads, width]`. A padding row's bytes all go to row 0, which the kernel skips."""
        if len(slots):
            targets = self._rows_of(slots.clamp(min=0))
            if self._places is not None:
                targets = (targets.view(len(slots), -1) * (slots > 0)[:, None]).flatten()
            self._kernels.copy(Rows(self._as_pages(self.block[layers]), targets), Rows(self._as_pages(rows)), True)

    def _as_pages(self, rows: Tensor) -> Tensor:
        return rows.unsqueeze(2) if self._places is None else rows.reshape(len(rows), -1, 1, 1, 1)

    def _rows_of(self, slots: Tensor) -> Tensor:
        if self._places is None:
            return slots
        (page_size, row_bytes), slots = self._places.shape, slots.long()
        return (self._places[slots & (page_size - 1)] + (slots & -page_size)[:, None] * row_bytes).flatten()


class Part(NamedTuple):
    """The keys, the values or the latent rows of all layers. Each head has `dim` numbers."""

    dim: int
    values: Lane
    scales: Lane

    def num_bytes(self) -> int:
        return self.values.block.nbytes + self.scales.block.nbytes


def _places_of_scales(config: ScaledConfig, is_v: bool, heads: int, width: int) -> Tensor | None:
    """Gives the place in its page of each scale byte `[offset, head, block]`, unless they lie in that order."""
    places = torch.arange(config.page_size * heads * width, device="cpu")
    if config.kv_format == "mxfp8" and config.page_size == 128:
        return places.view(heads, 32, 4, width).permute(2, 1, 0, 3).flatten(0, 1)
    if config.kv_format == "nvfp4_native":
        return places.view(heads, -1, width, 4 if is_v else 1).permute(1, 3, 0, 2).flatten(0, 1)
    return None


@cache
def _products(kv_format: KvFormat) -> Tensor:
    """Entry `256 * scale + byte` has the two bfloat16 numbers that a value byte means under a scale byte."""
    byte = torch.arange(256, device="cpu")
    if kv_format == "fp4_mx_block16":
        scales = (byte.int() << 23).view(torch.float32)
        scales[0], scales[255] = 2.0**-127, math.nan
    else:
        scales = byte.to(torch.uint8).view(torch.float8_e4m3fn).float()
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device="cpu")
    pairs = torch.cat([magnitudes, -magnitudes])[torch.stack([byte & 15, byte >> 4], dim=1)]
    return (scales[:, None, None] * pairs).to(torch.bfloat16).view(torch.int32).flatten()


def _check_tensor(given: object, dtype: torch.dtype, *shape: int) -> Tensor:
    if not isinstance(given, Tensor) or (given.dtype, given.shape) != (dtype, shape):
        found = f"{given.dtype} {tuple(given.shape)}" if isinstance(given, Tensor) else repr(given)
        raise IllegalCallError(f"expected {dtype} {shape}, got {found}")
    return given


class ScaledPool(KvPool):
    def __init__(
        self, config: ScaledConfig, heads: int, dims: list[int], kernels: Kernels, device: torch.device
    ) -> None:
        super().__init__(config, [], kernels, device)
        self._format: KvFormat = config.kv_format
        self._heads, self._quantize = heads, kernels.quantize_blocks or quantize_blocks
        self._products = to_device(_products(self._format), device) if self._format.startswith("fp4") else None

        def lane(width: int, places: Tensor | None = None) -> Lane:
            shape = (self.layer_num, self.size + self.page_size, heads, width)
            return Lane(torch.zeros(shape, dtype=torch.uint8, device=device), kernels, places)

        per_byte, block = (1, 32) if self._format == "mxfp8" else (2, 16)
        self._parts = [
            Part(dim, lane(dim // per_byte), lane(dim // block, _places_of_scales(config, at > 0, heads, dim // block)))
            for at, dim in enumerate(dims)
        ]
        self._lanes = [each for part in self._parts for each in (part.values, part.scales)]
        self._move_in_order = short_move(kernels, [lane.block for lane in self._lanes if lane.in_order])

    def move_kv_cache(self, tgt_loc: Tensor, src_loc: Tensor) -> None:
        check_move(tgt_loc, src_loc, self.size + self.page_size, self._debug)
        lanes = self._lanes
        if self._move_in_order is not None and 0 < tgt_loc.numel() <= SHORT_MOVE:
            self._move_in_order(tgt_loc, src_loc)
            lanes = [lane for lane in lanes if not lane.in_order]
        if lanes:
            sources = src_loc.clamp(min=0)
            for lane in lanes:
                lane.write(tgt_loc, lane.read(sources))

    def get_cpu_copy(self, indices: Tensor) -> list[Tensor]:
        self._check_slots(indices, written=False)
        return [lane.read(indices).cpu() for lane in self._lanes]

    def load_cpu_copy(self, kv_cache_cpu: list[Tensor], indices: Tensor) -> None:
        self._check_slots(indices, written=True)
        shapes = [(self.layer_num, len(indices), *lane.block.shape[2:]) for lane in self._lanes]
        check([rows.shape for rows in kv_cache_cpu] == shapes, "the backup is of other slots or another kind of pool")
        for lane, rows in zip(self._lanes, kv_cache_cpu, strict=True):
            lane.write(indices, rows.to(self.device))

    def get_contiguous_buf_infos(self) -> BufferInfos:
        return describe([layer for part in self._parts for layer in part.values.block], self.page_size)

    def get_kv_scale_buf_infos(self) -> BufferInfos:
        return describe([layer for part in self._parts for layer in part.scales.block], self.page_size)

    def _write(self, layer_id: int, loc: Tensor, *given: tuple[Tensor, Scale]) -> None:
        """Stores the rows of each part, with the scale that the caller gave. It checks all before it stores any."""
        layer = self._layer(layer_id)
        self._check_slots(loc, written=True)
        encoded = [self._encode(part, len(loc), *each) for part, each in zip(self._parts, given, strict=True)]
        for lane, rows in zip(self._lanes, (rows for both in encoded for rows in both), strict=True):
            lane.write(loc, rows[None], layer)

    def _encode(self, part: Part, tokens: int, rows: Tensor, scale: Scale) -> tuple[Tensor, Tensor]:
        if self._format == "mxfp8" and scale is not None:
            _check_tensor(rows, torch.float8_e4m3fn, tokens, self._heads, part.dim)
            scales = _check_tensor(scale, torch.float8_e8m0fnu, tokens, self._heads, part.dim // 32)
            return rows.view(torch.uint8), scales.view(torch.uint8)
        _check_tensor(rows, self.dtype, tokens, self._heads, part.dim)
        if self._format.startswith("nvfp4") and scale is not None:
            given = scale if isinstance(scale, Tensor) else torch.tensor(scale, dtype=torch.float64, device="cpu")
            divisor = to_device(given.reshape(1).float(), self.device)  # CUDA would invert a host number first.
            check(not self._debug or 0 < divisor < math.inf, "a scale must be finite and positive")
            rows = rows.float() / divisor
        return self._quantize(rows, self._format) if tokens else (rows, rows)

    def _for_attention(self, part: Part, layer_id: int) -> Tensor:
        layer = self._await_layer(layer_id).start
        values = part.values.block[layer]
        if self._products is None:
            return values.view(torch.float8_e4m3fn) if self._format == "mxfp8" else values
        return self._dequantize(values, part.scales.block[layer])

    def _dequantize(self, values: Tensor, scales: Tensor) -> Tensor:
        assert self._products is not None
        keys = torch.unflatten(values, 2, (-1, 8)) + scales.int()[..., None] * 256
        return self._products.index_select(0, keys.flatten()).view(values.shape).view(torch.bfloat16)


class ScaledMhaPool(ScaledPool):
    def __init__(self, config: ScaledMhaConfig, kernels: Kernels, device: torch.device) -> None:
        dims = [config.head_dim, config.v_head_dim or config.head_dim]
        super().__init__(config, config.head_num, dims, kernels, device)
        self._k, self._v = self._parts
        self.k_buffer, self.k_scale_buffer, self.v_buffer, self.v_scale_buffer = (
            list(lane.block) for lane in self._lanes
        )

    def set_kv_buffer(
        self,
        layer: Layer,
        loc: Tensor,
        cache_k: Tensor,
        cache_v: Tensor,
        k_scale: Scale = None,
        v_scale: Scale = None,
        layer_id_override: int | None = None,
    ) -> None:
        check(cache_k.dtype == cache_v.dtype, "K and V have different dtypes")
        layer_id = layer.layer_id if layer_id_override is None else layer_id_override
        self._write(layer_id, loc, (cache_k, k_scale), (cache_v, v_scale))

    def get_key_buffer(self, layer_id: int) -> Tensor:
        return self._for_attention(self._k, layer_id)

    def get_value_buffer(self, layer_id: int) -> Tensor:
        return self._for_attention(self._v, layer_id)

    def get_kv_scale_buffer(self, layer_id: int) -> tuple[Tensor, Tensor]:
        layer = self._layer(layer_id).start
        return self.k_scale_buffer[layer], self.v_scale_buffer[layer]

    def get_kv_size_bytes(self) -> tuple[int, int]:
        return self._k.num_bytes(), self._v.num_bytes()


class ScaledMlaPool(ScaledPool):
    def __init__(self, config: ScaledMlaConfig, kernels: Kernels, device: torch.device) -> None:
        self._widths = [config.kv_lora_rank, config.qk_rope_head_dim]
        super().__init__(config, 1, [sum(self._widths)], kernels, device)
        (self._kv,) = self._parts
        self.kv_buffer, self.kv_scale_buffer = (list(lane.block) for lane in self._lanes)

    def set_kv_buffer(
        self, layer: Layer, loc: Tensor, cache_k: Tensor, cache_v: Tensor | None, layer_id_override: int | None = None
    ) -> None:
        self._write(layer.layer_id if layer_id_override is None else layer_id_override, loc, (cache_k, None))

    def set_mla_kv_buffer(self, layer: Layer, loc: Tensor, cache_k_nope: Tensor, cache_k_rope: Tensor) -> None:
        for rows, width in zip((cache_k_nope, cache_k_rope), self._widths, strict=True):
            _check_tensor(rows, self.dtype, loc.numel(), 1, width)
        self.set_kv_buffer(layer, loc, torch.cat([cache_k_nope, cache_k_rope], dim=-1), None)

    def get_mla_kv_buffer(
        self, layer: Layer, loc: Tensor, dst_dtype: torch.dtype | None = None
    ) -> tuple[Tensor, Tensor]:
        at, dtype = self._await_layer(layer.layer_id), dst_dtype or torch.bfloat16
        self._check_slots(loc, written=False)
        check(str(dtype).removeprefix("torch.") in ALL_DTYPE_NAMES, "rows cannot be cast to that dtype")
        rows = self._dequantize(*(lane.read(loc, at)[0] for lane in self._lanes))
        nope, rope = torch.split(cast(rows, dtype, None), self._widths, dim=-1)
        return nope, rope

    def get_key_buffer(self, layer_id: int) -> Tensor:
        return self._for_attention(self._kv, layer_id)

    def get_value_buffer(self, layer_id: int) -> Tensor:
        return self.get_key_buffer(layer_id)[..., : self._widths[0]]

    def get_kv_size_bytes(self) -> int:
        return self._kv.num_bytes()


CLASSES = {"pool.scaled_mha": ScaledMhaPool, "pool.scaled_mla": ScaledMlaPool}
