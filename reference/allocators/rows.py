"""How a request's row of slots lies over pages."""

from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor

from kvconform.contract.allocators import Segment
from kvconform.reference.allocators import preconditions
from kvconform.reference.indices import as_list


class Growth(NamedTuple):
    """One request of a batch: its row ends at slot `last_loc`, and grows from `prefix_len` to `seq_len`."""

    prefix_len: int
    seq_len: int
    last_loc: int

    def num_new_pages(self, page_size: int) -> int:
        return pages_for(self.seq_len, page_size) - pages_for(self.prefix_len, page_size)


def pages_for(num_tokens: int, page_size: int) -> int:
    """Counts the pages that so many tokens need, a partly filled one included."""
    return (num_tokens + page_size - 1) // page_size


def read_extend(
    prefix_lens: Tensor,
    prefix_lens_cpu: Tensor,
    seq_lens: Tensor,
    seq_lens_cpu: Tensor,
    last_loc: Tensor,
    extend_num_tokens: int,
) -> list[Growth]:
    """Turns the arguments of `alloc_extend` into one `Growth` for each request."""
    prefixes, lengths, last_slots = as_list(prefix_lens), as_list(seq_lens), as_list(last_loc)
    preconditions.extend_arguments(prefixes, prefix_lens_cpu, lengths, seq_lens_cpu, last_slots, extend_num_tokens)
    return [Growth(*request) for request in zip(prefixes, lengths, last_slots, strict=True)]


def read_decode(seq_lens: Tensor, seq_lens_cpu: Tensor, last_loc: Tensor) -> list[Growth]:
    """Turns the arguments of `alloc_decode` into one `Growth` for each request, of one token each."""
    return read_extend(seq_lens - 1, seq_lens_cpu - 1, seq_lens, seq_lens_cpu, last_loc, seq_lens.numel())


def cut_shared_pages(segments: Iterable[Segment], page_size: int) -> list[Segment]:
    """Gives the segments with no page in two of them. A shared page stays with the earlier segment.

    Rules: allocator.segments.
    """
    pieces = []
    last_page = -1  # Counted in the row, it is the page where the previous segment ended.
    for indices, start_pos in segments:
        if len(indices):
            shared = -start_pos % page_size if start_pos // page_size == last_page else 0
            pieces.append((indices[shared:], start_pos + shared))
            last_page = (start_pos + len(indices) - 1) // page_size
    return pieces
