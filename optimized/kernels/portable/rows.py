"""KV rows into a buffer and out of it. They travel as integers: not every device can index fp8."""

import torch
from torch import Tensor

from kvconform.contract.pools import Scale

_INTEGER_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32}
_NAN = {torch.float32: 0x7FC0_0000, torch.bfloat16: 0x7FC0, torch.float16: 0x7E00}
_FP8_NAN = 0x7F


def store(buffer: Tensor, slots: Tensor, rows: Tensor, scale: Scale) -> None:
    """Leaving padding rows out would need their count on the host. So slot 0 is written, then put back."""
    target = _bits(buffer)
    padding = target[:, 0].clone()
    target[:, slots.long()] = _bits(cast(rows, buffer.dtype, scale))
    target[:, 0] = padding


def gather(buffer: Tensor, slots: Tensor, dtype: torch.dtype) -> Tensor:
    return cast(_bits(buffer)[:, slots.long()].view(buffer.dtype), dtype, None)


def move(buffer: Tensor, targets: Tensor, sources: Tensor) -> None:
    store(buffer, targets, gather(buffer, sources, buffer.dtype), None)


def _bits(values: Tensor) -> Tensor:
    return values.view(_INTEGER_OF_SIZE[values.dtype.itemsize])


def cast(rows: Tensor, dtype: torch.dtype, scale: Scale) -> Tensor:
    if rows.dtype == dtype:
        return rows
    wide = rows.float()
    if scale is not None:
        wide = _narrow(wide / _divisor(scale, rows.device), rows.dtype).float()
    bits = _bits(_narrow(wide, dtype))
    # Which NaN PyTorch makes depends on the device, and even on the element's place in a vector register.
    sign = (_bits(rows) < 0).to(bits.dtype) << (8 * dtype.itemsize - 1)
    return torch.where(wide.isnan(), sign | _NAN.get(dtype, _FP8_NAN), bits).view(dtype)


def _narrow(wide: Tensor, dtype: torch.dtype) -> Tensor:
    """Before 2.13, PyTorch turns an e4m3fn overflow into NaN."""
    return (wide.clamp(-448, 448) if dtype == torch.float8_e4m3fn else wide).to(dtype)


def _divisor(scale: float | Tensor, device: torch.device) -> Tensor:
    """A tensor on the device: given a host number, CUDA multiplies by the reciprocal, which rounds otherwise."""
    if isinstance(scale, Tensor):
        return scale.reshape(()).to(device, torch.float32, non_blocking=True)
    return torch.full((), scale, dtype=torch.float32, device=device)
