"""KV rows as integers, since NumPy has neither bfloat16 nor fp8."""

from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, from_numpy

from kvconform.contract.pools import Scale
from kvconform.optimized.kernels import Rows
from kvconform.optimized.kernels.portable import rows as portable
from kvconform.optimized.kernels.portable.quantize import quantize as portable_quantize

Bits = NDArray[Any]

_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_CHUNK_BYTES = 1 << 18
"""The most data that passes through scratch memory at once. That much stays in a core's own cache."""


def store(buffer: Tensor, slots: Tensor, rows: Tensor, scale: Scale) -> None:
    _put(_bits(buffer), slots.numpy(), _cast(_bits(rows), rows.dtype, buffer.dtype, scale))


def gather(buffer: Tensor, slots: Tensor, dtype: torch.dtype) -> Tensor:
    return from_numpy(_cast(_get(_bits(buffer), slots.numpy()), buffer.dtype, dtype, None)).view(dtype)


def move(buffer: Tensor, targets: Tensor, sources: Tensor) -> None:
    """Moves rows in pieces that fit the cache. Layers are independent, and so are rows if no target is a source."""
    layers, into, out_of = _bits(buffer), targets.numpy(), sources.numpy()
    num_rows = max(_CHUNK_BYTES // layers[0, 0].nbytes, 1)
    num_layers = max(num_rows // len(into), 1)
    if num_rows < len(into) and np.isin(into, out_of).any():
        num_rows = len(into)
    for layer in range(0, len(layers), num_layers):
        some = layers[layer : layer + num_layers]
        for row in range(0, len(into), num_rows):
            _put(some, into[row : row + num_rows], _get(some, out_of[row : row + num_rows]))


def quantize(groups: Tensor, floor: float | None, fnuz_limit: int | None = None) -> tuple[Tensor, Tensor]:
    """Calls the portable kernel on as many rows at a time as stay in the cache, since it makes a dozen passes."""
    step = max(_CHUNK_BYTES // (4 * groups.shape[1] * groups.shape[2]), 1)
    pieces = [portable_quantize(piece, floor, fnuz_limit) for piece in torch.split(groups, step)]
    values, scales = (torch.cat(kind) for kind in zip(*pieces, strict=True))
    return values, scales


def copy(target: Rows, source: Rows, skip_padding: bool) -> None:
    into, out_of = _bits(target.pages), _bits(source.pages)
    count = next(side.slots.numel() for side in (target, source) if side.slots is not None)
    to, of = (np.arange(count) if side.slots is None else side.slots.numpy() for side in (target, source))
    if skip_padding and _has_padding(to):
        to, of = to[to > 0], of[to > 0]
    (to_page, to_offset), (of_page, of_offset) = _places(into, to), _places(out_of, of)
    step = max(_CHUNK_BYTES // into[:, 0, 0].nbytes, 1)
    for start in range(0, len(to), step):
        some = slice(start, start + step)
        into[:, to_page[some], to_offset[some]] = out_of[:, of_page[some], of_offset[some]]


def _bits(values: Tensor) -> Bits:
    return values.view(_INTEGER_OF_SIZE[values.itemsize]).numpy()


def _places(pages: Bits, slots: Bits) -> tuple[Bits, Bits]:
    page_size = pages.shape[2]
    return slots >> (page_size.bit_length() - 1), slots & (page_size - 1)


def _get(buffer: Bits, slots: Bits) -> Bits:
    """Reads rows. `take` is quicker than indexing, but it would first copy all of a buffer that has gaps."""
    return buffer.take(slots, axis=1) if buffer.flags.c_contiguous else np.ascontiguousarray(buffer[:, slots])


def _has_padding(slots: Bits) -> bool:
    """Says whether any slot is 0 or -1. On a short vector, `argmin` is much quicker than `min`."""
    return bool(len(slots) and slots[slots.argmin()] <= 0)


def _put(buffer: Bits, slots: Bits, rows: Bits) -> None:
    if _has_padding(slots):
        slots, rows = slots[slots > 0], rows[:, slots > 0]
    buffer[:, slots] = rows


def _cast(rows: Bits, source: torch.dtype, target: torch.dtype, scale: Scale) -> Bits:
    """Casts rows. An input of one or two bytes has so few values that a table of all results is the quickest way."""
    if source == target:
        return rows
    if source.itemsize > 2:
        return _bits(portable.cast(from_numpy(rows).view(source), target, scale))
    table = _table(source, target, None if scale is None else float(scale))
    keys = rows.reshape(-1).view(f"u{source.itemsize}")
    result, step = np.empty(len(keys), table.dtype), _CHUNK_BYTES // 8  # `take` widens its indices to 8 bytes.
    for start in range(0, len(keys), step):
        table.take(keys[start : start + step], out=result[start : start + step], mode="wrap")
    return result.reshape(rows.shape)


@lru_cache(maxsize=256)  # A model may have a K scale and a V scale for each layer.
def _table(source: torch.dtype, target: torch.dtype, scale: float | None) -> Bits:
    inputs = torch.arange(256**source.itemsize, device="cpu").to(_INTEGER_OF_SIZE[source.itemsize]).view(source)
    return _bits(portable.cast(inputs, target, scale))
