"""The free pages of one pool."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from kvconform.contract.configs import AllocatorConfig, ExtendingConfig
from kvconform.optimized.allocators.batch import Batch, check_last_slots
from kvconform.optimized.checks import check, check_none, check_range
from kvconform.optimized.device import upload
from kvconform.optimized.kernels import Kernels, Ring

_LONG = 1024
"""On a CPU, joining more single slots than this costs more than the calls that it saves."""


class FreePages:
    """A double-ended queue in one device tensor, so a call moves only the pages that it names.

    From `_head` on come `_ready` pages, then `_released` ones, wrapping around. The host keeps those three
    numbers, and so knows of every lack of room before a launch. Only `need_sort` pools have released pages.
    A merge sorts them, so it does not matter that they always join at the back.
    """

    def __init__(
        self, config: AllocatorConfig, size: int, page_size: int, paged: bool, kernels: Kernels, device: torch.device
    ) -> None:
        """Of `config` it reads only how to sort, as the pools of one allocator may differ in size and page size."""
        self.page_size = page_size
        self.capacity = size // page_size
        self._need_sort = config.need_sort
        self._merge_rule = config.merge_rule if isinstance(config, ExtendingConfig) else None
        self._paged = paged
        self._to_front = paged and not config.need_sort
        self._kernels = kernels
        self._ring = torch.empty(self.capacity, dtype=torch.int64, device=device)
        self._on_host = self._ring.numpy() if self._ring.is_cpu else None
        self.reset()

    def reset(self) -> None:
        torch.arange(1, self.capacity + 1, out=self._ring)
        self._head, self._ready, self._released = 0, self.capacity, 0
        self._queued: list[Tensor] = []
        self._sorts_queued = False

    def __len__(self) -> int:
        return self._ready + self._released

    def lists(self) -> tuple[list[int], list[int]]:
        """Gives the ready pages and the released ones. It waits for the device."""
        pages = self._entries().tolist()
        return pages[: self._ready], pages[self._ready :]

    def merge(self) -> None:
        if self._released:
            self._ring[: len(self)] = self._entries().sort().values
            self._head, self._ready, self._released = 0, len(self), 0

    def take(self, num_pages: int) -> Tensor | None:
        """Takes the next free pages and gives all of their slots, or gives None if there are too few."""
        start = self._claim(num_pages, num_pages)
        if start is None:
            return None
        return self._kernels.take(Ring(self._ring, start, self.page_size, self._on_host), num_pages)

    def grow(self, batch: Batch, last_loc: Tensor, mapping: Tensor | None = None) -> Tensor | None:
        start = self._claim(batch.num_pages, batch.estimate(self._merge_rule))
        if start is None:
            return None
        if batch.num_tokens == 0:
            return self._ring.new_empty(0)
        return batch.launch(self._kernels, Ring(self._ring, start, self.page_size, self._on_host), last_loc, mapping)

    def release(self, slots: Tensor, are_firsts: bool = False) -> None:
        """Frees slots in any order.

        A paged pool waits for the device to learn how many pages they are, unless each is the first of its page.
        """
        if not self._paged:
            self.release_pages(slots)
        elif are_firsts:
            self.queue(slots, in_row_order=False)
            self.settle()
        elif release_distinct := self._kernels.release_distinct:
            release_distinct(self._open, slots, self.page_size)
        else:
            self.release_pages(self._kernels.distinct_pages(slots, self.page_size))

    def release_pages(self, pages: Tensor) -> None:
        if count := pages.numel():
            self._kernels.release(self._open(count), pages, 0, count)

    def release_segment(self, slots: Tensor, start_pos: int) -> None:
        """Frees a piece of a row with no wait. It has a page every `page_size` slots, so the host can count them."""
        offset = start_pos % self.page_size
        count = (offset + slots.numel() - 1) // self.page_size + 1
        self._kernels.release(self._open(count, self.page_size), slots, offset, count)

    def queue(self, firsts: Tensor, in_row_order: bool) -> None:
        """Counts one free of the pages that these slots start. The next use of the ring must be `settle`."""
        self._count_in(firsts.numel())
        self._queued.append(firsts)
        self._sorts_queued = self._paged and not in_row_order

    def settle(self, translate: Callable[[Tensor], Tensor] | None = None) -> None:
        """Writes all queued frees to the ring. If they named another pool's slots, `translate` gives this pool's."""
        if not self._queued:
            return
        runs, self._queued = self._queued[::-1] if self._to_front else self._queued, []
        lengths, shift = [run.numel() for run in runs], self.page_size.bit_length() - 1
        if self._on_host is not None and translate is None:  # NumPy's calls cost a third of PyTorch's.
            if not self._paged and sum(lengths) > _LONG:
                self._write_one_by_one(runs, lengths)
                return
            joined = np.concatenate([run.numpy() for run in runs])
            pages = torch.from_numpy(joined >> shift if shift else joined)
        else:
            firsts = torch.cat(runs)
            pages = (firsts if translate is None else translate(firsts)) >> shift
        if self._sorts_queued:
            pages = self._sort_runs(pages, lengths)
        self._kernels.release(self._newest(count := sum(lengths)), pages, 0, count)

    def _write_one_by_one(self, runs: list[Tensor], lengths: list[int]) -> None:
        """Writes long runs of single slots to a ring on the CPU.

        A full pool has few free slots, which would travel through the whole ring. They are moved back to its start,
        where it stays in the processor's cache.
        """
        left, head, entries = sum(lengths), self._head, self._on_host
        if entries is not None and (older := len(self) - left) < head <= self.capacity - older:
            entries[:older], self._head = entries[head : head + older], 0
        for run, length in zip(runs, lengths, strict=True):
            self._kernels.release(self._newest(left), run, 0, length)
            left -= length

    def _sort_runs(self, pages: Tensor, lengths: list[int]) -> Tensor:
        """Sorts each run of pages by itself. On a device, an offset for each run lets one sort do that."""
        if self._on_host is None:
            offsets = upload(np.repeat(np.arange(len(lengths)) * (self.capacity + 1), lengths), pages.device)
            return (pages + offsets).sort().values - offsets
        rest = pages.numpy()
        for length in lengths:
            rest[:length].sort()
            rest = rest[length:]
        return pages

    def check_allocated(self, slots: Tensor, held_slots: Sequence[Tensor]) -> None:
        """Checks, for `debug`, that the caller owns these slots: their pages are neither free nor held by a group."""
        pages = slots // self.page_size
        check_range(pages, 1, self.capacity + 1, "page")
        gone = torch.cat([self._entries(), *(held // self.page_size for held in held_slots)])
        check_none(torch.isin(pages, gone), slots, "slot {} is already free")

    def check_rows(self, batch: Batch, last_loc: Tensor, held_slots: Sequence[Tensor]) -> None:
        """Checks, for `debug`, that each row of the batch can grow in this pool."""
        num_slots = (self.capacity + 1) * self.page_size
        self.check_allocated(check_last_slots(batch, last_loc, self.page_size, num_slots), held_slots)

    def _claim(self, count: int, estimate: int) -> int | None:
        """Gives the ring position of `count` pages, which are then no longer free."""
        if estimate > self._ready:
            self.merge()
        if count > self._ready:
            return None
        start = self._head
        self._head = (start + count) % self.capacity
        self._ready -= count
        return start

    def _open(self, count: int, slots_per_entry: int = 1) -> Ring:
        """Gives the place where `count` freed pages are to be written."""
        self._count_in(count)
        return self._newest(count, slots_per_entry)

    def _count_in(self, count: int) -> None:
        check(self._ready + self._released + count <= self.capacity, "more pages are freed than are allocated")
        if self._need_sort:
            self._released += count
        else:
            self._ready += count
            if self._to_front:
                self._head = (self._head - count) % self.capacity

    def _newest(self, count: int, slots_per_entry: int = 1) -> Ring:
        """Gives the place of the `count` pages that were counted in last."""
        start = self._head if self._to_front else (self._head + self._ready + self._released - count) % self.capacity
        return Ring(self._ring, start, slots_per_entry, self._on_host)

    def _entries(self) -> Tensor:
        return self._kernels.take(Ring(self._ring, self._head, 1), len(self))
