"""One side of the shared buffer: which physical page each virtual page has."""

import torch
from torch import Tensor

MAX_MOVES = 4096
UNBOUND = -1


class Side:
    """The page table of one side, with the part of the buffer that the side occupies.

    Its *span* is the first `span` pages of `usable`, which runs from this side's end of the buffer to the gap. Each
    page of the span is bound or is a hole. Only a lazy side has holes between calls.
    """

    def __init__(self, buffer: Tensor, page_bytes: int, usable: range, num_virtual_pages: int, lazy: bool) -> None:
        self._buffer = buffer
        self.page_bytes = page_bytes
        self.usable = usable
        self._lazy = lazy
        self.table = torch.empty(num_virtual_pages + 1, dtype=torch.int64)
        self.clear()

    def clear(self) -> None:
        """Unbinds every page. Rules: allocator.clear."""
        self.span = 0
        self.holes: list[int] = []
        self.owner: dict[int, int] = {}  # From physical page to virtual page.
        self.table[:] = UNBOUND
        self.table[0] = 0

    def is_bound(self, virtual_page: int) -> bool:
        return int(self.table[virtual_page]) > 0

    def growth(self, num_pages: int) -> int:
        """Says how far the span must grow to bind so many more pages."""
        return max(0, num_pages - len(self.holes))

    def room(self) -> int:
        """Says how far the span could grow if the other side were not there."""
        return len(self.usable) - self.span

    def bind(self, virtual_pages: list[int]) -> None:
        """Binds the pages to holes first, and then to pages by which the span grows.

        If a hole was used, the grown pages are taken toward the gap. If not, they are taken in ascending order.

        Rules: unified.placement.
        """
        reused, self.holes = self.holes[: len(virtual_pages)], self.holes[len(virtual_pages) :]
        grown = list(self.usable[self.span :][: len(virtual_pages) - len(reused)])
        self.span += len(grown)
        for virtual_page, page in zip(virtual_pages, reused + grown if reused else sorted(grown), strict=True):
            self._bind(virtual_page, page)

    def unbind(self, virtual_pages: list[int]) -> None:
        """Unbinds the pages. A lazy side keeps holes, and an eager one fills them with the pages nearest the gap.

        Rules: unified.placement, unified.packed.
        """
        freed = [self._unbind(virtual_page) for virtual_page in virtual_pages]
        if self._lazy:
            self.holes += freed
            return
        given_up = self.usable[self.span - len(freed) : self.span]
        self.span -= len(freed)
        left_outside = sorted(page for page in given_up if page in self.owner)
        freed_inside = sorted(page for page in freed if page not in given_up)
        for source, target in zip(left_outside, freed_inside, strict=True):
            self._move(source, target)

    def hand_over(self, giver: int, taker: int) -> None:
        """Binds the physical page of the virtual page `giver` to the virtual page `taker`. Rules: unified.transfer."""
        self._bind(taker, self._unbind(giver))

    def flush(self, urgent: bool) -> int:
        """Moves the pages nearest the gap into the holes farthest from it, and gives the number of moves.

        An urgent flush has no limit on its moves, and gives the vacated pages back to the gap.

        Rules: unified.flush, unified.placement.
        """
        depth = self.usable.index
        holes = sorted(self.holes, key=depth)  # The farthest from the gap comes first.
        while holes and depth(holes[-1]) == self.span - 1:
            holes.pop()
            self.span -= 1
        live = sorted(self.owner, key=depth, reverse=True)  # The nearest to the gap comes first.
        vacated: list[int] = []
        for page, hole in zip(live, holes, strict=False):
            if depth(hole) > depth(page) or (len(vacated) == MAX_MOVES and not urgent):
                break
            self._move(page, hole)
            vacated.append(page)
        self.holes = sorted(holes[len(vacated) :]) + vacated
        if urgent:
            self.span -= len(self.holes)
            self.holes = []
        return len(vacated)

    def _move(self, source: int, target: int) -> None:
        """Copies a physical page's bytes to another, and binds its virtual page there. Rules: unified.bytes."""
        self._bytes(target)[:] = self._bytes(source)
        virtual_page = self.owner[source]
        self._unbind(virtual_page)
        self._bind(virtual_page, target)

    def _bytes(self, page: int) -> Tensor:
        return self._buffer[page * self.page_bytes : (page + 1) * self.page_bytes]

    def _bind(self, virtual_page: int, page: int) -> None:
        self.table[virtual_page] = page
        self.owner[page] = virtual_page

    def _unbind(self, virtual_page: int) -> int:
        page = int(self.table[virtual_page])
        self.table[virtual_page] = UNBOUND
        del self.owner[page]
        return page
