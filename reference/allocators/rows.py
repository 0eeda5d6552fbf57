"""How a request's row of slots lies over pages."""

from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor

from kvconform.contract import IllegalCallError
from kvconform.contract.allocators import Segment
from kvconform.reference.indices import as_list, require, require_distinct, require_same_length


class Growth(NamedTuple):
    """One request of a batch: its row ends at slot `last_loc`, and grows from `prefix_len` to `seq_len`."""

    prefix_len: int
    seq_len: int
    last_loc: int

    def num_new_pages(self, page_size: int) -> int:
        return pages_for(self.seq_len, page_size) - pages_for(self.prefix_len, page_size)


def pages_for(num_tokens: int, page_size: int) -> int:
    return (num_tokens + page_size - 1) // page_size


def read_extend(
    prefix_lens: Tensor,
    prefix_lens_cpu: Tensor,
    seq_lens: Tensor,
    seq_lens_cpu: Tensor,
    last_loc: Tensor,
    extend_num_tokens: int,
) -> list[Growth]:
    prefixes, lengths, last_slots = as_list(prefix_lens), as_list(seq_lens), as_list(last_loc)
    require(prefixes == as_list(prefix_lens_cpu), "prefix_lens_cpu is not a copy of prefix_lens")
    require(lengths == as_list(seq_lens_cpu), "seq_lens_cpu is not a copy of seq_lens")
    require_same_length(prefix_lens=prefixes, seq_lens=lengths, last_loc=last_slots)
    require(len(lengths) > 0, "a batch needs at least one request")
    for request, (prefix_len, seq_len) in enumerate(zip(prefixes, lengths, strict=True)):
        require(0 <= prefix_len <= seq_len, f"request {request} cannot grow from {prefix_len} to {seq_len}")
    new_tokens = sum(lengths) - sum(prefixes)
    require(extend_num_tokens == new_tokens, f"extend_num_tokens is {extend_num_tokens}, not {new_tokens}")
    return [Growth(*request) for request in zip(prefixes, lengths, last_slots, strict=True)]


def read_decode(seq_lens: Tensor, seq_lens_cpu: Tensor, last_loc: Tensor) -> list[Growth]:
    """A decode is an extend by one token."""
    return read_extend(seq_lens - 1, seq_lens_cpu - 1, seq_lens, seq_lens_cpu, last_loc, seq_lens.numel())


def cut_shared_pages(segments: Iterable[Segment], page_size: int) -> list[Segment]:
    """The pieces to free, with no page in two of them: a shared page stays with the earlier piece."""
    pieces = []
    end_pos = 0
    page_at: dict[int, int] = {}  # The pool page behind each page of the row, as far as seen.
    for indices, start_pos in segments:
        slots = as_list(indices)
        if not slots:
            continue
        require(start_pos >= end_pos, f"a segment starts at position {start_pos}, which is before {end_pos}")
        end_pos = start_pos + len(slots)
        shared = -start_pos % page_size if start_pos // page_size in page_at else 0
        for position, slot in enumerate(slots, start_pos):
            page = page_at.setdefault(position // page_size, slot // page_size)
            if slot != page * page_size + position % page_size:
                raise IllegalCallError(f"slot {slot} cannot be at position {position} of this row")
        pieces.append((indices[shared:], start_pos + shared))
    require_distinct(page_at.values(), "page")
    return pieces
