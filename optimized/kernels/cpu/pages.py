"""Pages out of the ring and back into it, and the mappings between pools."""

from collections.abc import Callable
from functools import cache

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, from_numpy

from kvconform.optimized.kernels import ExtendPlan, Ring

Numbers = NDArray[np.int64]

_FEW = 128
"""Up to this many slots, sorting them all is quicker than first dropping the repeats of each page."""


def take(ring: Ring, count: int) -> Tensor:
    pages = _entries(ring, count)
    if ring.page_size == 1:
        return from_numpy(pages.copy())
    return _spread(pages << _shift(ring.page_size), ring.page_size)


def extend(ring: Ring, plan: ExtendPlan, last_loc: Tensor, mapping: Tensor | None) -> Tensor:
    """Builds the new slots as runs: for each request the rest of its last page, and then its new pages."""
    page_size, token_starts, page_starts = ring.page_size, plan.token_starts.numpy(), plan.page_starts.numpy()
    num_runs = len(page_starts) + plan.num_pages
    heads = page_starts + np.arange(len(page_starts))  # Each request's first run, which may be empty.
    is_page = np.ones(num_runs, dtype=bool)
    is_page[heads] = False

    firsts = np.empty(num_runs, dtype=np.int64)
    firsts[heads] = _last_slots(last_loc, mapping, plan.ratio) + 1
    firsts[is_page] = _entries(ring, plan.num_pages) * page_size

    first_page_starts = token_starts + (-plan.prefix_lens.numpy() & (page_size - 1))
    starts = (first_page_starts - (heads + 1) * page_size).repeat(_gaps(heads, num_runs))
    starts += np.arange(0, num_runs * page_size, page_size)
    starts[heads] = token_starts

    slots = (firsts - starts).repeat(_gaps(starts, plan.num_tokens))
    slots += np.arange(plan.num_tokens)
    return from_numpy(slots)


def decode(ring: Ring, seq_lens: Tensor, last_loc: Tensor, mapping: Tensor | None) -> Tensor:
    (opening,) = ((seq_lens.numpy() - 1) & (ring.page_size - 1) == 0).nonzero()
    slots = _last_slots(last_loc, mapping, 1) + 1
    slots[opening] = _entries(ring, len(opening)) * ring.page_size
    return from_numpy(slots)


def release(ring: Ring, slots: Tensor, offset: int, count: int) -> None:
    page_size, pages = ring.page_size, slots.numpy()
    if page_size > 1:
        pages = np.concatenate([pages[:1], pages[page_size - offset :: page_size]]) if offset else pages[::page_size]
        pages = pages >> _shift(page_size)
    _write(ring, pages)


def release_distinct(make_room: Callable[[int], Ring], slots: Tensor, page_size: int) -> None:
    if len(pages := distinct(slots.numpy() >> _shift(page_size))):
        _write(make_room(len(pages)), pages)


def distinct_pages(slots: Tensor, page_size: int) -> Tensor:
    return from_numpy(distinct(slots.numpy() >> _shift(page_size)).astype(np.int64, copy=False))


def distinct(pages: Numbers) -> Numbers:
    """Gives the distinct pages in ascending order. It may reorder its argument.

    The slots of a row come page by page, so dropping the repeats of neighbours leaves little to sort.
    """
    if len(pages) > _FEW and pages.item(0) == pages.item(1):
        pages = _without_repeats(pages)
    pages.sort()
    return _without_repeats(pages) if np.count_nonzero(pages[1:] == pages[:-1]) else pages


def first_slots(row: Tensor, start: int, end: int, page_size: int) -> Tensor:
    return from_numpy(row.numpy()[start:end:page_size].astype(np.int64))


def whole_pages(firsts: list[Tensor], page_size: int) -> Tensor:
    joined = np.concatenate([each.numpy() for each in firsts])
    return from_numpy(joined) if page_size == 1 else _spread(joined, page_size)


def map_keys(mapping: Tensor, slots: Tensor, places: Tensor, peers: Tensor, ratio: int) -> None:
    mapping.numpy()[slots.numpy()[places.numpy()] >> (ratio.bit_length() - 1)] = peers.numpy()


def unmap(mapping: Tensor, keys: Tensor) -> Tensor:
    entries, at = mapping.numpy(), keys.numpy()
    peers = entries.take(at, axis=0).ravel()
    entries[at] = 0
    return from_numpy(peers[peers > 0])


def _entries(ring: Ring, count: int) -> Numbers:
    """Gives the first `count` entries of the ring, possibly as a view of it."""
    tensor, start, _, on_host = ring
    entries = tensor.numpy() if on_host is None else on_host
    wrapped = start + count - len(entries)
    return entries[start : start + count] if wrapped <= 0 else np.concatenate([entries[start:], entries[:wrapped]])


def _write(ring: Ring, pages: Numbers) -> None:
    tensor, start, _, on_host = ring
    entries = tensor.numpy() if on_host is None else on_host
    wrapped = start + len(pages) - len(entries)
    if wrapped <= 0:
        entries[start : start + len(pages)] = pages
    else:
        entries[start:], entries[:wrapped] = pages[:-wrapped], pages[-wrapped:]


def _last_slots(last_loc: Tensor, mapping: Tensor | None, ratio: int) -> Numbers:
    last: Numbers = last_loc.numpy().astype(np.int64, copy=False)
    return last if mapping is None else mapping.numpy()[last if ratio == 1 else (last + 1) // ratio - 1]


def _gaps(starts: Numbers, end: int) -> Numbers:
    gaps = np.empty_like(starts)
    np.subtract(starts[1:], starts[:-1], out=gaps[:-1])
    gaps[-1] = end - starts[-1]
    return gaps


def _without_repeats(pages: Numbers) -> Numbers:
    """Drops each page that equals the one before it. There is at least one."""
    first = np.empty(len(pages), bool)
    first[0] = True
    np.not_equal(pages[1:], pages[:-1], first[1:])
    return pages[first]


def _spread(firsts: Numbers, page_size: int) -> Tensor:
    """Gives every slot of the pages that start with these. A few long sums are quicker than one for each page."""
    rest = slots = firsts.repeat(page_size)
    offsets = _offsets(page_size)
    while len(rest) > len(offsets):
        rest[: len(offsets)] += offsets
        rest = rest[len(offsets) :]
    rest += offsets[: len(rest)]
    return from_numpy(slots)


@cache
def _offsets(page_size: int) -> Numbers:
    """Gives each slot's offset in its page, for many pages one after another."""
    return np.arange(max(page_size, 1 << 13), dtype=np.int64) % page_size


@cache
def _shift(page_size: int) -> Numbers:
    """Gives the shift from a slot to its page, as an array, since NumPy would convert a Python int at each use."""
    return np.array(page_size.bit_length() - 1, dtype=np.int64)
