"""The quantizers of the block-scaled formats, and their inverse. They work in float64, which hides no tie."""

import math

import torch
from torch import Tensor

from kvconform.contract.pools.scaled import KvFormat
from kvconform.reference.pools.cast import cast

E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
"""The magnitudes of the 4-bit codes 0 to 7. Adding 8 to a code makes it negative."""


def block_size(kv_format: KvFormat) -> int:
    """Counts the values that share a scale."""
    return 32 if kv_format == "mxfp8" else 16


def quantize(rows: Tensor, kv_format: KvFormat) -> tuple[Tensor, Tensor]:
    """Turns `[tokens, heads, dim]` into the uint8 value bytes and scale bytes of each head.

    A block with a NaN or an infinity is stored as zeros, and its scale is a NaN.

    Rules: scaled.non-finite.
    """
    blocks = torch.unflatten(rows.double(), 2, (-1, block_size(kv_format)))
    is_finite = blocks.isfinite().all(dim=-1, keepdim=True)
    blocks = torch.where(is_finite, blocks, 0)
    recipe = {"mxfp8": _mxfp8, "fp4_mx_block16": _fp4_mx}.get(kv_format, _fp4_e4m3)
    values, scales = recipe(blocks, blocks.abs().amax(dim=-1, keepdim=True))
    nan = 0x7F if recipe is _fp4_e4m3 else 0xFF
    return values.flatten(2).to(torch.uint8), torch.where(is_finite, scales, nan).flatten(2).to(torch.uint8)


def dequantize(values: Tensor, scales: Tensor, kv_format: KvFormat) -> Tensor:
    """Gives each 4-bit value times its block's scale, as bfloat16. Rules: scaled.read."""
    codes = torch.stack([values % 16, values // 16], dim=-1).flatten(2).long()
    magnitudes = torch.tensor(E2M1, dtype=torch.float64)[codes % 8]
    if kv_format == "fp4_mx_block16":
        factors = torch.where(scales == 0xFF, math.nan, 2.0 ** (scales.double() - 127))
    else:
        factors = scales.view(torch.float8_e4m3fn).double()
    products = torch.where(codes < 8, magnitudes, -magnitudes) * factors.repeat_interleave(16, dim=-1)
    return products.to(torch.bfloat16)  # It has each of them, unless that is too large and becomes infinite.


def _mxfp8(blocks: Tensor, peaks: Tensor) -> tuple[Tensor, Tensor]:
    """Gives e4m3fn bytes, and each scale's exponent plus 127. Rules: scaled.mxfp8."""
    exponents = _exponent_not_below(peaks / 448, least=-108)
    values = cast((blocks / 2.0**exponents).float(), torch.float8_e4m3fn)
    return values.view(torch.uint8), exponents + 127


def _fp4_mx(blocks: Tensor, peaks: Tensor) -> tuple[Tensor, Tensor]:
    """Gives pairs of codes, and each scale's exponent plus 127. Rules: scaled.fp4-mx."""
    exponents = _exponent_not_below(peaks / 6, least=-33)
    codes = _nearest(blocks.abs() / 2.0**exponents, ties_go_to=[7, 6, 5, 4, 3, 2, 1, 0])
    return _in_pairs(torch.where(blocks < 0, codes + 8, codes)), exponents + 127


def _fp4_e4m3(blocks: Tensor, peaks: Tensor) -> tuple[Tensor, Tensor]:
    """Gives pairs of codes, and each scale's e4m3fn byte. Rules: scaled.fp4-e4m3."""
    scales = cast((peaks / 6).clamp(2**-9, 448).float(), torch.float8_e4m3fn)
    codes = _nearest((blocks.abs() / scales.double()).clamp(max=6), ties_go_to=[0, 2, 4, 6, 1, 3, 5, 7])
    return _in_pairs(torch.where((blocks < 0) & (codes > 0), codes + 8, codes)), scales.view(torch.uint8)


def _exponent_not_below(numbers: Tensor, least: int) -> Tensor:
    """Gives the smallest `e`, from `least` on, for which `2 ** e` is not below the number."""
    fraction, exponent = torch.frexp(numbers.clamp(min=2.0**least))
    return torch.where(fraction == 0.5, exponent - 1, exponent).double()


def _nearest(magnitudes: Tensor, ties_go_to: list[int]) -> Tensor:
    """Gives the code whose magnitude is nearest. Of two that are equally near, the earlier in the list wins."""
    distances = torch.stack([(magnitudes - E2M1[code]).abs() for code in ties_go_to], dim=-1)
    return torch.tensor(ties_go_to)[distances.argmin(dim=-1)]


def _in_pairs(codes: Tensor) -> Tensor:
    """Packs two codes into each byte, the first in its low half."""
    return codes[..., 0::2] + 16 * codes[..., 1::2]
