"""allocator.swa: a full pool, a sliding-window pool, and the mapping from one to the other.

This file has what all releases share. Their frees are in swa_anywhere.py and swa_page_start.py.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from kvconform.contract import PagedConfig, SwaConfig, TokenConfig
from kvconform.contract.allocators import MappedPool, Segment
from kvconform.contract.pools import KvPool
from kvconform.reference.allocators import preconditions
from kvconform.reference.allocators.base import ExtendingAllocator, PlainAllocator
from kvconform.reference.allocators.paged import PagedAllocator
from kvconform.reference.allocators.rows import Growth, pages_for, read_extend
from kvconform.reference.allocators.token import TokenAllocator
from kvconform.reference.indices import as_list, as_tensor


class SwaAllocator(ExtendingAllocator):
    """An allocator of two pools. Callers see full slots, and a full slot's window slot is its *peer*.

    Rules: allocator.sizes.
    """

    group_holds_peers = True
    """If this is false, `free_swa` frees its window pages at once even in a group."""
    check_free = preconditions.swa_free
    check_rows = preconditions.swa_rows

    def __init__(self, config: SwaConfig, kvcache: KvPool | None = None) -> None:
        super().__init__(config, kvcache)
        self.size_swa = config.size_swa
        self.size = min(self.size_full, self.size_swa)
        self.merge_rule = config.merge_rule
        self.group_holds_peers &= config.group_holds_peers()
        self.full = self._new_pool(self.size_full)
        self.window = self._new_pool(self.size_swa)
        self.full_to_swa_index_mapping = torch.empty(self.size_full + self.page_size + 1, dtype=torch.int64)
        self.clear()
        if isinstance(kvcache, MappedPool):
            kvcache.register_mapping(self.full_to_swa_index_mapping)

    def _new_pool(self, size: int) -> PlainAllocator:
        if self.page_size == 1:
            return TokenAllocator(TokenConfig(size=size, need_sort=self.need_sort))
        return PagedAllocator(
            PagedConfig(size=size, page_size=self.page_size, need_sort=self.need_sort, merge_rule=self.merge_rule)
        )

    def clear(self) -> None:
        """Frees every page of both pools, unmaps all slots, and drops an open group. Rules: allocator.clear."""
        self.full.clear()
        self.window.clear()
        self.full_to_swa_index_mapping[:-1] = 0
        self.full_to_swa_index_mapping[-1] = -1
        self.in_group = False
        self._held_full: list[int] = []  # From `free_full`.
        self._held_peers: list[int] = []  # From `free_swa`.

    def full_available_size(self) -> int:
        """Counts the free slots of the full pool. Rules: allocator.conserved."""
        return self.full.available_size()

    def swa_available_size(self) -> int:
        """Counts the free slots of the window pool. Rules: allocator.conserved."""
        return self.window.available_size()

    def available_size(self) -> int:
        """Counts the slots that could be taken from both pools. Rules: allocator.conserved."""
        return min(self.full_available_size(), self.swa_available_size())

    def free_lists(self) -> list[tuple[list[int], list[int]]]:
        """Gives copies of the ready and the released pages of the full pool, then of the window pool."""
        return self.full.free_lists() + self.window.free_lists()

    def debug_print(self) -> str:
        return f"full_available_size={self.full_available_size()} swa_available_size={self.swa_available_size()}"

    # Allocation. Both pools are checked for room before either is called, so a refusal never merges.

    def alloc(self, need_size: int) -> Tensor | None:
        """Takes single slots from both pools, and maps them. Rules: allocator.alloc, allocator.mapping."""
        preconditions.alloc_in_two_pools(self.page_size)
        if need_size > self.available_size():
            return None
        return self._pair(self.full.alloc(need_size), self.window.alloc(need_size))

    def extend(self, batch: list[Growth]) -> Tensor | None:
        """Grows each row in both pools, and maps the new slots. Rules: allocator.extend, allocator.mapping."""
        return self._grow_both(batch, PagedAllocator.extend)

    def decode(self, batch: list[Growth]) -> Tensor | None:
        """Grows each row by one slot in both pools, and maps it. Rules: allocator.decode, allocator.mapping."""
        return self._grow_both(batch, PagedAllocator.decode)

    def _grow_both(
        self, batch: list[Growth], grow: Callable[[PagedAllocator, list[Growth]], Tensor | None]
    ) -> Tensor | None:
        preconditions.swa_rows(self, batch)
        full, window = self.paged_pools()
        if full.pages_needed(batch) * self.page_size > self.available_size():
            return None
        window_batch = [self.in_window(request) for request in batch]
        return self._pair(grow(full, batch), grow(window, window_batch))

    def in_window(self, request: Growth) -> Growth:
        """Gives a request's growth as the window pool sees it. A row that ends with a whole page needs no peer."""
        if request.prefix_len % self.page_size == 0:
            return request._replace(last_loc=-1)
        return request._replace(last_loc=int(self.full_to_swa_index_mapping[request.last_loc]))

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
        """Grows one row, and gives peers to its last `swa_tail_len` slots only. Rules: allocator.tail."""
        batch = read_extend(prefix_lens, prefix_lens_cpu, seq_lens, seq_lens_cpu, last_loc, extend_num_tokens)
        preconditions.swa_tail(self, batch, swa_tail_len)
        full, window = self.paged_pools()
        if full.pages_needed(batch) > len(full.pages):
            return None
        if pages_for(swa_tail_len, self.page_size) > len(window.pages):
            return None
        slots = full.extend(batch)
        if swa_tail_len == 0:
            return slots
        tail_peers = window.extend([Growth(prefix_len=0, seq_len=swa_tail_len, last_loc=-1)])
        assert tail_peers is not None
        no_peers = as_tensor([0] * (extend_num_tokens - swa_tail_len))
        return self._pair(slots, torch.cat([no_peers, tail_peers]))

    def paged_pools(self) -> tuple[PagedAllocator, PagedAllocator]:
        """Gives the full pool and the window pool, which are paged at every page size above 1."""
        assert isinstance(self.full, PagedAllocator)
        assert isinstance(self.window, PagedAllocator)
        return self.full, self.window

    def _pair(self, slots: Tensor | None, peers: Tensor | None) -> Tensor | None:
        """Maps new slots to new peers, and gives the slots. The caller has made sure that both pools had room."""
        assert slots is not None
        assert peers is not None
        self.full_to_swa_index_mapping[slots] = peers
        return slots

    # Release

    def free_swa(self, free_index: Tensor) -> None:
        """Frees the window pages of these slots.

        It unmaps at once even in a group, so a later change of the mapping cannot change which peers are freed.

        Rules: allocator.free, allocator.mapping.
        """
        slots = as_list(free_index)
        preconditions.free_swa(self, slots)
        peers = self._unmap(slots)
        if self.in_group and self.group_holds_peers:
            self._held_peers += peers
        else:
            self.window.free(as_tensor(peers))

    def free_swa_segment(self, free_index: Tensor, *, start_pos: int) -> None:
        """Frees the window pages of a piece of a row, in row order. Rules: allocator.segments, allocator.mapping."""
        preconditions.free_swa_segment(self, self._pieces([(free_index, start_pos)]))
        self._free_window_piece(free_index)

    def _free_window_piece(self, piece: Tensor) -> None:
        self.free_swa(piece)

    def free_full(self, free_index: Tensor) -> None:
        """Frees full pages that have no window pages. Rules: allocator.free."""
        slots = as_list(free_index)
        preconditions.free_full(self, slots)
        if self.in_group:
            self._held_full += slots
        else:
            self.full.free(free_index)

    def free_full_segments(self, segments: Iterable[Segment]) -> None:
        """Frees pieces of one row that have no window pages. Rules: allocator.segments."""
        pieces = self._pieces(segments)
        preconditions.free_full_segments(self, pieces)
        for piece, _ in pieces:
            self._free_full_piece(piece)

    def _free_full_piece(self, piece: Tensor) -> None:
        self.free_full(piece)

    @abstractmethod
    def held_slots(self) -> list[int]:
        """Gives the full slots that the open group holds. The full pool still counts their pages as in use."""

    @abstractmethod
    def held_window_slots(self) -> list[int]:
        """Gives the unmapped window slots that the open group holds."""

    def _whole_pages(self, slots: list[int]) -> Tensor:
        """Gives every slot of the pages that these slots lie in, with the pages in order of first appearance."""
        pages = dict.fromkeys(slot // self.page_size for slot in slots)
        return as_tensor(page * self.page_size + offset for page in pages for offset in range(self.page_size))

    def peers_of(self, slots: list[int]) -> list[int]:
        """Gives the peers of all mapped slots in the pages that these slots lie in."""
        return [peer for peer in as_list(self.full_to_swa_index_mapping[self._whole_pages(slots)]) if peer > 0]

    def _unmap(self, slots: list[int]) -> list[int]:
        """Unmaps the whole pages that these slots lie in, and gives the peers that they had."""
        peers = self.peers_of(slots)
        self.full_to_swa_index_mapping[self._whole_pages(slots)] = 0
        return peers

    # The mapping

    def translate_loc_from_full_to_swa(self, kv_indices: Tensor) -> Tensor:
        """Gives each slot's peer, 0 if it has none, and -1 for -1. Rules: allocator.mapping."""
        preconditions.slots_in_pool(self, as_list(kv_indices), first=-1)
        return self.full_to_swa_index_mapping[kv_indices]

    def translate_swa_indices_for_transfer(self, kv_indices: Tensor) -> Tensor:
        """Gives each slot's place in the window buffers, which is its peer. Rules: transfer.state-pages."""
        return self.translate_loc_from_full_to_swa(kv_indices)

    def set_full_to_swa_mapping(self, full_indices: Tensor, swa_indices: Tensor) -> None:
        """Maps each full slot to its window slot, and changes neither pool. Rules: allocator.mapping."""
        slots, peers = as_list(full_indices), as_list(swa_indices)
        preconditions.set_mapping(self, slots, peers)
        self.full_to_swa_index_mapping[full_indices] = as_tensor(peers)

    def clear_full_to_swa_mapping(self, full_indices: Tensor) -> None:
        """Unmaps exactly these slots, and changes neither pool. Rules: allocator.mapping."""
        preconditions.slots_in_pool(self, as_list(full_indices))
        self.full_to_swa_index_mapping[full_indices] = 0
