"""The compress step. Floats travel as integers and are cast by `cast`, so hardware and interpreter round alike.

An instance has LANES lanes: COLUMNS consecutive columns of each of LANES // COLUMNS entries.
"""

from typing import Any

import torch
import triton.language as tl
from torch import Tensor
from triton.language import core  # noqa: F401  The interpreter switches over only the modules it sees here.

from kvconform.optimized.kernels.compressor import WINDOW, Entries
from kvconform.optimized.kernels.triton.cast import EXPONENT_AND_MANTISSA, cast
from kvconform.optimized.kernels.triton.jit import Function, blocks, kernel

TILE = 4096
INTERPRETED_TILE = 1 << 15
"""The interpreter pays for each instance, and has no registers to run out of."""

_max = Function(tl.max.fn)
_sum = Function(tl.sum.fn)

# What these arguments say about alignment lets the compiler use wide loads and stores.
_LAYOUT = ("pool", "pool_page", "pool_row", "pool_column", "tokens", "tokens_row", "tokens_column")


def write(pool: Tensor, tokens: Tensor, entries: Entries) -> None:
    _launch(compress_write_kernel, pool, tokens, entries, tokens.shape[1], 1)


def gather(pool: Tensor, tokens: Tensor, entries: Entries, windows: Tensor) -> None:
    _launch_compress(pool, tokens, entries, (None, 0, 0), windows.flatten(1), windows.shape[-1])


def compress(pool: Tensor, tokens: Tensor, entries: Entries, ape: Tensor, out: Tensor) -> None:
    _launch_compress(pool, tokens, entries, _pointer_and_strides(ape), out, out.shape[1])


def _launch_compress(
    pool: Tensor, tokens: Tensor, entries: Entries, ape: tuple[Any, ...], out: Tensor, dim: int
) -> None:
    window = WINDOW[pool.shape[1]]
    exponent, mantissa = EXPONENT_AND_MANTISSA[out.dtype]
    arguments = (*ape, *_pointer_and_strides(out))
    _launch(
        compress_kernel,
        pool,
        tokens,
        entries,
        dim,
        window,
        *arguments,
        WINDOW=window,
        OUT_EXP=exponent,
        OUT_MAN=mantissa,
    )


def _launch(
    function: Function, pool: Tensor, tokens: Tensor, entries: Entries, dim: int, depth: int, *args: Any, **more: int
) -> None:
    """Launches over `dim` columns of each entry. A lane holds `depth` elements."""
    lanes = (INTERPRETED_TILE if pool.is_cpu else TILE) // depth
    columns = min(lanes, 1 << (dim - 1).bit_length())
    (pool_exp, pool_man), (in_exp, in_man) = EXPONENT_AND_MANTISSA[pool.dtype], EXPONENT_AND_MANTISSA[tokens.dtype]
    function.launch(
        (blocks(len(entries.fields), lanes // columns), blocks(dim, columns)),
        *(*_pointer_and_strides(pool), *_pointer_and_strides(tokens), entries.fields, len(entries.fields), *args),
        DECODE=entries.is_decode,
        RATIO=pool.shape[1],
        DIM=dim,
        LANES=lanes,
        COLUMNS=columns,
        POOL_EXP=pool_exp,
        POOL_MAN=pool_man,
        IN_EXP=in_exp,
        IN_MAN=in_man,
        **more,
    )


def _pointer_and_strides(floats: Tensor) -> tuple[Any, ...]:
    return floats.view(torch.int32 if floats.dtype == torch.float32 else torch.int16), *floats.stride()


@kernel(*_LAYOUT)
def compress_write_kernel(
    pool: tl.tensor,
    pool_page: tl.tensor,
    pool_row: tl.tensor,
    pool_column: tl.tensor,
    tokens: tl.tensor,
    tokens_row: tl.tensor,
    tokens_column: tl.tensor,
    plan: tl.tensor,
    num_entries: tl.tensor,
    DECODE: tl.constexpr,
    RATIO: tl.constexpr,
    DIM: tl.constexpr,
    LANES: tl.constexpr,
    COLUMNS: tl.constexpr,
    POOL_EXP: tl.constexpr,
    POOL_MAN: tl.constexpr,
    IN_EXP: tl.constexpr,
    IN_MAN: tl.constexpr,
) -> None:
    entry, column = _lanes(LANES, COLUMNS)
    live = (entry < num_entries) & (column < DIM)
    if DECODE:
        token = entry
        slot = _field(plan + entry * 4 + 1, live)
    else:
        token = _field(plan + entry * 2, live)
        slot = _field(plan + entry * 2 + 1, live)
        live &= token != -1
    bits = tl.load(tokens + token * tokens_row + column * tokens_column, mask=live)
    if IN_MAN != POOL_MAN:
        bits = cast(bits, None, IN_EXP, IN_MAN, POOL_EXP, POOL_MAN).to(pool.dtype.element_ty)
    tl.store(pool + slot // RATIO * pool_page + slot % RATIO * pool_row + column * pool_column, bits, mask=live)


@kernel(*_LAYOUT, "ape", "ape_row", "ape_column", "out", "out_row", "out_column")
def compress_kernel(
    pool: tl.tensor,
    pool_page: tl.tensor,
    pool_row: tl.tensor,
    pool_column: tl.tensor,
    tokens: tl.tensor,
    tokens_row: tl.tensor,
    tokens_column: tl.tensor,
    plan: tl.tensor,
    num_entries: tl.tensor,
    ape: tl.tensor,
    ape_row: tl.tensor,
    ape_column: tl.tensor,
    out: tl.tensor,
    out_row: tl.tensor,
    out_column: tl.tensor,
    DECODE: tl.constexpr,
    RATIO: tl.constexpr,
    DIM: tl.constexpr,
    LANES: tl.constexpr,
    COLUMNS: tl.constexpr,
    POOL_EXP: tl.constexpr,
    POOL_MAN: tl.constexpr,
    IN_EXP: tl.constexpr,
    IN_MAN: tl.constexpr,
    WINDOW: tl.constexpr,
    OUT_EXP: tl.constexpr,
    OUT_MAN: tl.constexpr,
) -> None:
    """A lane holds one channel of one window. Without `ape` it stores the window, and not its weighted mean.

    An instance whose entries finish no row, as most of a padded plan's, does no more than read them.
    """
    entry, channel = _lanes(LANES, COLUMNS)
    live = (entry < num_entries) & (channel < DIM)
    seq_len = _field(plan + entry * 4, live)
    if DECODE:
        live &= seq_len % RATIO == 0
        packed = tl.full([LANES], WINDOW << 16, tl.int64)
    else:
        live &= seq_len != -1
        packed = _field(plan + entry * 4 + 1, live)

    if _sum(live.to(tl.int32), 0) > 0:
        i = tl.arange(0, WINDOW).to(tl.int64)[:, None]
        exists = live[None, :] & (seq_len[None, :] + i >= WINDOW)  # The first window of ratio 4 is half empty.
        buffer_len = (packed >> 16)[None, :]
        is_old, is_new = exists & (i < buffer_len), exists & (i >= buffer_len)
        page_0, page_1 = _field(plan + entry * 4 + 2, live), _field(plan + entry * 4 + 3, live)
        page = tl.where(i < WINDOW - RATIO, page_0[None, :], page_1[None, :])
        column = i // RATIO * DIM + channel[None, :]
        in_pool = pool + page * pool_page + i % RATIO * pool_row + column * pool_column
        in_tokens = tokens + ((packed & 0xFFFF)[None, :] - (WINDOW - 1) + i) * tokens_row + column * tokens_column
        to_score = tl.full([1, 1], WINDOW // RATIO * DIM, tl.int64)

        value = _load(in_pool, in_tokens, is_old, is_new, POOL_EXP, POOL_MAN, IN_EXP, IN_MAN)
        in_pool, in_tokens = in_pool + to_score * pool_column, in_tokens + to_score * tokens_column
        score = _load(in_pool, in_tokens, is_old, is_new, POOL_EXP, POOL_MAN, IN_EXP, IN_MAN)
        score = tl.where(exists, score.to(tl.int32), -(1 << IN_MAN)).to(value.dtype)  # Minus infinity.

        if ape is None:
            target = out + entry[None, :] * out_row + i * (2 * DIM) + channel[None, :]
            tl.store(target, value, mask=live[None, :])
            tl.store(target + DIM, score, mask=live[None, :])
        else:
            bias = tl.load(ape + i * ape_row + channel[None, :] * ape_column, mask=live[None, :], other=0)
            z = _to_float(score, IN_EXP, IN_MAN) + _to_float(bias, IN_EXP, IN_MAN)
            weight = tl.exp(z - _max(z, 0)[None, :])
            mean = (_sum(weight * _to_float(value, IN_EXP, IN_MAN), 0) / _sum(weight, 0)).to(tl.int32, bitcast=True)
            if OUT_MAN != 23:
                mean = cast(mean, None, 8, 23, OUT_EXP, OUT_MAN).to(tl.int16)
            tl.store(out + entry * out_row + channel * out_column, mean, mask=live)


@Function
def _lanes(LANES: tl.constexpr, COLUMNS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Gives the entry and the column of each lane."""
    lane = tl.arange(0, LANES)
    entry = tl.program_id(0).to(tl.int64) * (LANES // COLUMNS) + lane // COLUMNS
    return entry, tl.program_id(1).to(tl.int64) * COLUMNS + lane % COLUMNS


@Function
def _field(pointer: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointer, mask=mask, other=0).to(tl.int64)


@Function
def _load(
    in_pool: tl.tensor,
    in_tokens: tl.tensor,
    is_old: tl.tensor,
    is_new: tl.tensor,
    POOL_EXP: tl.constexpr,
    POOL_MAN: tl.constexpr,
    IN_EXP: tl.constexpr,
    IN_MAN: tl.constexpr,
) -> tl.tensor:
    """Loads the bits of each element in the input's format, or 0 where there is none."""
    old = tl.load(in_pool, mask=is_old, other=0)
    new = tl.load(in_tokens, mask=is_new, other=0)
    if POOL_MAN != IN_MAN:
        old = cast(old, None, POOL_EXP, POOL_MAN, IN_EXP, IN_MAN).to(new.dtype)
    return old | new


@Function
def _to_float(bits: tl.tensor, EXP: tl.constexpr, MAN: tl.constexpr) -> tl.tensor:
    if EXP == 8:
        number = (bits.to(tl.int32) << (23 - MAN)).to(tl.float32, bitcast=True)
    else:
        number = bits.to(tl.float16, bitcast=True).to(tl.float32)
    return number
