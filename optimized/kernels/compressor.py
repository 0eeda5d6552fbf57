"""The device work of the compressor.

Plans are int32 here, with one entry per row:

    decode    seq_len, write_loc, read_page_0, read_page_1
    compress  seq_len, ragged_id | buffer_len << 16, read_page_0, read_page_1
    write     ragged_id, write_loc

An invalid entry starts with -1. Plans and summaries are contiguous, and any other tensor may have any strides.
No planning kernel waits for the device, and no kernel checks bounds.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

WINDOW = {4: 8, 128: 128}
"""The tokens in one row, for each ratio."""


class Layout(NamedTuple):
    """Where a token's state lives, and which tokens are saved, as the planning kernels need to know it."""

    ratio: int
    ring_size: int
    swa_page_size: int = 0
    """The page size of the window pool, or 0 for the legacy layout."""
    tables: tuple[Tensor, Tensor] | None = None
    """`req_to_token` and `full_to_state`. Without them, each request row has a ring."""
    pad: int = 0
    """So many of a request's last tokens are always saved."""

    @property
    def saves_page_ends(self) -> bool:
        return self.ratio == 4 and self.swa_page_size > 0

    def page_ends_before(self, position: Any) -> Any:
        """Counts the earlier positions that are among the last four of an SWA page."""
        page = self.swa_page_size
        return position // page * 4 + (position % page - (page - 4)).clip(min=0)

    def count_entries(self, seq_lens: Any, extend_lens: Any) -> tuple[Any, Any]:
        """Counts each request's compress entries and write entries, from NumPy arrays or from tensors."""
        prefix_lens = seq_lens - extend_lens
        tail = (seq_lens % self.ratio + (WINDOW[self.ratio] - self.ratio)).clip(min=self.pad).clip(max=extend_lens)
        writes = tail
        if self.saves_page_ends:
            writes = tail + self.page_ends_before(seq_lens - tail) - self.page_ends_before(prefix_lens)
        return seq_lens // self.ratio - prefix_lens // self.ratio, writes


class Entries(NamedTuple):
    """A decode plan, or one half of a prefill plan."""

    fields: Tensor
    is_decode: bool


@dataclass(frozen=True)
class CompressorKernels:
    summarize: Callable[[Layout, Tensor, Tensor], Tensor]
    """`(layout, seq_lens, extend_lens)`, for at most 1,024 requests, gives an int64 summary of `[4, requests + 1]`.
    Its rows are the running totals, from 0, of tokens, compress entries and write entries, and then `seq_lens`."""

    plan_prefill: Callable[[Layout, Tensor, Tensor, int, int], tuple[Tensor, Tensor]]
    """`(layout, rows, summary, num_compress, num_write)` gives plans of these sizes, filled up with invalid entries."""

    plan_decode: Callable[[Layout, Tensor, Tensor], Tensor]
    """`(layout, rows, seq_lens)` gives a plan."""

    write: Callable[[Tensor, Tensor, Entries], None]
    """`(pool, tokens, entries)`: casts tokens and stores them at their `write_loc`."""

    gather: Callable[[Tensor, Tensor, Entries, Tensor], None]
    """`(pool, tokens, entries, windows)`: fills the contiguous window of each entry that finishes a row."""

    compress: Callable[[Tensor, Tensor, Entries, Tensor, Tensor], None]
    """`(pool, tokens, entries, ape, out)`: fills the output row of each such entry. `ape` has the tokens' dtype."""
