"""KV rows into a buffer and out of it, and the cast on the way."""

import torch
from torch import Tensor

from kvconform.contract.pools import Scale
from kvconform.optimized.device import has_stock_operators
from kvconform.optimized.kernels.portable import fp8

CARRIERS = {1: torch.int8, 2: torch.float16, 4: torch.int32, 8: torch.int64}
"""For each element size, a dtype that every device copies and indexes quickly and bit for bit.

Not every device can index fp8, and CANN sends int16 indexing to an Ascend chip's slow AI CPU.
"""
_INTEGER_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32}
_NAN = {torch.float32: 0x7FC0_0000, torch.bfloat16: 0x7FC0, torch.float16: 0x7E00}
_FP8_NAN = 0x7F
_FNUZ_OVERFLOW = {torch.float8_e4m3fnuz: 248, torch.float8_e5m2fnuz: 61440}
"""From this magnitude on, a value rounds past the format's largest, and becomes its NaN."""


def store(buffer: Tensor, slots: Tensor, rows: Tensor, scale: Scale) -> None:
    """Stores padding rows in slot 0, and then puts that back. Leaving them out would need their count on the host."""
    target = carried(buffer)
    padding = target[:, 0].clone()
    target[:, slots.long().clamp(min=0)] = carried(cast(rows, buffer.dtype, scale))
    target[:, 0] = padding


def gather(buffer: Tensor, slots: Tensor, dtype: torch.dtype) -> Tensor:
    return cast(carried(buffer)[:, slots.long()].view(buffer.dtype), dtype, None)


def move(buffer: Tensor, targets: Tensor, sources: Tensor) -> None:
    store(buffer, targets, gather(buffer, sources.clamp(min=0), buffer.dtype), None)


def carried(values: Tensor) -> Tensor:
    """Gives the same memory in the dtype that `CARRIERS` has for its element size."""
    return values.view(CARRIERS[values.itemsize])


def cast(rows: Tensor, dtype: torch.dtype, scale: Scale) -> Tensor:
    if rows.dtype == dtype:
        return rows
    wide = widen(rows)
    if scale is not None:
        wide = widen(_narrow(wide / _divisor(scale, rows.device), rows.dtype))
    if dtype in _FNUZ_OVERFLOW:  # Such a format has only one NaN.
        return _narrow(wide, dtype)
    # Which NaN PyTorch makes depends on the device, and even on the element's place in a vector register.
    integer = _INTEGER_OF_SIZE[dtype.itemsize]
    sign_bit = 0 if rows.dtype in _FNUZ_OVERFLOW else torch.iinfo(integer).min  # The NaN of fnuz has no sign.
    nan = (rows.view(_INTEGER_OF_SIZE[rows.itemsize]) < 0).to(integer) * sign_bit
    nan += _NAN.get(dtype, _FP8_NAN)
    return torch.where(wide.isnan(), carried(nan), carried(_narrow(wide, dtype))).view(dtype)


def widen(rows: Tensor) -> Tensor:
    """Gives rows of any float dtype as float32."""
    return fp8.widen(rows) if rows.itemsize == 1 and not has_stock_operators(rows) else rows.float()


def _narrow(wide: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype.itemsize == 1 and not has_stock_operators(wide):
        return fp8.narrow(wide, dtype)
    if dtype in _FNUZ_OVERFLOW:  # PyTorch does the same today, but it has changed its rule for e4m3fn.
        return wide.masked_fill(wide.abs() >= _FNUZ_OVERFLOW[dtype], torch.nan).to(dtype)
    # Before 2.13, PyTorch turns an e4m3fn overflow into NaN.
    return (wide.clamp(-448, 448) if dtype == torch.float8_e4m3fn else wide).to(dtype)


def _divisor(scale: float | Tensor, device: torch.device) -> Tensor:
    """Gives the scale on the device. Given a host number, CUDA multiplies by the reciprocal, which rounds otherwise."""
    if isinstance(scale, Tensor) and not scale.is_cpu:
        return scale.reshape(()).to(device, torch.float32)
    return torch.full((), float(scale), dtype=torch.float32, device=device)
