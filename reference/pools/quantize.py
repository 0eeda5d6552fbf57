"""The quantizers, which turn float rows `[tokens, width]` into e4m3fn values with one scale for each group."""

import math

import torch
from torch import Tensor

from kvconform.reference.pools import preconditions
from kvconform.reference.pools.cast import cast

LARGEST = 448


def with_float_scales(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Quantizes groups of 128 as DSA does, and gives the values and their float32 scales.

    Every step is in float32. A zero stays a zero, even where `1 / scale` is infinite.

    Rules: dsa-pool.row.
    """
    groups = _groups(rows, 128)
    scales = groups.abs().amax(dim=-1, keepdim=True) / LARGEST
    scaled = torch.where(groups == 0, groups, groups * (1 / scales))
    return cast(scaled, torch.float8_e4m3fn).flatten(1), scales.flatten(1)


def with_power_of_two_scales(rows: Tensor, floor: float) -> tuple[Tensor, Tensor]:
    """Quantizes groups of 64 as DeepSeek-V4 does. Scale byte `c` means `2 ** (c - 127)`. Rules: dsv4-pool.quantize."""
    groups = _groups(rows, 64)
    peaks = groups.abs().amax(dim=-1, keepdim=True).clamp(min=floor)
    exponents = [math.ceil(math.log2(peak / LARGEST)) for peak in peaks.flatten().tolist()]
    scales = torch.tensor([2.0**exponent for exponent in exponents], dtype=torch.float32).view(peaks.shape)
    codes = torch.tensor([exponent + 127 for exponent in exponents], dtype=torch.uint8).view(peaks.shape)
    return cast(groups / scales, torch.float8_e4m3fn).flatten(1), codes.flatten(1)


def _groups(rows: Tensor, size: int) -> Tensor:
    wide = cast(rows, torch.float32)
    preconditions.quantize(wide)
    return torch.unflatten(wide, 1, (-1, size))
