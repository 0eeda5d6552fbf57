"""A first-in, first-out list of pages on the host."""

import numpy as np
from numpy.typing import NDArray

Pages = NDArray[np.int64]


class PageQueue:
    """A ring in one array, so a call moves only the pages that it names."""

    def __init__(self, capacity: int) -> None:
        self._ring = np.empty(capacity, dtype=np.int64)
        self.reset()

    def reset(self) -> None:
        self._head = self._count = 0

    def __len__(self) -> int:
        return self._count

    def pop(self, count: int) -> Pages:
        """Takes the first `count` pages, or all if there are fewer."""
        count = min(count, self._count)
        pages = self._ring.take(np.arange(self._head, self._head + count), mode="wrap")
        self._head, self._count = (self._head + count) % len(self._ring), self._count - count
        return pages

    def push(self, pages: Pages) -> None:
        tail = self._head + self._count
        self._ring.put(np.arange(tail, tail + len(pages)), pages, mode="wrap")
        self._count += len(pages)
