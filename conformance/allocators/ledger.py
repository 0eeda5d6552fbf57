"""Who has each page of one pool. It knows nothing of the order in which pages are handed out."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from kvconform.conformance.allocators import rules
from kvconform.engine.errors import BrokenRuleError, Difference, expect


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
        self.owned: set[int] = set()
        self.held: set[int] = set()

    def pages_for(self, spans: Sequence[Span]) -> int:
        return sum(len(range(start + -start % self.page_size, stop, self.page_size)) for start, stop, _ in spans)

    def fits(self, spans: Sequence[Span]) -> bool:
        return self.pages_for(spans) * self.page_size <= self.available()

    def hand_out(self, spans: Sequence[Span], slots: Sequence[int]) -> None:
        expect(rules.CONTIGUOUS, f"{self.name} slots", sum(stop - start for start, stop, _ in spans), len(slots))
        done = 0
        for request, (start, stop, last_slot) in enumerate(spans):
            row = np.array([last_slot, *slots[done : done + stop - start]])
            opens = np.arange(start, stop) % self.page_size == 0
            due = np.where(opens, row[1:] // self.page_size * self.page_size, row[:-1] + 1)
            for at in np.flatnonzero(due != row[1:]):
                expect(rules.CONTIGUOUS, f"{self.name}, request {request}, position {start + at}", due[at], row[at + 1])
            self.own((row[1:][opens] // self.page_size).tolist())
            done += stop - start

    def give_back(self, slots: Iterable[int], hold: bool) -> None:
        pages = {slot // self.page_size for slot in slots}
        self.owned -= pages
        if hold:
            self.held |= pages

    def clear(self) -> None:
        self.owned, self.held = set(), set()

    def available(self) -> int:
        """In slots."""
        return (self.capacity - len(self.owned) - len(self.held)) * self.page_size

    def check_available(self, seen: int) -> None:
        expect(rules.CONSERVED, f"available slots of the {self.name}", self.available(), seen)

    def own(self, pages: Iterable[int]) -> None:
        for page in pages:
            if page in self.owned or page in self.held or not 1 <= page <= self.capacity:
                raise BrokenRuleError(rules.ONE_OWNER, Difference(self.name, "a free page", f"page {page}"))
            self.owned.add(page)
