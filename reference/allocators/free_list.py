"""The free pages of one pool."""

from collections import deque
from collections.abc import Iterable


class FreeList:
    """The free pages of one pool, in the order in which they are handed out: from the front of `ready`.

    Without `need_sort`, freed pages rejoin `ready`. With it they wait in `released` until an allocation
    merges the two lists, so their order there never shows.
    """

    def __init__(self, num_pages: int, need_sort: bool) -> None:
        self.need_sort = need_sort
        self.ready = deque(range(1, num_pages + 1))
        self.released: list[int] = []
        self.in_use: set[int] = set()  # A page that a free group holds is in none of the three.

    def __len__(self) -> int:
        return len(self.ready) + len(self.released)

    def take(self, count: int, estimate: int) -> list[int] | None:
        """Hands out the first `count` ready pages, or gives None if there are too few.

        With `need_sort` it first merges if `estimate` exceeds the ready pages. So a call may merge and still be
        refused.

        Rules: allocator.one-owner, allocator.refusal.
        """
        if self.need_sort and estimate > len(self.ready):
            self.merge()
        if count > len(self.ready):
            return None
        pages = [self.ready.popleft() for _ in range(count)]
        self.in_use.update(pages)
        return pages

    def merge(self) -> None:
        """If any page is released, makes all free pages ready, in ascending order. Rules: allocator.merge."""
        if self.released:
            self.ready = deque(sorted([*self.ready, *self.released]))
            self.released = []

    def retire(self, pages: Iterable[int]) -> None:
        """Notes that the caller has given these pages up. They become free with `put_front` or `put_back`."""
        self.in_use.difference_update(pages)

    def put_front(self, pages: list[int]) -> None:
        """Frees the pages so that they are taken next, in the order given. Rules: allocator.free."""
        if self.need_sort:
            self.released += pages
        else:
            self.ready.extendleft(reversed(pages))

    def put_back(self, pages: list[int]) -> None:
        """Frees the pages so that they are taken last, in the order given. Rules: allocator.free."""
        if self.need_sort:
            self.released += pages
        else:
            self.ready.extend(pages)
