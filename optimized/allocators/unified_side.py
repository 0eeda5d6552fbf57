"""One side of the shared buffer."""

import numpy as np
import torch
from torch import Tensor

from kvconform.optimized.allocators.unified_queue import PageQueue, Pages
from kvconform.optimized.device import upload
from kvconform.optimized.kernels import Kernels

_FLUSH_MOVES = 4096
_BYTES_PER_LAUNCH = 1 << 28
"""A move holds its pages in scratch memory, and the pool has taken most of the device's."""
_CARRIERS = (torch.float32, torch.float16, torch.float8_e5m2)
"""The row kernels take floats, and copy them bit for bit."""


class Side:
    """The page table of one side of the buffer, and the moves that keep that side packed.

    A page's *depth* is its distance from this side's end of the buffer. The side occupies depths 0 to `span - 1`. The
    calls that move pages return the virtual pages whose entries in `table` have changed by that.
    """

    def __init__(
        self, buffer: Tensor, page_bytes: int, padding_bytes: int, grows_up: bool, table: Pages, kernels: Kernels
    ) -> None:
        self.page_bytes = page_bytes
        self.first, self.stop = -(-padding_bytes // page_bytes), len(buffer) // page_bytes
        self._origin, self._step = (self.first, 1) if grows_up else (self.stop - 1, -1)
        self.table = table
        self._owner = np.empty(self.stop, dtype=np.int64)  # Valid for bound pages only.
        self.holes = PageQueue(self.stop)
        self._kernels = kernels
        carrier = next(dtype for dtype in _CARRIERS if page_bytes % dtype.itemsize == 0)
        self._rows = buffer[: self.stop * page_bytes].view(carrier).view(1, self.stop, 1, -1)
        self.span = 0

    def reset(self) -> None:
        self.span = 0
        self.holes.reset()

    @property
    def num_bound(self) -> int:
        return self.span - len(self.holes)

    @property
    def num_unbound(self) -> int:
        return self.stop - self.first - self.num_bound

    def bind(self, virtual: Pages) -> None:
        reused = self.holes.pop(len(virtual))
        grown = self._pages(np.arange(self.span, self.span + len(virtual) - len(reused)))
        self.span += len(grown)
        self.assign(virtual, np.concatenate([reused, grown]) if len(reused) else grown[:: self._step])

    def assign(self, virtual: Pages, pages: Pages) -> None:
        self.table[virtual], self._owner[pages] = pages, virtual

    def unbind(self, virtual: Pages, lazy: bool) -> Pages:
        freed = self.table[virtual]
        self.table[virtual] = -1
        if lazy:
            self.holes.push(freed)
            return freed[:0]
        sources, targets = self._packing(np.sort(self._depths(freed)))
        self.span -= len(freed)
        return self._move(sources, targets)

    def flush(self, urgent: bool) -> Pages:
        holes = np.sort(self._depths(self.holes.pop(len(self.holes))))
        # A hole touches the gap if only holes lie between the two.
        inner = int(np.count_nonzero(holes < np.arange(self.span - len(holes), self.span)))
        self.span -= len(holes) - inner
        holes = holes[:inner]
        sources, targets = self._packing(holes)
        limit = None if urgent else _FLUSH_MOVES
        sources, targets = sources[::-1][:limit], targets[:limit]
        if urgent:
            self.span -= len(holes)
        else:
            self.holes.push(self._pages(np.concatenate([holes[len(targets) :][:: self._step], sources])))
        return self._move(sources, targets)

    def _packing(self, holes: Pages) -> tuple[Pages, Pages]:
        """Gives the bound pages past the end of a packed span, and the holes before it. All are ascending depths."""
        end = self.span - len(holes)
        inside = int(holes.searchsorted(end))
        live = np.ones(len(holes), dtype=bool)
        live[holes[inside:] - end] = False
        return live.nonzero()[0] + end, holes[:inside]

    def _move(self, source_depths: Pages, target_depths: Pages) -> Pages:
        moves = self._pages(np.array([target_depths, source_depths]))
        virtual: Pages = self._owner[moves[1]]
        self.assign(virtual, moves[0])
        count = max(1, _BYTES_PER_LAUNCH // self.page_bytes)
        for start in range(0, len(virtual), count):
            targets, sources = upload(moves[:, start : start + count], self._rows.device).unbind()
            self._kernels.move(self._rows, targets, sources)
        return virtual

    def _pages(self, depths: Pages) -> Pages:
        return self._origin + self._step * depths

    def _depths(self, pages: Pages) -> Pages:
        return (pages - self._origin) * self._step
