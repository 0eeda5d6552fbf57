"""Copies out of released rows, put off so that a whole batch of them takes a few launches."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from kvconform.optimized.kernels import Kernels


class LateCopies:
    """The kernel `first_slots`, whose results may stay unwritten until `flush`.

    A release copies parts of its row for the tree and for the free group. The row then keeps its cells until the table
    hands it out again, so one launch can read all rows of the batch. Whoever reads a result must flush first.
    """

    def __init__(self, kernels: Kernels) -> None:
        self._copy = kernels.first_slots
        self._postpones = False
        self._sources: dict[Tensor, Tensor] = {}
        """For each unwritten result, this has the view that it will copy."""

    @contextmanager
    def postponed(self) -> Iterator[None]:
        """Puts off the copies that are asked for inside. Their sources must not change before the next flush."""
        self._postpones = True
        try:
            yield
        except BaseException:  # The row has not been released, and so may change.
            self.flush()
            raise
        finally:
            self._postpones = False

    def first_slots(self, row: Tensor, start: int, end: int, page_size: int) -> Tensor:
        if not self._postpones:
            self.flush()
            return self._copy(row, start, end, page_size)
        source = self._sources.get(row, row)[start:end:page_size]
        self._sources[result := source.new_empty(source.shape, dtype=torch.int64)] = source
        return result

    def flush(self) -> None:
        if not self._sources:
            return
        due, self._sources = self._sources, {}
        for dtype in (torch.int32, torch.int64):  # `cat` copies one by one if the dtypes differ.
            if results := [result for result, source in due.items() if source.dtype is dtype]:
                joined = torch.cat([due[result] for result in results])
                sizes = [result.numel() for result in results]
                torch.split_with_sizes_copy(self._copy(joined, 0, sum(sizes), 1), sizes, out=results)
