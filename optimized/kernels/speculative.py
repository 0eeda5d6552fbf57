"""The device work of speculative decoding's indices.

`table` is a matrix of slots, and request `i` of the batch has its row `rows[i]`. A request's *run* is the cells
`[starts[i], ends[i])` of that row, and may be empty. Runs are *packed* when they lie one after another, in batch order.

Every tensor may have any strides, and may be int32 or int64. Offsets are computed in 64 bits. No kernel checks bounds,
waits for the device, or is given an empty tensor.
"""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class SpeculativeKernels:
    """One backend's kernels. Each docstring gives a kernel's arguments, and then what it returns or does."""

    write_runs: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], None]
    """`(table, rows, starts, ends, slots)`: fills the runs from the front of `slots`, which has them packed."""

    read_runs: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], None]
    """`(table, rows, starts, ends, out)`: packs the runs into the front of `out`, and leaves the rest as it is."""

    read_branches: Callable[[Tensor, Tensor, Tensor, Tensor, int, int, int], None]
    """`(table, rows, seq_lens, out, topk, num_steps, page_size)`: fills `out`, a flat `[requests, topk, num_steps]`,
    with the cells at `seq_len + branch * span + step`. A request's `span` is `seq_len % page_size + num_steps`,
    rounded up to whole pages."""

    tail_copies: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, int, int], tuple[Tensor, Tensor]]
    """`(table, rows, bases, lengths, num_pages, topk, page_size)` gives int64 targets and sources, each a flat
    `[requests, topk - 1, page_size]`. Below a request's length, the source is the cell at `base + offset`, and the
    target lies `branch * num_pages * page_size` further on, for branches from 1. Elsewhere both are 0."""

    pack_accepted: Callable[[Tensor, Tensor, Tensor], None]
    """`(accept_index, slots, out)`: packs `slots[i]` into the front of `out` for each index `i` that is not -1, and
    leaves the rest as it is. All are vectors, and `out` is as long as `accept_index`."""
