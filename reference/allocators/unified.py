"""allocator.unified_swa: virtual pages, each bound on a full side and on a window side.

| padding | window span -> |      gap      | <- full span |
"""

from bisect import bisect_left
from collections.abc import Callable, Iterable
from itertools import islice

import torch
from torch import Tensor

from kvconform.contract import PagedConfig
from kvconform.contract.allocators import Segment
from kvconform.contract.allocators.unified import UnifiedSwaConfig
from kvconform.contract.pools import BufferInfos, KvPool
from kvconform.reference.allocators import preconditions
from kvconform.reference.allocators.base import ExtendingAllocator
from kvconform.reference.allocators.paged import PagedAllocator
from kvconform.reference.allocators.rows import Growth, cut_shared_pages, pages_for
from kvconform.reference.allocators.unified_side import Side
from kvconform.reference.indices import as_list, as_tensor


class UnifiedSwaAllocator(ExtendingAllocator):
    """An allocator whose two sides grow toward each other in one buffer. Callers see virtual slots.

    Rules: allocator.sizes.
    """

    check_free = preconditions.unified_free

    def __init__(self, config: UnifiedSwaConfig, kvcache: KvPool | None = None) -> None:
        super().__init__(config, kvcache)
        self.size, self.size_swa = min(config.size, config.size_swa), config.size_swa
        self._lazy = config.lazy_compaction
        self._may_move: Callable[[], bool] = lambda: True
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
        # This allocator turns virtual pages into slots. Freed pages are put at the back of its list from here.
        self.virtual = PagedAllocator(PagedConfig(size=(stop - 1) * self.page_size, page_size=self.page_size))
        self.last_slot = stop * self.page_size - 1
        self.clear()

    def clear(self) -> None:
        """Unbinds every page, and drops an open group. The bytes stay. Rules: allocator.clear."""
        self.full.clear()
        self.window.clear()
        self.virtual.clear()
        for _ in range(1, self._virtual_pages.start):
            self.virtual.pages.ready.popleft()
        self.in_group = False
        self._held_free: list[int] = []
        self._held_full: list[int] = []
        self._held_segments: list[int] = []

    # Room

    def _gap_bytes(self) -> int:
        full_starts = (self._virtual_pages.stop - self.full.span) * self.full.page_bytes
        window_ends = (self.window.usable.start + self.window.span) * self.window.page_bytes
        return max(0, full_starts - window_ends)

    def _fits(self, num_pages: int) -> bool:
        """Says whether so many more pages can be bound on both sides with no flush. Rules: unified.disjoint."""
        sides = (self.full, self.window)
        in_range = all(side.growth(num_pages) <= side.room() for side in sides)
        return in_range and sum(side.growth(num_pages) * side.page_bytes for side in sides) <= self._gap_bytes()

    def available_size(self) -> int:
        """Counts the slots that could be bound on both sides with no flush. Rules: allocator.refusal."""
        counts = range(len(self._virtual_pages) + 1)
        first_too_many = bisect_left(counts, True, key=lambda num_pages: not self._fits(num_pages))
        return (first_too_many - 1) * self.page_size

    def full_available_size(self) -> int:
        """Counts the slots that the full side alone could still bind. Rules: unified.bound."""
        return self._side_available_size(self.full, self.window, self.size_full)

    def swa_available_size(self) -> int:
        """Counts the slots that the window side alone could still bind. Rules: unified.bound."""
        return self._side_available_size(self.window, self.full, self.size_swa)

    def _side_available_size(self, side: Side, other: Side, size: int) -> int:
        """A side could use its holes, the gap and the other side's holes, up to its configured `size`."""
        free_bytes = self._gap_bytes()
        if self._may_move():  # Only a flush turns the other side's holes into room.
            free_bytes += len(other.holes) * other.page_bytes
        num_pages = len(side.holes) + min(free_bytes // side.page_bytes, side.room())
        return min(size - len(side.owner) * self.page_size, num_pages * self.page_size)

    def debug_print(self) -> str:
        sides = f"full_available_size={self.full_available_size()} swa_available_size={self.swa_available_size()}"
        return f"{super().debug_print()} {sides}"

    def flush_opportunistic(self) -> int:
        """Moves pages into holes on both sides, and gives the number of moves. Rules: unified.flush."""
        return self._flush(urgent=False)

    def _flush(self, urgent: bool) -> int:
        """Flushes both sides, unless the move gate is closed. Rules: transfer.held-in-place."""
        return self.full.flush(urgent) + self.window.flush(urgent) if self._may_move() else 0

    # Allocation

    def alloc(self, need_size: int) -> Tensor | None:
        """Takes whole pages, as an extend of an empty row does. Rules: allocator.alloc."""
        preconditions.alloc(need_size, self.page_size)
        return self.extend([Growth(prefix_len=0, seq_len=need_size, last_loc=-1)])

    def decode(self, batch: list[Growth]) -> Tensor | None:
        """Grows each row by one slot, as an extend does. Rules: allocator.decode."""
        return self.extend(batch)

    def extend(self, batch: list[Growth]) -> Tensor | None:
        """Grows each row, and binds the new pages on both sides. If they do not fit, it first flushes both sides.

        Rules: allocator.extend, unified.bound.
        """
        preconditions.paged_rows(self.virtual, batch)
        num_pages = self.virtual.pages_needed(batch)
        if not self._fits(num_pages):
            self._flush(urgent=True)
        if not self._fits(num_pages):
            return None
        pages = list(islice(self.virtual.pages.ready, num_pages))
        self.full.bind(pages)
        self.window.bind(pages)
        return self.virtual.extend(batch)

    # Release

    def free(self, free_index: Tensor) -> None:
        """Frees the pages of these slots, and unbinds both of their sides. Rules: allocator.free, unified.bound."""
        self._free_pages(free_index, self._held_free)

    def _free_piece(self, piece: Tensor) -> None:
        self._free_pages(piece, self._held_free if self.page_size == 1 else self._held_segments)

    def free_full(self, free_index: Tensor) -> None:
        """Frees pages whose window side is unbound. Rules: allocator.free, unified.bound."""
        preconditions.unified_free_full(self, [(free_index, 0)])
        self._free_pages(free_index, self._held_full)

    def free_full_segments(self, segments: Iterable[Segment]) -> None:
        """Does as `free_full` for each piece of one row. Rules: allocator.segments."""
        segments = list(segments)
        preconditions.pieces_of_one_row(segments, self.page_size)
        pieces = cut_shared_pages(segments, self.page_size)
        preconditions.unified_free_full(self, pieces)
        for piece, _ in pieces:
            self.free_full(piece)

    def _free_pages(self, indices: Tensor, held: list[int]) -> None:
        """Takes the pages of these slots from the caller, and adds them to `held`, one of the three held lists."""
        preconditions.unified_free(self, as_list(indices))
        pages = self.pages_of(as_list(indices))
        self.virtual.pages.retire(pages)
        held += pages
        if not self.in_group:
            self._apply_held_frees()

    def _apply_held_frees(self) -> None:
        for pages in (self._in_free_order(self._held_free), self._in_free_order(self._held_full), self._held_segments):
            self._unbind_window(pages)
            self.full.unbind(pages)
            self.virtual.pages.put_back(pages)
        self._held_free, self._held_full, self._held_segments = [], [], []

    def free_swa(self, free_index: Tensor, *, start_pos: int | None = None) -> None:
        """Unbinds the window side of these pages at once. With `start_pos`, it does so in row order.

        Rules: unified.bound.
        """
        preconditions.unified_free_swa(self, free_index, start_pos)
        pages = self.pages_of(as_list(free_index))
        self._unbind_window(self._in_free_order(pages) if start_pos is None else pages)

    def _unbind_window(self, pages: list[int]) -> None:
        self.window.unbind([page for page in pages if self.window.is_bound(page)])

    def pages_of(self, slots: list[int]) -> list[int]:
        """Gives the pages that these slots lie in, in order of first appearance."""
        return list(dict.fromkeys(slot // self.page_size for slot in slots))

    def _in_free_order(self, pages: list[int]) -> list[int]:
        """Gives the pages in the order in which a call with no `start_pos` frees them."""
        return pages if self.page_size == 1 and self._lazy else sorted(pages)

    # The page tables

    def transfer_swa_pages(self, kept: Tensor, incoming: Tensor) -> None:
        """Gives each kept page the window page of its incoming page. Rules: unified.transfer."""
        preconditions.transfer_swa_pages(self, as_list(kept), as_list(incoming))
        for giver, taker in zip(self.pages_of(as_list(incoming)), self.pages_of(as_list(kept)), strict=True):
            self.window.hand_over(giver, taker)

    def translate_kv_loc(self, loc: Tensor) -> Tensor:
        """Gives each slot's place on the full side, or 0 if its page is unbound. Rules: unified.translate."""
        return self._translate(self.full, loc, self.page_size)

    def translate_loc_from_full_to_swa(self, kv_indices: Tensor) -> Tensor:
        """Gives each slot's place on the window side, or 0 if its page is unbound.

        A window page holds a block of K and a block of V for each layer. Kernels count rows through them all.

        Rules: unified.translate.
        """
        return self._translate(self.window, kv_indices, self.page_size * 2 * self._swa_layers)

    def _translate(self, side: Side, indices: Tensor, rows_per_page: int) -> Tensor:
        preconditions.slots_in_pool(self, as_list(indices), first=-1)
        places = [(int(side.table[slot // self.page_size]), slot % self.page_size) for slot in as_list(indices)]
        return as_tensor(page * rows_per_page + offset if page >= 0 else 0 for page, offset in places)

    # Prefill/decode transfer

    def translate_kv_indices_for_transfer(self, kv_indices: Tensor) -> Tensor:
        """Gives each virtual slot's physical slot on the full side. Rules: transfer.pages."""
        return self._translate(self.full, kv_indices, self.page_size)

    def translate_swa_indices_for_transfer(self, kv_indices: Tensor) -> Tensor:
        """Gives each virtual slot's physical slot on the window side. Unlike a kernel, a transfer counts whole pages.

        Rules: transfer.state-pages.
        """
        return self._translate(self.window, kv_indices, self.page_size)

    def get_contiguous_buf_infos(self) -> BufferInfos:
        """Describes the buffer, with a page of the full side as the item. Rules: transfer.in-bounds."""
        return [self.buffer.data_ptr()], [self.buffer.nbytes], [self.full.page_bytes]

    def get_state_buf_infos(self) -> BufferInfos:
        """Describes the buffer, with a page of the window side as the item. Rules: transfer.in-bounds."""
        return [self.buffer.data_ptr()], [self.buffer.nbytes], [self.window.page_bytes]

    def set_disagg_move_gate(self, gate: Callable[[], bool]) -> None:
        """From now on, pages move only while `gate()` is true. Rules: transfer.held-in-place."""
        preconditions.set_disagg_move_gate(self._lazy)
        self._may_move = gate


CLASSES = {"allocator.unified_swa": UnifiedSwaAllocator}
