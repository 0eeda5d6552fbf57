"""Rows to the value bytes and scale bytes of a block-scaled format. Magnitudes are compared as their float32 bits."""

import torch
from torch import Tensor

from kvconform.contract.pools.scaled import KvFormat
from kvconform.optimized.kernels.portable.rows import cast, widen

_INFINITY = 0x7F80_0000
_MIDPOINTS = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5)
"""A 4-bit magnitude is the count of these that a value has passed. Times a scale, each is exact in float32."""

POWERS_OF_TWO = {"mxfp8": (0x1F_FFFF - (8 << 23), 19), "fp4_mx_block16": (0x3F_FFFF - (2 << 23), 94)}
"""For each format whose scales are powers of two: what turns a peak's exponent into the scale byte, and the least byte.

The largest values are 1.75 * 2**8 and 1.5 * 2**2. The sum carries just when the peak's mantissa is above theirs.
"""


def quantize_blocks(rows: Tensor, kv_format: KvFormat) -> tuple[Tensor, Tensor]:
    bits = torch.unflatten(rows.float().view(torch.int32), 2, (-1, 32 if kv_format == "mxfp8" else 16))
    peaks = (bits & 0x7FFF_FFFF).amax(dim=-1, keepdim=True)
    spoiled = peaks >= _INFINITY
    bits, peaks = bits.masked_fill(spoiled, 0), peaks.masked_fill_(spoiled, 0)
    if kv_format in POWERS_OF_TWO:
        carry, least = POWERS_OF_TWO[kv_format]
        codes, nan = ((peaks + carry) >> 23).clamp_(min=least), 0xFF
        scales = (codes << 23).view(torch.float32)
    else:
        # A divisor on the device: given a host number, CUDA multiplies by the reciprocal.
        sixths = peaks.view(torch.float32) / peaks.new_full((), 6, dtype=torch.float32)
        narrow = cast(sixths.clamp_(2**-9, 448), torch.float8_e4m3fn, None)
        codes, nan, scales = narrow.view(torch.int8).int(), 0x7F, widen(narrow)
    if kv_format == "mxfp8":
        inverse = ((254 - codes) << 23).view(torch.float32)
        values = cast(bits.view(torch.float32) * inverse, torch.float8_e4m3fn, None).view(torch.uint8)
    else:
        values = _in_four_bits(bits, scales, ties_away=kv_format == "fp4_mx_block16")
    return values.flatten(2).contiguous(), codes.masked_fill_(spoiled, nan)[..., 0].to(torch.uint8).contiguous()


def _in_four_bits(bits: Tensor, scales: Tensor, ties_away: bool) -> Tensor:
    """Gives two codes in each byte. If ties go to even, a value that rounds to zero also loses its sign."""
    magnitudes = bits & 0x7FFF_FFFF
    codes = torch.zeros_like(bits, dtype=torch.uint8)
    for below, midpoint in enumerate(_MIDPOINTS):
        limit = (scales * midpoint).view(torch.int32)
        codes += (magnitudes >= limit if ties_away or below % 2 else magnitudes > limit).view(torch.uint8)
    codes += ((bits < 0) & ((magnitudes if ties_away else codes) != 0)).view(torch.uint8) * 8
    return codes[..., 0::2] + codes[..., 1::2] * 16
