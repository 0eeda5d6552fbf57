"""The device work of the optimized classes. A backend differs from another in these functions alone.

Every tensor argument may have any strides, and an index tensor may be int32 or int64. Offsets are computed
in 64 bits. Results are new tensors. No kernel checks bounds. None waits for the device or is called with nothing
to do, unless it says so.

Slot 0 is padding. A kernel gets slot -1 as padding, or fnuz values, only if its backend declares that.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvconform.contract.pools import Scale
from kvconform.contract.pools.scaled import KvFormat


class Ring(NamedTuple):
    """A place in a circular list of pages: entry `i` is `pages[(start + i) % len(pages)]`."""

    pages: Tensor
    start: int
    page_size: int
    on_host: NDArray[np.int64] | None = None
    """NumPy's view of `pages`, if their owner keeps one. Making one takes longer than a small kernel does."""


class ExtendPlan(NamedTuple):
    """An extend, summed up on the host. Each tensor is int64, contiguous, and has one entry per request."""

    prefix_lens: Tensor
    token_starts: Tensor
    """Where the request's slots start in the result."""
    page_starts: Tensor
    """The ring entry of its first new page."""
    num_tokens: int
    num_pages: int
    ratio: int
    """How many of `last_loc`'s slots share one key of a mapping. A power of two."""


class Rows(NamedTuple):
    """Some rows of `pages`, which is `[layers, pages, page_size, heads, dim]`. Strides make any layout look so."""

    pages: Tensor
    slots: Tensor | None = None
    """None stands for slots 0, 1, 2 and so on."""


Store = Callable[[Tensor, Tensor, Tensor, Scale, Scale], None]
"""`(slots, first, second, first_scale, second_scale)`: stores `[tokens, heads, dim]` in each of two buffers, as `store`
does. It ignores the scale of rows that need no cast. If there is only one buffer, `second` is `first`."""

Move = Callable[[Tensor, Tensor], None]
"""`(targets, sources)`: does what `move` does, in several buffers, for at most `SHORT_MOVE` slots."""

SHORT_MOVE = 256

RunWrite = Callable[[int, int, int, Tensor], None]
"""`(row, start, stop, values)`: does what `write_run` does, in one request table. The run may be empty."""


class _Fused(partial[Any]):
    plain: dict[str, Callable[..., Any]]


def fused(kernel: Callable[..., Any], **plain: Callable[..., Any]) -> Callable[..., Any]:
    """Marks an optional kernel as doing the work of these plain ones. `Kernels` drops it once one is replaced."""
    marked = _Fused(kernel)
    marked.plain = plain
    return marked


@dataclass(frozen=True)
class Kernels:
    """One backend's kernels. Each docstring gives a kernel's arguments, and then what it returns or does.

    The `prepare_` kernels are optional. A pool calls one once, and keeps the result for as long as it has the buffers.
    """

    def __post_init__(self) -> None:
        for name, kernel in vars(self).items():
            if isinstance(kernel, _Fused) and any(getattr(self, key) is not own for key, own in kernel.plain.items()):
                object.__setattr__(self, name, None)

    take: Callable[[Ring, int], Tensor]
    """`(ring, count)` gives every slot of the first `count` entries, as int64. `count` may be 0."""

    extend: Callable[[Ring, ExtendPlan, Tensor, Tensor | None], Tensor]
    """`(ring, plan, last_loc, mapping)` gives int64 slots. With a mapping, rows end at the entry of their last whole
    key: `mapping[(last_loc + 1) // plan.ratio - 1]`."""

    decode: Callable[[Ring, Tensor, Tensor, Tensor | None], Tensor]
    """`(ring, seq_lens, last_loc, mapping)` gives one int64 slot per request."""

    release: Callable[[Ring, Tensor, int, int], None]
    """`(ring, slots, offset, count)`: writes the `count` pages of a piece of a row to the ring, in row order.
    The piece starts `offset` slots into its first page."""

    distinct_pages: Callable[[Tensor, int], Tensor]
    """`(slots, page_size)` gives their int64 pages, ascending. It waits for their number, which may be 0."""

    first_slots: Callable[[Tensor, int, int, int], Tensor]
    """`(row, start, end, page_size)` gives `row[start:end:page_size]` as int64, in new memory."""

    whole_pages: Callable[[list[Tensor], int], Tensor]
    """`(first_slots, page_size)` gives every slot of those pages, vector after vector, in new memory."""

    map_keys: Callable[[Tensor, Tensor, Tensor, Tensor, int], None]
    """`(mapping, slots, places, peers, ratio)`: sets `mapping[slots[places] // ratio]` to `peers`. All are
    contiguous int64 vectors."""

    unmap: Callable[[Tensor, Tensor], Tensor]
    """`(mapping, keys)`: zeroes `mapping[keys]`, which may be entries or rows, and gives those that were above 0
    as a vector. It waits for their number. There may be no key."""

    last_loc: Callable[[Tensor, Tensor, Tensor], Tensor]
    """`(table, rows, lengths)` gives int64 `table[row, length - 1]`, or -1 where the length is 0."""

    write_run: Callable[[Tensor, Tensor], None]
    """`(run, values)`: copies the values into a run of the request table."""

    write_cells: Callable[[Tensor, Tensor, Tensor, Tensor], None]
    """`(table, rows, positions, values)`: sets single cells."""

    store: Callable[[Tensor, Tensor, Tensor, Scale], None]
    """`(buffer, slots, rows, scale)`: casts `rows[:, i]` and stores it at `buffer[:, slots[i]]`, unless that
    is padding. Both are `[layers, tokens, heads, dim]`. The scale is None if the dtypes are equal."""

    gather: Callable[[Tensor, Tensor, torch.dtype], Tensor]
    """`(buffer, slots, dtype)` gives `buffer[:, slots]`, cast to `dtype`."""

    move: Callable[[Tensor, Tensor, Tensor], None]
    """`(buffer, targets, sources)`: reads all sources, then stores them at the targets that are no padding.
    The source of a padding target may be -1."""

    quantize: Callable[..., tuple[Tensor, Tensor]]
    """`(groups, floor)` gives contiguous e4m3fn values and one scale per group. `groups` is `[tokens, groups, size]`.
    Without a floor, scales are float32. With one, they are powers of two, as uint8 exponents. For an e4m3fnuz
    pool it gets a third argument, the limit that takes the place of 448, and gives e4m3fnuz values."""

    copy: Callable[[Rows, Rows, bool], None]
    """`(target, source, skip_padding)`: copies row `i` of the source to row `i` of the target. Their elements have
    one size, their memory does not overlap, and at least one has slots. One may be in pinned host memory. With
    `skip_padding`, rows whose target is padding change nothing."""

    release_distinct: Callable[[Callable[[int], Ring], Tensor, int], None] | None = None
    """`(make_room, slots, page_size)`: `distinct_pages` and then `release` in one, if that is quicker. Given a count
    above 0, `make_room` says where those pages go."""

    quantize_blocks: Callable[[Tensor, KvFormat], tuple[Tensor, Tensor]] | None = None
    """`(rows, kv_format)` gives the contiguous uint8 value bytes and scale bytes of `[tokens, heads, dim]`, by head.
    For nvfp4, rows may be float32: they have been divided by the global scale. None stands for the portable kernel."""

    prepare_store: Callable[..., Store] | None = None
    """`(*buffers)` gives the `Store` for one or two buffers of one layer, which have the same dtype and heads."""

    prepare_move: Callable[[Sequence[Tensor]], Move | None] | None = None
    """`(buffers)` gives their `Move`, or None if it has none for such buffers. Each is shaped like `Rows.pages` and is
    not empty. Those with a page size above 1 have the same."""

    prepare_run: Callable[[Tensor], RunWrite] | None = None
    """`(table)` gives its `RunWrite`."""
