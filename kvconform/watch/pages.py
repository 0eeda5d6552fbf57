"""The ledger of one pool: for each page, whether it is in use, what names it, and who took and lost it."""

from collections import defaultdict
from collections.abc import Callable

import msgspec
import numpy as np

from kvconform.contract.rules import Rule
from kvconform.watch import rules
from kvconform.watch.findings import MOST_PAGES, Moment
from kvconform.watch.journal import Array, Journal

UNTIL_REUSE, UNTIL_FLUSH = 1, 2
"""How long a page stays out of further findings. One that is twice in the free list never has one owner again."""


class Pages:
    """Entry 0 stands for the padding page and for any page outside the pool. It is never in use."""

    def __init__(self, journal: Journal, noun: str, size: int, page_size: int) -> None:
        self._journal, self._noun = journal, noun
        self.count, self.page_size = size // page_size, page_size
        self.clear()

    def clear(self) -> None:
        entries = self.count + 1
        self.num_free, self.num_in_tree = self.count, 0
        self.used, self.in_tree = np.zeros(entries, bool), np.zeros(entries, bool)
        self.left_tree = np.zeros(entries, bool)
        """The page was freed while the tree had it, and the tree has not taken it in again."""
        self.named = np.zeros(entries, np.int32)
        """The number of rows that name the page. For a window page, the number of full pages that map to it."""
        self.cell = np.zeros(entries, np.int64)
        """Where a row last named the page, counted over the copy of the whole table."""
        self.turn = np.zeros(entries, np.int64)
        """Until a row names a new page: its call's number times 2^32, plus its place in the call's result."""
        self.excused = np.zeros(entries, np.uint8)
        self.taker, self.took, self.lost = (np.full(entries, None, object) for _ in range(3))
        self.is_corrupt = False
        """Some page is free twice or has two owners, so the server's totals no longer follow from the ledger."""
        self._doubtful: list[Array] = []
        self._calls = 0

    def of(self, slots: Array) -> Array:
        pages: Array = slots // self.page_size
        pages[(pages < 0) | (pages > self.count)] = 0
        return pages

    def take(self, pages: Array, moment: Moment) -> None:
        self._calls += 1
        self.num_free -= len(pages)
        self.excused[pages[(self.excused[pages] == UNTIL_REUSE) & (self.named[pages] == 0)]] = 0
        self.used[pages], self.took[pages], self.taker[pages] = True, moment, moment.request
        self.turn[pages] = np.arange(len(pages)) + (self._calls << 32)
        self.used[0] = False
        self.doubt(pages)

    def release(self, pages: Array, moment: Moment, trace: Callable[[int], bytes] | None = None) -> bool:
        """Frees the pages, and says whether each was in use and is given once."""
        pages, times = np.unique(pages, return_counts=True)
        is_used = self.used[pages]
        self.lost[pages[is_used]] = moment
        twice = pages[~is_used | (times > 1)]
        for page in self.unreported(twice)[:1]:
            before, what = self.lost[page], "{} freed again, after a free in step %d at %s"
            text = what % (before.step, before.lines[0]) if before and before.lines else "{} freed, and not in use"
            request = moment.request or self.taker[page]
            self.report(rules.DOUBLE_FREE, twice, text, request, moment, trace(page) if trace and page else None)
        if len(twice):
            self.corrupt(twice)
        self.left_tree[pages[self.in_tree[pages]]] = True
        self.used[pages] = False
        self.set_in_tree(pages, False)
        self.num_free += int(times.sum())
        return not len(twice)

    def set_in_tree(self, pages: Array, value: bool) -> None:
        """The pages must be distinct."""
        self.num_in_tree += int(np.count_nonzero(self.in_tree[pages] != value)) * (1 if value else -1)
        self.in_tree[pages] = value

    def corrupt(self, pages: Array) -> None:
        self.excused[pages], self.is_corrupt = UNTIL_FLUSH, True

    def doubt(self, pages: Array) -> None:
        """Notes pages that may have no owner by the end of the batch."""
        self._doubtful.append(pages)

    def ownerless(self) -> Array:
        """Gives the doubted pages that are in use and have no owner, and forgets the doubts."""
        pages: Array = np.concatenate([*self._doubtful, np.empty(0, np.int64)])
        self._doubtful.clear()
        return pages.compress(self.used[pages] & ~self.in_tree[pages] & (self.named[pages] == 0))

    def unreported(self, pages: Array) -> list[int]:
        return sorted(set(pages[self.excused[pages] == 0].tolist())) if len(pages) else []

    def report_each(self, rule: Rule, pages: Array, text: str, by_loser: bool = False) -> None:
        """Makes a finding for each request that took some of the pages, or with `by_loser` that freed them."""
        groups: defaultdict[str | None, list[int]] = defaultdict(list)
        for page in self.unreported(pages):
            loser = self.lost[page].request if by_loser and self.lost[page] else None
            groups[loser or self.taker[page]].append(page)
        for request, group in groups.items():
            self.report(rule, np.array(group), text, request)

    def report(
        self,
        rule: Rule,
        pages: Array,
        text: str,
        request: str | None,
        lost: Moment | None = None,
        trace: bytes | None = None,
    ) -> None:
        """Makes one finding of the pages that are in none yet. In `text`, `{}` stands for "page 3 is" or the like."""
        if not (listed := self.unreported(pages)):
            return
        first, shown = listed[0], ", ".join(map(str, listed[:MOST_PAGES]))
        more = f" and {len(listed) - MOST_PAGES} more" if len(listed) > MOST_PAGES else ""
        subject = f"{self._noun} {shown} is" if len(listed) == 1 else f"{self._noun}s {shown}{more} are"
        took = self.took[first] and msgspec.structs.replace(self.took[first], request=self.taker[first])
        self.excused[listed] = UNTIL_REUSE
        message, lost = text.replace("{}", subject, 1), lost or self.lost[first]
        if rule is rules.LEAK and took and lost and lost.step < took.step:  # That was the page's earlier use.
            lost = None
        self._journal.report(rule, request, message, trace, pages=listed[:MOST_PAGES], took=took, lost=lost)
