"""The ledger of a window pool, whose pages belong to the full pages that map to them."""

import numpy as np

from kvconform.watch import rules
from kvconform.watch.findings import Moment
from kvconform.watch.journal import Array, Journal
from kvconform.watch.pages import Pages


class Window:
    def __init__(self, journal: Journal, full: Pages, size: int) -> None:
        self._full = full
        self.pages = Pages(journal, "window page", size, full.page_size)
        self.clear()

    def clear(self) -> None:
        self.pages.clear()
        self.peer = np.zeros(self._full.count + 1, np.int64)
        """The window page of each full page, or 0."""
        self.unmapped: list[tuple[Array, Moment]] = []
        """The full pages that have lost their window pages since the rows were last checked."""
        self._mapped: list[Array] = []
        self._freed: list[tuple[Array, Moment]] = []

    def map(self, full: Array, peers: Array, moment: Moment) -> None:
        """Gives each of these distinct full pages its window page, or none for a 0."""
        old = self.peer[full]
        self.name_takers(full)
        np.subtract.at(self.pages.named, old, np.int32(1))
        np.add.at(self.pages.named, peers, np.int32(1))
        self.peer[full] = peers
        self._mapped.append(peers)
        if (had_one := old > 0).any():
            self.pages.lost[old[had_one]] = moment
            self.pages.doubt(old)
            self.unmapped.append((full[had_one], moment))

    def name_takers(self, full: Array) -> None:
        """Gives window pages the requests of their full pages."""
        self.pages.taker[self.peer[full]] = self._full.taker[full]

    def release(self, full: Array, moment: Moment) -> bool:
        """Frees the window pages of those full pages that have any. It says whether each was in use."""
        full = np.unique(full[self.peer[full] > 0])
        peers = self.peer[full]
        self.map(full, np.zeros_like(full), moment)
        return self.pages.release(peers, moment)

    def expect_none(self, full: Array, moment: Moment) -> None:
        """Notes freed full pages, whose window pages must be gone by the end of the batch."""
        self._freed.append((full, moment))

    def check(self) -> None:
        pages = self.pages
        for full, moment in self._freed:
            if len(left := full[(self.peer[full] > 0) & ~self._full.used[full]]):
                self.map(left, np.zeros_like(left), moment)
        pages.report_each(rules.LEAK, pages.ownerless(), "{} in use, and the window of no page that is in use")
        for peers in self._mapped:
            peers = peers[(peers > 0) & (pages.named[peers] > pages.used[peers])]
            pages.report_each(rules.TWO_OWNERS, peers, "{} the window of two pages, or of one page and free")
        self._freed, self._mapped = [], []
