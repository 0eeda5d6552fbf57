"""What makes a call of speculative decoding's index functions legal."""

import torch
from torch import Tensor

from kvconform.reference.indices import as_list
from kvconform.reference.preconditions import require, require_distinct, require_same_length, require_within

Run = tuple[int, int, int]
"""A row, and the start and the end of some of its cells."""


def tree(**sizes: int) -> None:
    for name, size in sizes.items():
        require(size >= 1, f"{name} must be at least 1, not {size}")


def runs(table: Tensor, rows: Tensor, starts: Tensor, ends: Tensor, batch_size: int) -> list[Run]:
    """Each request has a run inside its row. Gives the runs."""
    tree(batch_size=batch_size)
    require_same_length(batch=range(batch_size), rows=rows, starts=starts, ends=ends)
    found = list(zip(as_list(rows), as_list(starts), as_list(ends), strict=True))
    for row, start, end in found:
        require_within([row], 0, len(table) - 1, "row")
        require(0 <= start <= end <= table.shape[1], f"[{start}, {end}) is no run of a row of {table.shape[1]} cells")
    return found


def reserve(filled: list[Run], slots: Tensor) -> None:
    require_distinct((row for row, _, _ in filled), "row")
    room(slots, sum(end - start for _, start, end in filled))


def room(slots: Tensor, count: int) -> None:
    require(len(as_list(slots)) >= count, f"a vector of {len(slots)} slots is too short for {count}")


def branches(rows: Tensor, bases: Tensor, lengths: Tensor, num_pages: Tensor, topk: int, page_size: int) -> None:
    """The prefix ends inside a page, and all pages of all branches are inside the row."""
    tree(batch_size=len(rows), topk=topk, page_size=page_size)
    require_same_length(rows=rows, prefix_base=bases, last_page=lengths, num_new_pages=num_pages)
    require_within(as_list(lengths), 0, page_size - 1, "last_page")
    for base, count in zip(as_list(bases), as_list(num_pages), strict=True):
        tree(num_new_pages=count)
        require_within([base, base + topk * count * page_size], 0, rows.shape[1], "the branches' position")


def windows(out_cache_loc: Tensor, batch_size: int, width: int | None = None) -> list[list[int]]:
    """The slots are one window for each request, and all have one width. Gives the windows."""
    tree(batch_size=batch_size)
    slots = as_list(out_cache_loc)
    width = len(slots) // batch_size if width is None else width
    require(len(slots) == batch_size * width > 0, f"{len(slots)} slots are not {batch_size} windows of {width}")
    return [slots[start : start + width] for start in range(0, len(slots), width)]


def counts(taken: Tensor, from_windows: list[list[int]]) -> None:
    require_same_length(counts=taken, requests=from_windows)
    for count, window in zip(as_list(taken), from_windows, strict=True):
        require_within([count], 0, len(window), "count")


def fill_accept(accept_index: Tensor, out_cache_loc: Tensor, out: Tensor, size: int) -> None:
    tree(size=size, num_slots=len(out_cache_loc))
    require(size == accept_index.numel(), f"size is {size}, but there are {accept_index.numel()} accept indices")
    require_within(as_list(accept_index.flatten()), -1, len(out_cache_loc) - 1, "accept index")
    room(out, size)


def paths(accept_index: Tensor, num_correct_drafts: Tensor, of_windows: list[list[int]]) -> None:
    """A request accepts at least one token, and only tokens of its own window. Its other indices are -1."""
    require(accept_index.dim() == 2, "accept_index must have a row for each request")
    require_same_length(accept_index=accept_index, num_correct_drafts=num_correct_drafts, requests=of_windows)
    width = len(of_windows[0])
    require_within(as_list(num_correct_drafts), 0, min(width, accept_index.shape[1]) - 1, "number of correct drafts")
    for request, num_correct in enumerate(as_list(num_correct_drafts)):
        path = as_list(accept_index[request])
        require_within(path[: num_correct + 1], request * width, (request + 1) * width - 1, "accept index")
        require_within(path[num_correct + 1 :], -1, -1, "unused accept index")


def get_src_tgt(
    seq_lens: Tensor, out_cache_loc: Tensor, accept_index: Tensor, num_correct: Tensor, width: int, page_size: int
) -> None:
    _lengths(seq_lens, page_size)
    windows(out_cache_loc, len(seq_lens), width)
    require_same_length(seq_lens=seq_lens, num_correct_drafts=num_correct)
    require_within(as_list(num_correct), 0, width - 1, "number of correct drafts")
    require_within(as_list(accept_index), 0, len(out_cache_loc) - 1, "accept index")


def evict_mask(seq_lens: Tensor, mask: Tensor, page_size: int, width: int) -> None:
    _lengths(seq_lens, page_size)
    tree(num_draft_tokens=width)
    require((mask.dtype, mask.shape) == (torch.bool, (len(seq_lens) * width,)), "expected a bool for each token")
    require(not mask.view(-1, width).all(1).any(), "a request keeps no token")


def _lengths(seq_lens: Tensor, page_size: int) -> None:
    tree(batch_size=len(seq_lens), page_size=page_size)
    require(min(as_list(seq_lens)) >= 0, "a length is negative")


def targets(tgt_cache_loc: Tensor, num_correct_drafts: Tensor) -> None:
    tree(batch_size=len(num_correct_drafts))
    require(min(as_list(num_correct_drafts)) >= 0, "a number of correct drafts is negative")
    room(tgt_cache_loc, sum(as_list(num_correct_drafts)) + len(num_correct_drafts))
