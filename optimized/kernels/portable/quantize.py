"""Groups of values to e4m3fn, each with a scale of its own."""

import torch
from torch import Tensor

from kvconform.optimized.kernels.portable.rows import carried, cast, widen


def quantize(groups: Tensor, floor: float | None) -> tuple[Tensor, Tensor]:
    wide = widen(groups)
    peaks = wide.abs().amax(dim=-1, keepdim=True)
    if floor is None:
        # A divisor on the device: given a host number, CUDA multiplies by the reciprocal.
        scales = peaks / peaks.new_full((), 448)
        scaled = torch.where(wide == 0, wide, wide * scales.reciprocal())
    else:
        # 448 is 1.75 * 2**8. Adding this carries into the exponent just when the mantissa is above 1.75.
        codes = ((peaks.clamp(min=floor).view(torch.int32) + 0x1FFFFF) >> 23) - 8
        scales, scaled = codes.to(torch.uint8), wide * ((254 - codes) << 23).view(torch.float32)
    values = carried(cast(scaled, torch.float8_e4m3fn, None)).contiguous()
    return values.view(torch.float8_e4m3fn), scales[..., 0].contiguous()
