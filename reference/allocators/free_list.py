"""The free pages of one pool."""

from collections import deque
from collections.abc import Iterable

from kvconform.contract import IllegalCallError


class FreeList:
    """Pages are taken from the front of `ready`.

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
        """The estimate alone decides on a merge, so a call may merge and still be refused."""
        if self.need_sort and estimate > len(self.ready):
            self.merge()
        if count > len(self.ready):
            return None
        pages = [self.ready.popleft() for _ in range(count)]
        self.in_use.update(pages)
        return pages

    def merge(self) -> None:
        if self.released:
            self.ready = deque(sorted([*self.ready, *self.released]))
            self.released = []

    def require_in_use(self, slots: Iterable[int], page_size: int) -> None:
        for slot in slots:
            if slot // page_size not in self.in_use:
                raise IllegalCallError(f"slot {slot} is not allocated: it is free, or outside the pool")

    def retire(self, pages: Iterable[int]) -> None:
        """The caller has given these pages up. They are free once they are put back."""
        self.in_use.difference_update(pages)

    def put_front(self, pages: list[int]) -> None:
        if self.need_sort:
            self.released += pages
        else:
            self.ready.extendleft(reversed(pages))

    def put_back(self, pages: list[int]) -> None:
        if self.need_sort:
            self.released += pages
        else:
            self.ready.extend(pages)
