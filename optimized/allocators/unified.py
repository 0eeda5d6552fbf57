"""allocator.unified_swa: two sides of one buffer, with their page tables kept on the host and copied to the device.

How many pages a free unbinds or moves depends on which pages they are, so every free must wait for the device. It waits
once, to read its slots. No allocation and no flush waits at all.
"""

from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import Tensor

from kvconform.contract.allocators import Segment
from kvconform.contract.allocators.unified import UnifiedSwaConfig
from kvconform.contract.pools import BufferInfos, KvPool
from kvconform.optimized.allocators.base import ExtendingAllocator
from kvconform.optimized.allocators.batch import Batch, check_last_slots
from kvconform.optimized.allocators.unified_queue import PageQueue, Pages
from kvconform.optimized.allocators.unified_side import Side
from kvconform.optimized.checks import check, check_none, check_range, check_unique, check_vectors
from kvconform.optimized.device import upload
from kvconform.optimized.kernels import Kernels, Ring
from kvconform.optimized.kernels.cpu.pages import distinct


class UnifiedSwaAllocator(ExtendingAllocator):
    def __init__(
        self, config: UnifiedSwaConfig, kernels: Kernels, device: torch.device, kvcache: KvPool | None = None
    ) -> None:
        super().__init__(config, device, kvcache)
        self.size, self.size_swa = min(config.size, config.size_swa), config.size_swa
        self._lazy, self._kernels = config.lazy_compaction, kernels
        self._may_move: Callable[[], bool] = lambda: True
        self._window_rows = self.page_size * 2 * config.swa_layers
        full_slot, window_slot = config.full_layers * config.layer_bytes, config.swa_layers * config.layer_bytes
        size = config.size * full_slot + config.size_swa * window_slot
        self.buffer = torch.zeros(size, dtype=torch.uint8, device=device)
        full_page, window_page = full_slot * self.page_size, window_slot * self.page_size
        padding = max(full_page, window_page)
        self._host_tables = np.empty((2, size // full_page + 1), dtype=np.int64)
        self._tables = torch.empty(self._host_tables.shape, dtype=torch.int64, device=device)
        self.full_v2p_page_table, self.swa_v2p_page_table = self._tables
        self._full = Side(self.buffer, full_page, padding, False, self._host_tables[0], kernels)
        self._window = Side(self.buffer, window_page, padding, True, self._host_tables[1], kernels)
        self._virtual = PageQueue(self._full.stop)
        self._num_slots = self._full.stop * self.page_size
        self._offsets = torch.arange(self.page_size, device=device)
        self.clear()

    def clear(self) -> None:
        self._full.reset()
        self._window.reset()
        self._virtual.reset()
        self._virtual.push(np.arange(self._full.first, self._full.stop))
        self._host_tables[:, 0], self._host_tables[:, 1:] = 0, -1
        self._tables.fill_(-1)[:, 0].zero_()
        self._held_both: list[Tensor] = []
        self._held_full: list[Tensor] = []
        self._held_segments: list[Tensor] = []
        self._grouping = False

    def available_size(self) -> int:
        """Counts the slots that fit in the gap and the holes, for each side alone and for both together."""
        full, window, gap = self._full, self._window, self._gap()
        hole_bytes = len(full.holes) * full.page_bytes + len(window.holes) * window.page_bytes
        together = (gap + hole_bytes) // (full.page_bytes + window.page_bytes)
        return min(together, self._reach(full, gap), self._reach(window, gap)) * self.page_size

    def full_available_size(self) -> int:
        return self._side_available(self._full, self._window, self.size_full)

    def swa_available_size(self) -> int:
        return self._side_available(self._window, self._full, self.size_swa)

    def _side_available(self, side: Side, other: Side, size: int) -> int:
        reach = self._reach(side, self._gap() + len(other.holes) * other.page_bytes * self._may_move())
        return min(size - side.num_bound * self.page_size, reach * self.page_size)

    def _reach(self, side: Side, free_bytes: int) -> int:
        return min(len(side.holes) + free_bytes // side.page_bytes, side.num_unbound)

    def _gap(self) -> int:
        full, window = self._full, self._window
        return max(0, (full.stop - full.span) * full.page_bytes - (window.first + window.span) * window.page_bytes)

    def debug_print(self) -> str:
        sides = f"full_available_size={self.full_available_size()} swa_available_size={self.swa_available_size()}"
        return f"{super().debug_print()} {sides}"

    def flush_opportunistic(self) -> int:
        return self._compact(urgent=False)

    def _compact(self, urgent: bool) -> int:
        moved = [side.flush(urgent) for side in (self._full, self._window) if len(side.holes) and self._may_move()]
        return len(self._publish(*moved)) if moved else 0

    def _publish(self, *changed: Pages) -> Tensor:
        """Brings these virtual pages' entries to the device in one upload, and gives the pages there."""
        pages = np.concatenate(changed)
        if len(pages) == 0:
            return self._offsets[:0]
        update = upload(np.concatenate([pages[None], self._host_tables.take(pages, axis=1)]), self.device)
        self._tables.index_copy_(1, on_device := update[0], update[1:])
        return on_device

    def alloc(self, need_size: int) -> Tensor | None:
        num_pages, rest = divmod(need_size, self.page_size)
        check(num_pages >= 0 and rest == 0, "need_size is not a whole number of pages")
        pages = self._bind(num_pages)
        return None if pages is None else torch.add(self._offsets, pages[:, None], alpha=self.page_size).view(-1)

    def check_rows(self, batch: Batch, last_loc: Tensor) -> None:
        self._check_allocated(check_last_slots(batch, last_loc, self.page_size, self._num_slots))

    def grow(self, batch: Batch, last_loc: Tensor) -> Tensor | None:
        if batch.num_tokens == 0:
            return self._offsets.new_empty(0)
        pages = self._bind(batch.num_pages) if batch.num_pages else self._offsets  # A ring is never empty.
        return None if pages is None else batch.launch(self._kernels, Ring(pages, 0, self.page_size), last_loc, None)

    def _bind(self, num_pages: int) -> Tensor | None:
        if num_pages * self.page_size > self.available_size():
            self._compact(urgent=True)
            if num_pages * self.page_size > self.available_size():
                return None
        pages = self._virtual.pop(num_pages)
        self._full.bind(pages)
        self._window.bind(pages)
        return self._publish(pages)

    def _free(self, slots: Tensor) -> None:
        self._free_or_hold(slots, self._held_both, in_row_order=False)

    def _free_segment(self, slots: Tensor, start_pos: int) -> None:
        if self.page_size == 1:
            self._free(slots)
        else:
            self._free_or_hold(self._one_per_page(slots, start_pos), self._held_segments, in_row_order=True)

    def free_full(self, free_index: Tensor) -> None:
        check_vectors(free_index)
        self._free_full([free_index])

    def free_full_segments(self, segments: Iterable[Segment]) -> None:
        self._free_full([slots for slots, _ in self._pieces(segments)])

    def _free_full(self, pieces: list[Tensor]) -> None:
        if self._debug and pieces:
            slots = torch.cat(pieces)
            self._check_free(slots)
            check_none(self.swa_v2p_page_table[slots // self.page_size] > 0, slots, "slot {} still has a window page")
        for slots in pieces:
            self._free_or_hold(slots, self._held_full, in_row_order=False)

    def _free_or_hold(self, slots: Tensor, held: list[Tensor], in_row_order: bool) -> None:
        if self._grouping:
            held.append(slots.clone())
        elif len(slots):
            self._release(self._pages_of(slots, in_row_order))

    def _apply_held_frees(self) -> None:
        for held in (self._held_both, self._held_full, self._held_segments):
            if held:
                self._release(self._pages_of(torch.cat(held), in_row_order=held is self._held_segments))
                held.clear()

    def _release(self, pages: Pages) -> None:
        check((self._full.table[pages] > 0).all(), "a page is freed that is not allocated")
        self._virtual.push(pages)
        self._publish(pages, self._unbind_window(pages), self._full.unbind(pages, self._lazy))

    def free_swa(self, free_index: Tensor, *, start_pos: int | None = None) -> None:
        check_vectors(free_index)
        if len(free_index) == 0:
            return
        if self._debug:
            check_range(free_index, 0, self._num_slots, "slot")
            check_unique(free_index[free_index > 0], "slot")
            if start_pos is not None:
                self._check_row([(free_index, start_pos)])
        slots = free_index if start_pos is None else self._one_per_page(free_index, start_pos)
        pages = self._pages_of(slots, in_row_order=start_pos is not None)
        self._publish(pages, self._unbind_window(pages))

    def _unbind_window(self, pages: Pages) -> Pages:
        return self._window.unbind(pages[self._window.table[pages] > 0], self._lazy)

    def _one_per_page(self, slots: Tensor, start_pos: int) -> Tensor:
        room = -start_pos % self.page_size
        return torch.cat([slots[:1], slots[room :: self.page_size]]) if room else slots[:: self.page_size]

    def _pages_of(self, slots: Tensor, in_row_order: bool) -> Pages:
        pages = slots.cpu().numpy().astype(np.int64, copy=False) >> (self.page_size.bit_length() - 1)
        return pages if in_row_order or (self._lazy and self.page_size == 1) else distinct(pages)

    def transfer_swa_pages(self, kept: Tensor, incoming: Tensor) -> None:
        check_vectors(kept, incoming)
        check(len(kept) % self.page_size == 0, "the slots are not whole pages")
        slots = torch.cat([kept, incoming])
        if self._debug and len(slots):
            self._check_row([(slots, 0)])
            self._check_free(slots)
        takers, givers = np.split(self._pages_of(slots[:: self.page_size], in_row_order=True), 2)
        table = self._window.table
        check((table[givers] > 0).all(), "an incoming page has no window page")
        check((table[takers] < 0).all(), "a kept page has a window page already")
        self._window.assign(takers, table[givers])
        table[givers] = -1
        self._publish(takers, givers)

    def translate_kv_loc(self, loc: Tensor) -> Tensor:
        return self._translate(self.full_v2p_page_table, loc, self.page_size)

    def translate_loc_from_full_to_swa(self, kv_indices: Tensor) -> Tensor:
        return self._translate(self.swa_v2p_page_table, kv_indices, self._window_rows)

    def translate_kv_indices_for_transfer(self, kv_indices: Tensor) -> Tensor:
        return self._translate(self.full_v2p_page_table, kv_indices, self.page_size)

    def translate_swa_indices_for_transfer(self, kv_indices: Tensor) -> Tensor:
        return self._translate(self.swa_v2p_page_table, kv_indices, self.page_size)

    def get_contiguous_buf_infos(self) -> BufferInfos:
        return [self.buffer.data_ptr()], [self.buffer.nbytes], [self._full.page_bytes]

    def get_state_buf_infos(self) -> BufferInfos:
        return [self.buffer.data_ptr()], [self.buffer.nbytes], [self._window.page_bytes]

    def set_disagg_move_gate(self, gate: Callable[[], bool]) -> None:
        check(self._lazy, "a move gate needs lazy_compaction")
        self._may_move = gate

    def _translate(self, table: Tensor, slots: Tensor, rows_per_page: int) -> Tensor:
        """Looks the slots up in a page table. An unbound page is -1, so its rows are negative and clamp to 0."""
        if self._debug:
            check_range(slots, -1, self._num_slots, "slot")
        pages = table[slots >> (self.page_size.bit_length() - 1)]
        return torch.add(slots & (self.page_size - 1), pages, alpha=rows_per_page).clamp_(min=0)

    def _check_free(self, slots: Tensor) -> None:
        check_unique(slots, "slot")
        self._check_allocated(slots)

    def _check_allocated(self, slots: Tensor) -> None:
        check_range(slots, 0, self._num_slots, "slot")
        pages = slots // self.page_size
        held = torch.cat([pages[:0], *self._held_both, *self._held_full, *self._held_segments]) // self.page_size
        check_none((self.full_v2p_page_table[pages] <= 0) | torch.isin(pages, held), slots, "slot {} is already free")


CLASSES = {"allocator.unified_swa": UnifiedSwaAllocator}
