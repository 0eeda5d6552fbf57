"""A host pool's free slots."""

import threading

import numpy as np
import torch
from torch import Tensor

from kvconform.contract import IllegalCallError
from kvconform.optimized.checks import check, check_vectors


class HostSlots:
    """A circular queue and a flag per slot, so a call costs what it names. Servers also call it from I/O threads."""

    def __init__(self, size: int, page_size: int) -> None:
        self.size, self.page_size = size, page_size
        self._lock = threading.Lock()
        self.clear()

    def clear(self) -> None:
        with self._lock:
            self._queue = np.arange(self.size, dtype=np.int64)
            self._in_use = np.zeros(self.size, dtype=np.bool_)
            self._head, self._num_free = 0, self.size

    def available_size(self) -> int:
        return self._num_free

    def alloc(self, need_size: int) -> Tensor | None:
        if need_size < 0 or need_size % self.page_size:
            raise IllegalCallError(f"need_size {need_size} is not a count of slots in pages of {self.page_size}")
        with self._lock:
            if need_size > self._num_free:
                return None
            slots = self._queue.take(np.arange(self._head, self._head + need_size), mode="wrap")
            self._in_use[slots] = True
            self._head = (self._head + need_size) % self.size
            self._num_free -= need_size
        return torch.from_numpy(slots)

    def free(self, indices: Tensor) -> int:
        check_vectors(indices)
        slots = indices.cpu().numpy()
        if len(slots) == 0:
            return 0
        ordered = np.sort(slots)
        check(ordered[0] >= 0 and ordered[-1] < self.size, f"a host slot is not in [0, {self.size})")
        with self._lock:
            for wrong in (ordered[1:][ordered[1:] == ordered[:-1]], slots[~self._in_use[slots]]):
                if len(wrong):
                    raise IllegalCallError(f"host slot {wrong[0]} is freed twice")
            self._in_use[slots] = False
            tail = self._head + self._num_free
            self._queue.put(np.arange(tail, tail + len(slots)), slots, mode="wrap")
            self._num_free += len(slots)
        return len(slots)
