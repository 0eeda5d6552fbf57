"""The compress step.

Each kernel waits for the device to pick its entries. Without that, a padded plan of ratio 128 would cost 128
times its work.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from kvconform.optimized.kernels.compressor import WINDOW, Entries
from kvconform.optimized.kernels.portable import rows

CPU_CHUNK, DEVICE_CHUNK = 1 << 18, 1 << 25
"""Window elements in flight: what stays in a CPU's cache, and what bounds the memory elsewhere."""


def write(pool: Tensor, tokens: Tensor, entries: Entries) -> None:
    if entries.is_decode:
        sources, slots = torch.arange(len(entries.fields), device=pool.device), entries.fields[:, 1]
    else:
        sources, slots = entries.fields[entries.fields[:, 0] != -1].unbind(1)
    ratio = pool.shape[1]
    pool[slots // ratio, slots % ratio] = _take(tokens, sources, pool.dtype)


def gather(pool: Tensor, tokens: Tensor, entries: Entries, windows: Tensor) -> None:
    for index, chunk in _windows(pool, tokens, entries):
        windows[index] = chunk


def compress(pool: Tensor, tokens: Tensor, entries: Entries, ape: Tensor, out: Tensor) -> None:
    for index, chunk in _windows(pool, tokens, entries):
        values, scores = chunk.unbind(2)
        weights = scores.float() + ape
        weights = weights.sub_(weights.amax(1, keepdim=True)).exp_()
        total = weights.sum(1)
        out[index] = weights.mul_(values).sum(1).div_(total).to(out.dtype)


def _windows(pool: Tensor, tokens: Tensor, entries: Entries) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields the entries that finish a row, some at a time, each with its `[window, 2, head_dim]`."""
    ratio, window = pool.shape[1], WINDOW[pool.shape[1]]
    halves = window // ratio
    blocks = torch.unflatten(tokens, 1, (2, halves, -1))
    in_window = torch.arange(window, device=pool.device)
    half = in_window // ratio
    per_chunk = max((CPU_CHUNK if pool.is_cpu else DEVICE_CHUNK) // (window * 2 * blocks.shape[-1]), 1)

    seq_lens, packed = entries.fields[:, 0], entries.fields[:, 1]
    live = seq_lens % ratio == 0 if entries.is_decode else seq_lens != -1
    buffer_lens = torch.full_like(packed, window) if entries.is_decode else packed >> 16

    def from_input(index: Tensor) -> Tensor:
        first = (packed[index, None] & 0xFFFF) - (window - 1)
        return blocks[(first + in_window).clamp_(min=0), :, half]

    # Most entries of a long prefill have their whole window in the input.
    for index in _chunks(live & (buffer_lens == 0), per_chunk):
        yield index, from_input(index)

    for index in _chunks(live & (buffer_lens > 0), per_chunk):
        pages = _take(pool, entries.fields[index, 4 - halves :].flatten(), tokens.dtype)
        chunk = pages.reshape(len(index), window, 2, halves, -1).transpose(2, 3)[:, in_window, half]
        if not entries.is_decode:
            saved = in_window < buffer_lens[index, None]
            chunk = chunk.where(saved[:, :, None, None], from_input(index))
        if ratio == 4:
            first = (seq_lens[index] == 4)[:, None, None]
            chunk[:, :4, 0].masked_fill_(first, 0)
            chunk[:, :4, 1].masked_fill_(first, -torch.inf)
        yield index, chunk


def _chunks(chosen: Tensor, size: int) -> tuple[Tensor, ...]:
    index = chosen.nonzero()[:, 0]
    return torch.split(index, size) if len(index) else ()


def _take(source: Tensor, index: Tensor, dtype: torch.dtype) -> Tensor:
    return rows.gather(source[None], index, dtype)[0]
