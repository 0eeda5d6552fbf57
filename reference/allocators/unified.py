"""allocator.unified_swa: virtual pages, each bound on a full side and on a window side.

| padding | window span -> |      gap      | <- full span |
"""

from bisect import bisect_left
from collections.abc import Iterable
from itertools import islice

import torch
from torch import Tensor

from kvconform.contract import PagedConfig
from kvconform.contract.allocators import Segment
from kvconform.contract.allocators.unified import UnifiedSwaConfig
from kvconform.contract.pools import KvPool
from kvconform.reference.allocators.base import ExtendingAllocator
from kvconform.reference.allocators.paged import PagedAllocator
from kvconform.reference.allocators.rows import Growth, cut_shared_pages, pages_for
from kvconform.reference.allocators.unified_side import Side
from kvconform.reference.indices import (
    as_list,
    as_tensor,
    require,
    require_distinct,
    require_same_length,
    require_within,
)


class UnifiedSwaAllocator(ExtendingAllocator):
    def __init__(self, config: UnifiedSwaConfig, kvcache: KvPool | None = None) -> None:
        super().__init__(config, kvcache)
        self.size, self.size_swa = min(config.size, config.size_swa), config.size_swa
        self._lazy = config.lazy_compaction
        self._swa_layers = config.swa_layers
        total_bytes = (config.size * config.full_layers + config.size_swa * config.swa_layers) * config.layer_bytes
        self.buffer = torch.zeros(total_bytes, dtype=torch.uint8)
        full_bytes = self.page_size * config.full_layers * config.layer_bytes
        window_bytes = self.page_size * config.swa_layers * config.layer_bytes

        def usable(page_bytes: int) -> range:
            """Page 0 of either side is padding, so no page may overlap the larger of the two."""
            return range(pages_for(max(full_bytes, window_bytes), page_bytes), total_bytes // page_bytes)

        self._virtual_pages = usable(full_bytes)
        stop = self._virtual_pages.stop
        self.full = Side(self.buffer, full_bytes, usable(full_bytes)[::-1], stop, self._lazy)
        self.window = Side(self.buffer, window_bytes, usable(window_bytes), stop, self._lazy)
        self.full_v2p_page_table, self.swa_v2p_page_table = self.full.table, self.window.table
        # It lays out the slots. Its free list is ours to refill.
        self._virtual = PagedAllocator(PagedConfig(size=(stop - 1) * self.page_size, page_size=self.page_size))
        self._last_slot = stop * self.page_size - 1
        self.clear()

    def clear(self) -> None:
        self.full.clear()
        self.window.clear()
        self._virtual.clear()
        for _ in range(1, self._virtual_pages.start):
            self._virtual.pages.ready.popleft()
        self._in_group = False
        self._held_free: list[int] = []
        self._held_full: list[int] = []
        self._held_segments: list[int] = []

    # Room

    def _gap_bytes(self) -> int:
        full_starts = (self._virtual_pages.stop - self.full.span) * self.full.page_bytes
        window_ends = (self.window.usable.start + self.window.span) * self.window.page_bytes
        return max(0, full_starts - window_ends)

    def _fits(self, num_pages: int) -> bool:
        sides = (self.full, self.window)
        in_range = all(side.growth(num_pages) <= side.room() for side in sides)
        return in_range and sum(side.growth(num_pages) * side.page_bytes for side in sides) <= self._gap_bytes()

    def available_size(self) -> int:
        counts = range(len(self._virtual_pages) + 1)
        first_too_many = bisect_left(counts, True, key=lambda num_pages: not self._fits(num_pages))
        return (first_too_many - 1) * self.page_size

    def full_available_size(self) -> int:
        return self._side_available_size(self.full, self.window, self.size_full)

    def swa_available_size(self) -> int:
        return self._side_available_size(self.window, self.full, self.size_swa)

    def _side_available_size(self, side: Side, other: Side, size: int) -> int:
        free_bytes = self._gap_bytes() + len(other.holes) * other.page_bytes
        num_pages = len(side.holes) + min(free_bytes // side.page_bytes, side.room())
        return min(size - len(side.owner) * self.page_size, num_pages * self.page_size)

    def debug_print(self) -> str:
        sides = f"full_available_size={self.full_available_size()} swa_available_size={self.swa_available_size()}"
        return f"{super().debug_print()} {sides}"

    def flush_opportunistic(self) -> int:
        return self.full.flush(urgent=False) + self.window.flush(urgent=False)

    # Allocation

    def alloc(self, need_size: int) -> Tensor | None:
        require(need_size >= 0, f"need_size {need_size} is negative")
        require(need_size % self.page_size == 0, f"need_size {need_size} is not a multiple of {self.page_size}")
        return self.extend([Growth(prefix_len=0, seq_len=need_size, last_loc=-1)])

    def decode(self, batch: list[Growth]) -> Tensor | None:
        return self.extend(batch)

    def extend(self, batch: list[Growth]) -> Tensor | None:
        self._virtual.check_rows(batch)
        num_pages = self._virtual.pages_needed(batch)
        if not self._fits(num_pages):
            self.full.flush(urgent=True)
            self.window.flush(urgent=True)
        if not self._fits(num_pages):
            return None
        pages = list(islice(self._virtual.pages.ready, num_pages))
        self.full.bind(pages)
        self.window.bind(pages)
        return self._virtual.extend(batch)

    # Release

    def check_free(self, slots: list[int]) -> None:
        self._virtual.check_free(slots)

    def free(self, free_index: Tensor) -> None:
        self._give_up(free_index, self._held_free)

    def _free_piece(self, piece: Tensor) -> None:
        self._give_up(piece, self._held_free if self.page_size == 1 else self._held_segments)

    def free_full(self, free_index: Tensor) -> None:
        self._check_free_full(as_list(free_index))
        self._give_up(free_index, self._held_full)

    def free_full_segments(self, segments: Iterable[Segment]) -> None:
        pieces = [indices for indices, _ in cut_shared_pages(segments, self.page_size)]
        self._check_free_full([slot for piece in pieces for slot in as_list(piece)])
        for piece in pieces:
            self.free_full(piece)

    def _check_free_full(self, slots: list[int]) -> None:
        self.check_free(slots)
        for page in self._pages_of(slots):
            require(not self.window.is_bound(page), f"free_full of page {page}, whose window side is still bound")

    def _give_up(self, indices: Tensor, held: list[int]) -> None:
        self.check_free(as_list(indices))
        pages = self._pages_of(as_list(indices))
        self._virtual.pages.retire(pages)
        held += pages
        if not self._in_group:
            self._apply_held_frees()

    def _apply_held_frees(self) -> None:
        for pages in (self._ordered(self._held_free), self._ordered(self._held_full), self._held_segments):
            self._unbind_window(pages)
            self.full.unbind(pages)
            self._virtual.pages.put_back(pages)
        self._held_free, self._held_full, self._held_segments = [], [], []

    def free_swa(self, free_index: Tensor, *, start_pos: int | None = None) -> None:
        slots = as_list(free_index)
        require_within(slots, 0, self._last_slot, "slot")
        require_distinct([slot for slot in slots if slot > 0], "slot")
        if start_pos is None:
            self._unbind_window(self._ordered(self._pages_of(slots)))
        else:
            cut_shared_pages([(free_index, start_pos)], self.page_size)  # Raises unless they are a piece of a row.
            self._unbind_window(self._pages_of(slots))

    def _unbind_window(self, pages: list[int]) -> None:
        self.window.unbind([page for page in pages if self.window.is_bound(page)])

    def _pages_of(self, slots: list[int]) -> list[int]:
        return list(dict.fromkeys(slot // self.page_size for slot in slots))

    def _ordered(self, pages: list[int]) -> list[int]:
        """The order in which a call with no `start_pos` frees them."""
        return pages if self.page_size == 1 and self._lazy else sorted(pages)

    # The page tables

    def transfer_swa_pages(self, kept: Tensor, incoming: Tensor) -> None:
        require_same_length(kept=as_list(kept), incoming=as_list(incoming))
        require(len(kept) % self.page_size == 0, f"{len(kept)} slots are not whole pages")
        cut_shared_pages([(torch.cat([kept, incoming]), 0)], self.page_size)  # Raises unless they are in row order.
        self.check_free(as_list(kept) + as_list(incoming))
        pairs = list(zip(self._pages_of(as_list(incoming)), self._pages_of(as_list(kept)), strict=True))
        for giver, taker in pairs:
            require(self.window.is_bound(giver), f"incoming page {giver} has no window page")
            require(not self.window.is_bound(taker), f"kept page {taker} has a window page already")
        for giver, taker in pairs:
            self.window.hand_over(giver, taker)

    def translate_kv_loc(self, loc: Tensor) -> Tensor:
        return self._translate(self.full, loc, self.page_size)

    def translate_loc_from_full_to_swa(self, kv_indices: Tensor) -> Tensor:
        """A window page holds a block of K and a block of V for each layer. Kernels count rows through them all."""
        return self._translate(self.window, kv_indices, self.page_size * 2 * self._swa_layers)

    def _translate(self, side: Side, indices: Tensor, rows_per_page: int) -> Tensor:
        require_within(as_list(indices), -1, self._last_slot, "slot")
        places = [(int(side.table[slot // self.page_size]), slot % self.page_size) for slot in as_list(indices)]
        return as_tensor(page * rows_per_page + offset if page >= 0 else 0 for page, offset in places)
