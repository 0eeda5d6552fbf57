"""Speculative decoding's kernels in PyTorch.

Only the device knows how many slots are packed. So each entry of the packed vector looks up where it comes from, and
the entries past the end rewrite a value that is already there.
"""

import torch
from torch import Tensor

from kvconform.optimized.kernels.speculative import SpeculativeKernels


def write_runs(table: Tensor, rows: Tensor, starts: Tensor, ends: Tensor, slots: Tensor) -> None:
    stops = (ends - starts).cumsum(0)
    item = torch.minimum(torch.arange(len(slots), device=slots.device), stops[-1:] - 1)  # Spare ones repeat the last.
    live = item >= 0
    cells = _cells(rows, ends, stops, item, live)
    table[cells] = torch.where(live, slots[item].to(table.dtype), table[cells])


def read_runs(table: Tensor, rows: Tensor, starts: Tensor, ends: Tensor, out: Tensor) -> None:
    stops = (ends - starts).cumsum(0)
    item = torch.arange(len(out), device=out.device)
    live = item < stops[-1:]
    out.copy_(torch.where(live, table[_cells(rows, ends, stops, item, live)], out))


def _cells(rows: Tensor, ends: Tensor, stops: Tensor, item: Tensor, live: Tensor) -> tuple[Tensor, Tensor]:
    """Gives the row and the position of each item of the packed runs. One that is not live gets position 0."""
    request = torch.searchsorted(stops, item, right=True).clamp_(max=len(stops) - 1)
    return rows.long()[request], ((ends - stops)[request] + item) * live


def read_branches(
    table: Tensor, rows: Tensor, seq_lens: Tensor, out: Tensor, topk: int, num_steps: int, page_size: int
) -> None:
    starts = seq_lens[:, None, None]
    if topk == 1 or page_size == 1:
        positions = starts + torch.arange(topk * num_steps, device=out.device)
    else:
        spans = (starts % page_size + (num_steps + page_size - 1)) // page_size * page_size
        branches = torch.arange(topk, device=out.device)[:, None]
        positions = starts + branches * spans + torch.arange(num_steps, device=out.device)
    out.copy_(table[rows.long()[:, None, None], positions].flatten())


def tail_copies(
    table: Tensor, rows: Tensor, bases: Tensor, lengths: Tensor, num_pages: Tensor, topk: int, page_size: int
) -> tuple[Tensor, Tensor]:
    offsets = torch.arange(page_size, device=table.device)
    branches = torch.arange(0, topk * page_size, page_size, device=table.device)[:, None]
    positions = bases[:, None, None] + branches * num_pages[:, None, None] + offsets
    slots = table[rows.long()[:, None, None], positions].long() * (offsets < lengths[:, None, None])
    return slots[:, 1:].flatten(), slots[:, :1].expand(-1, topk - 1, -1).flatten()


def pack_accepted(accept_index: Tensor, slots: Tensor, out: Tensor) -> None:
    size = len(accept_index)
    place = torch.searchsorted((accept_index >= 0).cumsum(0), torch.arange(size, device=out.device), right=True)
    out.copy_(torch.where(place < size, slots[accept_index.long()[place.clamp(max=size - 1)]], out))


KERNELS = SpeculativeKernels(write_runs, read_runs, read_branches, tail_copies, pack_accepted)
