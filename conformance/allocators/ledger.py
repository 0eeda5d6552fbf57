"""Who has each page of one pool. It knows nothing of the order in which pages are handed out."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvconform.conformance.allocators import rules
from kvconform.engine.errors import BrokenRuleError, Difference, expect

Numbers = Sequence[int] | NDArray[np.int64]


class Span(NamedTuple):
    """The positions that a row gains, and the slot that it ended with before."""

    start: int
    stop: int
    last_slot: int


class Ledger:
    def __init__(self, name: str, size: int, page_size: int) -> None:
        self.name = name
        self.page_size = page_size
        self.capacity = size // page_size
        self._in_use = np.zeros(self.capacity + 1, dtype=bool)
        self._held: list[int] = []
        """These pages were freed in an open group, and are in use until it ends."""

    def in_use(self) -> set[int]:
        return set(np.flatnonzero(self._in_use).tolist())

    def pages_for(self, spans: Sequence[Span]) -> int:
        return sum(len(range(start + -start % self.page_size, stop, self.page_size)) for start, stop, _ in spans)

    def fits(self, spans: Sequence[Span]) -> bool:
        return self.pages_for(spans) * self.page_size <= self.available()

    def hand_out(self, spans: Sequence[Span], slots: Numbers) -> None:
        expect(rules.CONTIGUOUS, f"{self.name} slots", sum(stop - start for start, stop, _ in spans), len(slots))
        done, size = 0, self.page_size
        for request, (start, stop, last_slot) in enumerate(spans):
            row = np.asarray(slots[done : done + stop - start], dtype=np.int64)
            pages = row[-start % size :: size] // size
            if size > 1:
                due = np.append(last_slot, row)[:-1] + 1
                due[-start % size :: size] = pages * size
                for at in np.flatnonzero(due != row):
                    expect(rules.CONTIGUOUS, f"{self.name}, request {request}, position {start + at}", due[at], row[at])
            self.own(pages)
            done += stop - start

    def give_back(self, slots: Iterable[int], hold: bool) -> None:
        pages = [page for page in {slot // self.page_size for slot in slots} if 1 <= page <= self.capacity]
        if hold:
            self._held += pages
        self._in_use[pages] = hold

    def release_held(self) -> None:
        self._in_use[self._held] = False
        self._held = []

    def clear(self) -> None:
        self._in_use[:], self._held = False, []

    def available(self) -> int:
        """Counts slots."""
        return (self.capacity - int(np.count_nonzero(self._in_use))) * self.page_size

    def check_available(self, seen: int) -> None:
        expect(rules.CONSERVED, f"available slots of the {self.name}", self.available(), seen)

    def own(self, numbers: Numbers) -> None:
        """Takes these pages. Each must be a free page of the pool, and must come once."""
        pages, before = np.asarray(numbers, dtype=np.int64), self._in_use.copy()
        if len(pages) == 0 or 1 <= pages.min() <= pages.max() <= self.capacity:
            self._in_use[pages] = True
        if np.count_nonzero(self._in_use) - np.count_nonzero(before) < len(pages):
            is_first = np.zeros(len(pages), dtype=bool)
            is_first[np.unique(pages, return_index=True)[1]] = True
            is_free = (pages >= 1) & (pages <= self.capacity) & ~before[pages.clip(0, self.capacity)]
            page = pages[np.argmin(is_first & is_free)]
            raise BrokenRuleError(rules.ONE_OWNER, Difference(self.name, "a free page", f"page {page}"))
