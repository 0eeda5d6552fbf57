"""allocator.token and allocator.paged: one pool each."""

from typing import ClassVar

import torch
from torch import Tensor

from kvconform.contract.configs import AllocatorConfig
from kvconform.contract.pools import KvPool
from kvconform.optimized.allocators.base import ExtendingAllocator, drain
from kvconform.optimized.allocators.batch import Batch
from kvconform.optimized.allocators.counted import CountingAllocator, Held
from kvconform.optimized.allocators.free_pages import FreePages
from kvconform.optimized.checks import check, check_unique
from kvconform.optimized.kernels import Kernels


class _PlainAllocator(CountingAllocator):
    _paged: ClassVar[bool]

    def __init__(
        self, config: AllocatorConfig, kernels: Kernels, device: torch.device, kvcache: KvPool | None = None
    ) -> None:
        super().__init__(config, kernels, device, kvcache)
        self._pages = FreePages(config, config.size, config.page_size, self._paged, kernels, device)
        self._held_slots = Held()
        self._held_segments: list[Tensor] = []

    def clear(self) -> None:
        self.copies.flush()
        self._pages.reset()
        self._held_slots, self._held_segments, self._grouping = Held(), [], False

    def available_size(self) -> int:
        return len(self._pages) * self.page_size

    def alloc(self, need_size: int) -> Tensor | None:
        num_pages, rest = divmod(need_size, self.page_size)
        check(num_pages >= 0 and rest == 0, "need_size is not a whole number of pages")
        return self._pages.take(num_pages)

    def free_lists(self) -> list[tuple[list[int], list[int]]]:
        return [self._pages.lists()]

    def merge_and_sort_free(self) -> None:
        self._pages.merge()

    def _free(self, slots: Tensor) -> None:
        if self._grouping:
            self._held_slots.append(slots.clone() if self._paged else self.firsts_of(slots))
        else:
            self._pages.release(slots)

    def free_firsts(self, firsts: Tensor, in_row_order: bool) -> None:
        if not self._grouping:
            self._pages.queue(firsts, in_row_order)
        elif in_row_order and self._paged:
            self._held_segments.append(firsts)
        else:
            self._held_slots.append_firsts(firsts)

    def settle(self) -> None:
        self._pages.settle()

    def _apply_held_frees(self) -> None:
        for slots, are_firsts in self._held_slots.drain():
            self._pages.release(slots, are_firsts)
        for firsts in drain(self._held_segments):
            self._pages.release_pages(firsts // self.page_size)

    def _held(self) -> list[Tensor]:
        return self._held_slots + self._held_segments

    def _check_free(self, slots: Tensor) -> None:
        check_unique(slots, "slot")
        self._pages.check_allocated(slots, self._held())


class TokenAllocator(_PlainAllocator):
    _paged = False


class PagedAllocator(_PlainAllocator, ExtendingAllocator):
    _paged = True

    def alloc_extend(
        self,
        prefix_lens: Tensor,
        prefix_lens_cpu: Tensor,
        seq_lens: Tensor,
        seq_lens_cpu: Tensor,
        last_loc: Tensor,
        extend_num_tokens: int,
        num_new_pages: int | None = None,
    ) -> Tensor | None:
        batch = self._read_extend(prefix_lens, prefix_lens_cpu, seq_lens, seq_lens_cpu, last_loc, extend_num_tokens)
        check(num_new_pages in (None, batch.num_pages), "num_new_pages is not what the lengths need")
        return self._grow(batch, last_loc)

    def check_rows(self, batch: Batch, last_loc: Tensor) -> None:
        self._pages.check_rows(batch, last_loc, self._held())

    def grow(self, batch: Batch, last_loc: Tensor) -> Tensor | None:
        return self._pages.grow(batch, last_loc)

    def grow_peers(self, batch: Batch, last_loc: Tensor, mapping: Tensor) -> Tensor | None:
        """Grows rows whose last slots are another pool's. `mapping` leads from those slots to this pool's."""
        return self._pages.grow(batch, last_loc, mapping)

    def free_pages_ascending(self, pages: Tensor) -> None:
        """Frees distinct pages as a `free` outside any group would, but with no wait for the device."""
        self._pages.release_pages(pages)

    def _free_segment(self, slots: Tensor, start_pos: int) -> None:
        if self._grouping:
            self._held_segments.append(self.firsts_of(slots, start_pos))
        else:
            self._pages.release_segment(slots, start_pos)


CLASSES = {"allocator.token": TokenAllocator, "allocator.paged": PagedAllocator}
