"""allocator.swa: two sets of free pages and the mapping between them."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from kvconform.contract import SwaConfig
from kvconform.contract.allocators import MappedPool, Segment
from kvconform.contract.pools import KvPool
from kvconform.optimized.allocators.base import ExtendingAllocator, drain
from kvconform.optimized.allocators.batch import Batch, Extend
from kvconform.optimized.allocators.counted import CountingAllocator, Held
from kvconform.optimized.allocators.free_pages import FreePages
from kvconform.optimized.checks import check, check_none, check_range, check_unique, check_vectors
from kvconform.optimized.device import zero_at
from kvconform.optimized.kernels import Kernels


class SwaAllocator(CountingAllocator, ExtendingAllocator):
    _group_holds_peers = True

    def __init__(
        self, config: SwaConfig, kernels: Kernels, device: torch.device, kvcache: KvPool | None = None
    ) -> None:
        super().__init__(config, kernels, device, kvcache)
        page_size = config.page_size
        self._group_holds_peers &= config.group_holds_peers()
        self.size, self.size_swa = min(config.size, config.size_swa), config.size_swa
        self._full = FreePages(config, config.size, page_size, page_size > 1, kernels, device)
        self._window = FreePages(config, config.size_swa, page_size, page_size > 1, kernels, device)
        self.full_to_swa_index_mapping = torch.zeros(config.size + page_size + 1, dtype=torch.int64, device=device)
        self.full_to_swa_index_mapping[-1:].fill_(-1)
        self._num_slots = (self._full.capacity + 1) * page_size
        self._peers_by_page = self.full_to_swa_index_mapping[: self._num_slots].view(-1, page_size)
        self._start_afresh()
        if isinstance(kvcache, MappedPool):
            kvcache.register_mapping(self.full_to_swa_index_mapping)

    def clear(self) -> None:
        self.copies.flush()
        self._full.reset()
        self._window.reset()
        self._peers_by_page.zero_()
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._grouping = False
        self._held_both, self._held_peers, self._held_full = Held(), Held(), Held()
        self._held_mapped: list[Tensor] = []
        """Those of the firsts in `_held_both` whose pages have peers."""
        self._held_segments: list[Tensor] = []
        self._held_segment_peers: list[Tensor] = []
        self._unmapping: list[Tensor] = []
        """The firsts whose peers the next `settle` gives to the open group."""
        self._unmaps_in_row_order = False
        self.mapping_was_edited = False
        """A caller has taken peers away itself, so a request's lengths may no longer say which pages have them."""

    def full_available_size(self) -> int:
        return len(self._full) * self.page_size

    def swa_available_size(self) -> int:
        return len(self._window) * self.page_size

    def available_size(self) -> int:
        return min(len(self._full), len(self._window)) * self.page_size

    def free_lists(self) -> list[tuple[list[int], list[int]]]:
        return [self._full.lists(), self._window.lists()]

    def debug_print(self) -> str:
        return f"full_available_size={self.full_available_size()} swa_available_size={self.swa_available_size()}"

    def alloc(self, need_size: int) -> Tensor | None:
        check(self.page_size == 1, "alloc is for page size 1")
        check(need_size >= 0, "need_size is negative")
        if not self._fits(need_size, need_size):
            return None
        return self._map(self._full.take(need_size), self._window.take(need_size))

    def alloc_extend_swa_tail(
        self,
        prefix_lens: Tensor,
        prefix_lens_cpu: Tensor,
        seq_lens: Tensor,
        seq_lens_cpu: Tensor,
        last_loc: Tensor,
        extend_num_tokens: int,
        swa_tail_len: int,
    ) -> Tensor | None:
        batch = self._read_extend(prefix_lens, prefix_lens_cpu, seq_lens, seq_lens_cpu, last_loc, extend_num_tokens)
        self._check_full_rows(batch, last_loc)
        head_len = extend_num_tokens - swa_tail_len
        check(len(last_loc) == 1, "a tail allocation is for one request")
        check(head_len >= 0 and swa_tail_len >= 0, "the tail is not within the new tokens")
        check(not swa_tail_len or (batch.prefix_lens[0] + head_len) % self.page_size == 0, "the tail splits a page")
        tail = Extend(np.array([0]), np.array([swa_tail_len]), self.page_size)
        if not self._fits(batch.num_pages, tail.num_pages):
            return None
        slots = self._full.grow(batch, last_loc)
        self.mapping_was_edited |= head_len > 0
        if swa_tail_len:
            peers = self._window.grow(tail, last_loc)  # An empty row: last_loc is not used.
            assert peers is not None
            self._map(slots, torch.nn.functional.pad(peers, (head_len, 0)))
        return slots

    def check_rows(self, batch: Batch, last_loc: Tensor) -> None:
        self._check_full_rows(batch, last_loc)
        continues = torch.from_numpy(batch.prefix_lens % self.page_size > 0).to(self.device)
        peers = torch.where(continues, self.full_to_swa_index_mapping[last_loc], -1)
        self._window.check_rows(batch, peers, self._held_in_window())

    def grow(self, batch: Batch, last_loc: Tensor) -> Tensor | None:
        check(self.page_size > 1, "extend and decode are for page sizes above 1")
        mapping = self.full_to_swa_index_mapping
        if not self._fits(batch.num_pages, batch.num_pages):
            return None
        return self._map(self._full.grow(batch, last_loc), self._window.grow(batch, last_loc, mapping))

    def _fits(self, full_pages: int, window_pages: int) -> bool:
        return full_pages <= len(self._full) and window_pages <= len(self._window)

    def _map(self, slots: Tensor | None, peers: Tensor | None) -> Tensor:
        assert slots is not None
        assert peers is not None
        self.full_to_swa_index_mapping.scatter_(0, slots, peers)
        return slots

    def _free(self, slots: Tensor) -> None:
        if self._page_start_rule:
            self.free_swa(slots)
            self._free_full([slots])
        elif self._grouping:
            self._held_both.append(slots.clone())
        else:
            self._release_both(slots)

    def free_segments(self, segments: Iterable[Segment]) -> None:
        if self._page_start_rule and self._debug:
            segments = self._pieces(segments)
            for slots, _ in segments:
                self._check_full(slots)
                self._check_mapped(slots[:: self.page_size])
        super().free_segments(segments)

    def _free_segment(self, slots: Tensor, start_pos: int) -> None:
        if self._page_start_rule and self.page_size > 1:  # Each page has a peer, so the host can count both.
            self.free_firsts(self.firsts_of(slots), in_row_order=True)
            self.settle()
        else:
            self._free(slots)

    def free_firsts(self, firsts: Tensor, in_row_order: bool, num_dead: int = 0) -> None:
        """The first `num_dead` pages have no peers, and each of the others has one."""
        mapped = firsts[num_dead:] if num_dead else firsts
        in_row_order &= self._page_start_rule
        if self._grouping and not self._page_start_rule:
            self._held_both.append_firsts(firsts)
            self._held_mapped.append(mapped)
            return
        if mapped.numel():
            self.free_swa_firsts(mapped, in_row_order)
        self.free_full_firsts(firsts, in_row_order)

    def free_swa_firsts(self, firsts: Tensor, in_row_order: bool) -> None:
        """Frees the peers of these pages as `free_swa` or `free_swa_segment` would. Each page must have one."""
        in_row_order &= self.page_size > 1
        self.copies.flush()
        if self._grouping and (in_row_order or self._group_holds_peers):
            self._unmapping.append(firsts)
            self._unmaps_in_row_order = in_row_order
        else:
            self._window.queue(firsts, in_row_order)

    def free_full_firsts(self, firsts: Tensor, in_row_order: bool) -> None:
        """Frees these pages as `free_full` or `free_full_segments` would."""
        in_row_order &= self._page_start_rule and self.page_size > 1
        if not self._grouping:
            self._full.queue(firsts, in_row_order)
        elif in_row_order:
            self._held_segments.append(firsts)
        else:
            self._held_full.append_firsts(firsts)

    def settle(self) -> None:
        self._full.settle()
        self._window.settle(self._take_peers)
        for firsts in drain(self._unmapping):
            hold = self._held_segment_peers.append if self._unmaps_in_row_order else self._held_peers.append_firsts
            hold(self._take_peers(firsts))

    def _take_peers(self, firsts: Tensor) -> Tensor:
        """Unmaps these pages, and gives the firsts of their peers."""
        peers = self.full_to_swa_index_mapping.index_select(0, firsts)
        zero_at(self._peers_by_page, 0, firsts // self.page_size)
        return peers

    def move_peers(self, kept: Tensor, incoming: Tensor) -> None:
        """Gives the peers of `incoming` to `kept`. The caller then frees `incoming`."""
        self._map(kept, self.full_to_swa_index_mapping[incoming])
        zero_at(self.full_to_swa_index_mapping, 0, incoming)

    def free_swa_segment(self, free_index: Tensor, *, start_pos: int) -> None:
        check(self._page_start_rule, "free_swa_segment needs the free_rule page_start")
        for slots, _ in self._pieces([(free_index, start_pos)]):
            if self._debug:
                self._check_free(slots)
                self._check_mapped(slots[:: self.page_size])
            self.free_swa_firsts(self.firsts_of(slots), in_row_order=True)
            self.settle()

    def free_swa(self, free_index: Tensor) -> None:
        check_vectors(free_index)
        if self._debug:
            check_range(free_index, 0, self._num_slots, "slot")
            check_unique(free_index[free_index > 0], "slot")
            self._check_peers(free_index)
            if self._page_start_rule and self.page_size == 1:
                self._check_mapped(free_index)
        peers = self._unmap(self._pages_of(free_index))
        self.mapping_was_edited = True
        if self._grouping and self._group_holds_peers:
            self._held_peers.append(peers)
        else:
            self._window.release(peers)

    def free_full(self, free_index: Tensor) -> None:
        check_vectors(free_index)
        self._free_full([free_index])

    def free_full_segments(self, segments: Iterable[Segment]) -> None:
        self._free_full([slots for slots, _ in self._pieces(segments)], self._page_start_rule and self.page_size > 1)

    def _free_full(self, pieces: list[Tensor], in_row_order: bool = False) -> None:
        if self._debug and pieces:
            slots = torch.cat(pieces)
            self._check_full(slots)
            mapped = self._peers_by_page[slots // self.page_size].any(dim=1)
            check_none(mapped, slots, "the page of slot {} still has window slots")
        for slots in pieces:
            if self._grouping and in_row_order:
                self._held_segments.append(self.firsts_of(slots))
            elif self._grouping:
                self._held_full.append(slots.clone())
            elif in_row_order:
                self._full.release_segment(slots, 0)
            else:
                self._full.release(slots)

    def _apply_held_frees(self) -> None:
        if self._debug and self._held_both:
            self._check_peers(torch.cat(self._held_both))
        mapped, self._held_mapped = self._held_mapped, []
        for slots, are_firsts in self._held_both.drain():
            if are_firsts and not self.mapping_was_edited:
                self._full.release(slots, are_firsts)
                if (firsts := torch.cat(mapped)).numel():
                    self._window.release(self._take_peers(firsts), are_firsts)
            else:
                self._release_both(slots)
        for firsts in drain(self._held_segment_peers):
            self._window.release_pages(firsts // self.page_size)
        for peers, are_firsts in self._held_peers.drain():
            self._window.release(peers, are_firsts)
        for slots, are_firsts in self._held_full.drain():
            self._full.release(slots, are_firsts)
        for firsts in drain(self._held_segments):
            self._full.release_pages(firsts // self.page_size)

    def _held_in_full(self) -> list[Tensor]:
        return self._held_both + self._held_full + self._held_segments

    def _held_in_window(self) -> list[Tensor]:
        return self._held_peers + self._held_segment_peers

    def _release_both(self, slots: Tensor) -> None:
        pages = self._pages_of(slots)
        self._full.release_pages(pages)
        self._window.release(self._unmap(pages))

    def _pages_of(self, slots: Tensor) -> Tensor:
        return slots.long() if self.page_size == 1 else self._kernels.distinct_pages(slots, self.page_size)

    def _unmap(self, pages: Tensor) -> Tensor:
        return self._kernels.unmap(self._peers_by_page, pages)

    def translate_loc_from_full_to_swa(self, kv_indices: Tensor) -> Tensor:
        if self._debug:
            check_range(kv_indices, -1, self._num_slots, "slot")
        return self.full_to_swa_index_mapping[kv_indices]

    def translate_swa_indices_for_transfer(self, kv_indices: Tensor) -> Tensor:
        return self.translate_loc_from_full_to_swa(kv_indices)

    def set_full_to_swa_mapping(self, full_indices: Tensor, swa_indices: Tensor) -> None:
        check_vectors(full_indices, swa_indices)
        if self._debug:
            self._check_full(full_indices)
            self._window.check_allocated(swa_indices[swa_indices != 0], self._held_in_window())
        self._map(full_indices.long(), swa_indices.long())
        self.mapping_was_edited = True

    def clear_full_to_swa_mapping(self, full_indices: Tensor) -> None:
        if self._debug:
            check_range(full_indices, 0, self._num_slots, "slot")
        zero_at(self.full_to_swa_index_mapping, 0, full_indices)
        self.mapping_was_edited = True

    def _check_full_rows(self, batch: Batch, last_loc: Tensor) -> None:
        check(self.page_size > 1, "extend and decode are for page sizes above 1")
        if self._debug:
            self._full.check_rows(batch, last_loc, self._held_in_full())

    def _check_free(self, slots: Tensor) -> None:
        self._check_full(slots)
        self._check_peers(slots)

    def _check_full(self, slots: Tensor) -> None:
        check_unique(slots, "slot")
        self._full.check_allocated(slots, self._held_in_full())

    def _check_mapped(self, slots: Tensor) -> None:
        check_none(self.full_to_swa_index_mapping[slots] == 0, slots, "slot {} has no window slot")

    def _check_peers(self, slots: Tensor) -> None:
        peers = self._peers_by_page[self._pages_of(slots)]
        check_unique(peers[peers > 0], "window slot")
        self._window.check_allocated(peers[peers > 0], self._held_in_window())


CLASSES = {"allocator.swa": SwaAllocator}
