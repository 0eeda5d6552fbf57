"""Compressor plans. Every row is worked out at once, from its number and the running totals of the requests."""

import torch
from torch import Tensor

from kvconform.optimized.kernels.compressor import WINDOW, Layout


def summarize(layout: Layout, seq_lens: Tensor, extend_lens: Tensor) -> Tensor:
    seq_lens, extend_lens = seq_lens.long(), extend_lens.long()
    summary = seq_lens.new_zeros(4, len(seq_lens) + 1)
    summary[:3, 1:] = torch.stack([extend_lens, *layout.count_entries(seq_lens, extend_lens)]).cumsum(1)
    summary[3, :-1] = seq_lens
    return summary


def plan_prefill(layout: Layout, rows: Tensor, summary: Tensor, num_c: int, num_w: int) -> tuple[Tensor, Tensor]:
    token_starts, compress_starts, write_starts, seq_lens = summary
    rows, ratio = rows.long(), layout.ratio
    prefix_lens = seq_lens[:-1] - token_starts.diff()
    ragged_shifts = token_starts[:-1] - prefix_lens

    request, nth, valid = _locate(compress_starts, num_c)
    prefix_len = prefix_lens[request]
    position = (prefix_len // ratio + nth) * ratio + (ratio - 1)
    buffer_len = (prefix_len - position + (WINDOW[ratio] - 1)).clamp_(min=0)
    pages = _slots(layout, rows[request], _with_earlier(position, ratio), valid) // ratio
    if layout.swa_page_size:
        pages = torch.where(buffer_len > 0, pages, torch.stack([torch.full_like(request, -1), request]))
    compress = _plan([position + 1, (position + ragged_shifts[request]) | (buffer_len << 16), *pages], valid)
    compress[:, 1].clamp_(min=0)  # The one field of an invalid entry that is not -1.

    # A request saves the ends of its pages, then all tokens of its tail. So its nth entry is the nth end of a
    # page or the nth of its last tokens, whichever is earlier.
    request, nth, valid = _locate(write_starts, num_w)
    position = (seq_lens[:-1] - write_starts.diff())[request] + nth
    if layout.saves_page_ends:
        end = layout.page_ends_before(prefix_lens)[request] + nth
        position = position.minimum(((end >> 2) + 1) * layout.swa_page_size - 4 + (end & 3))
    write = _plan([position + ragged_shifts[request], _slots(layout, rows[request], position, valid)], valid)
    return compress, write


def plan_decode(layout: Layout, rows: Tensor, seq_lens: Tensor) -> Tensor:
    seq_lens = seq_lens.long()
    slots = _slots(layout, rows.long(), _with_earlier(seq_lens - 1, layout.ratio), None)
    return torch.stack([seq_lens, slots[1], *(slots // layout.ratio)], dim=1).int()


def _locate(starts: Tensor, size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Gives each row of a plan its request, its place among that request's entries, and whether it is valid."""
    entry = torch.arange(size, device=starts.device)
    request = torch.searchsorted(starts[1:-1], entry, right=True)
    return request, entry - starts[request], entry < starts[-1]


def _with_earlier(position: Tensor, ratio: int) -> Tensor:
    return torch.stack([(position - ratio).clamp_(min=0), position])


def _slots(layout: Layout, row: Tensor, position: Tensor, valid: Tensor | None) -> Tensor:
    if layout.tables is None:
        return row * layout.ring_size + position % layout.ring_size
    req_to_token, full_to_state = layout.tables
    if valid is None:
        slot = full_to_state[req_to_token[row, position]]
    else:  # An invalid row reads the first cell of each table.
        slot = full_to_state[req_to_token[row * valid, position * valid] * valid]
    return (slot // layout.swa_page_size * layout.ring_size + slot % layout.ring_size).long()


def _plan(fields: list[Tensor], valid: Tensor) -> Tensor:
    return torch.stack(fields, dim=1).int().where(valid[:, None], -1)
