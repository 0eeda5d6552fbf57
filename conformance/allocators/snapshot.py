"""The `start` of a trace: a snapshot, which a new allocator is brought to through its public methods alone."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import msgspec

from kvconform.conformance.allocators import operations as op
from kvconform.conformance.allocators import rules
from kvconform.contract import PagedConfig, SwaConfig
from kvconform.engine.component import Int, Operation
from kvconform.engine.context import Context
from kvconform.engine.errors import BadInputError


class FreeLists(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """The free pages of one pool. Every other page is allocated."""

    ready: list[Int]
    released: list[Int] = []

    def pages(self) -> set[int]:
        return {*self.ready, *self.released}


class Start(Operation, frozen=True):
    op, rule = "start", rules.FREE
    pools: list[FreeLists]
    """One, or the full pool and the window pool."""
    mapped: list[Int] = msgspec.field(default_factory=list)
    peers: list[Int] = msgspec.field(default_factory=list)

    def run(self, subject: Any, context: Context) -> None:
        config = context.config
        if reason := self.unreachable(config):
            raise BadInputError(reason)
        for operation in self._window_calls(config) if isinstance(config, SwaConfig) else self._plain_calls(config):
            operation.run(subject, context)

    def unreachable(self, config: Any) -> str | None:
        windowed = isinstance(config, SwaConfig)
        sizes = [config.size, config.size_swa] if windowed else [config.size]
        if len(self.pools) != len(sizes) or (self.mapped and not windowed):
            return f"{config.component} has {len(sizes)} pools and {'a' if windowed else 'no'} mapping"
        for pool, size in zip(self.pools, sizes, strict=True):
            pages = pool.pages()
            if len(pages) != len(pool.ready) + len(pool.released):
                return "a page is free twice"
            if pages and not 1 <= min(pages) <= max(pages) <= size // config.page_size:
                return "a free page is outside the pool"
            if pool.ready != sorted(pool.ready) if config.need_sort else pool.released:
                return "with need_sort the ready pages ascend, and without it none is released"
            if windowed and config.need_sort and 1 in pool.ready:
                return "page 1 of an SWA allocator with need_sort cannot be ready in a snapshot"
        return None

    def _plain_calls(self, config: Any) -> Iterator[Operation]:
        (pool,), page_size = self.pools, config.page_size
        yield op.Alloc(config.size // page_size * page_size)
        ready = _slots(pool.ready, page_size)
        yield op.FreeSegment(ready, 0) if isinstance(config, PagedConfig) else op.Free(ready)
        if config.need_sort:
            yield op.Merge()
            yield op.Free(_slots(pool.released, page_size))

    def _window_calls(self, config: SwaConfig) -> Iterator[Operation]:
        (full, window), page_size = self.pools, config.page_size
        yield from _take_everything(config)
        if config.need_sort:
            # Only an allocation merges these pools. It takes page 1 of each, so the ready pages stay.
            yield from _give_back([1, *full.ready], [1, *window.ready], config)
            yield _allocate(1, page_size)
            yield op.ClearMapping(_slots([1], page_size))
            owned = sorted(set(range(1, config.size // page_size + 1)) - set(full.ready))
            yield from _give_back(full.released, window.released, config, owned)
        else:
            yield from _give_back(full.ready, window.ready, config)
        yield op.SetMapping(self.mapped, self.peers)


def _slots(pages: Iterable[int], page_size: int) -> list[int]:
    return [page * page_size + offset for page in pages for offset in range(page_size)]


def _allocate(num_pages: int, page_size: int) -> Operation:
    return op.Alloc(num_pages) if page_size == 1 else op.AllocExtend([0], [num_pages * page_size], [-1])


def _take_everything(config: SwaConfig) -> Iterator[Operation]:
    """Both pools end up empty, with nothing mapped. The larger one is first brought down to the other's size."""
    page_size = config.page_size
    num_full, num_window, first = config.size // page_size, config.size_swa // page_size, 1
    while num_full != num_window:
        count = min(abs(num_full - num_window), num_full, num_window)
        slots = _slots(range(first, first + count), page_size)
        yield _allocate(count, page_size)
        if num_full > num_window:
            yield op.FreeSwa(slots)
            num_full, first = num_full - count, first + count
        else:
            yield from (op.ClearMapping(slots), op.FreeFull(slots))
            num_window -= count
    yield _allocate(num_full, page_size)
    yield op.ClearMapping(_slots(range(1, config.size // page_size + 1), page_size))


def _give_back(full: list[int], window: list[int], config: SwaConfig, owned: Sequence[int] = ()) -> Iterator[Operation]:
    """A window page can be freed only as a peer, so it is first mapped from one of the `owned` full pages."""
    page_size, owned = config.page_size, owned or range(1, config.size // config.page_size + 1)
    for run in _runs(window, len(owned), config):
        handles = _slots(owned[: len(run)], page_size)
        yield from (op.SetMapping(handles, _slots(run, page_size)), op.FreeSwa(handles))
    for run in _runs(full, len(owned), config):
        yield op.FreeFull(_slots(run, page_size))


def _runs(pages: list[int], longest: int, config: SwaConfig) -> list[list[int]]:
    """The frees that leave this order. A paged pool sorts the pages of one call, and puts them in front."""
    paged = config.page_size > 1 and not config.need_sort
    cuts = [at for at in range(len(pages)) if at % longest == 0 or (paged and pages[at] < pages[at - 1])]
    return [pages[start:stop] for start, stop in pairwise([*cuts, len(pages)])][:: -1 if paged else 1]
