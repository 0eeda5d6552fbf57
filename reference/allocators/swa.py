"""allocator.swa: a full pool, a sliding-window pool, and the mapping from one to the other."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from kvconform.contract import IllegalCallError, PagedConfig, SwaConfig, TokenConfig
from kvconform.contract.allocators import MappedPool, Segment
from kvconform.contract.pools import KvPool
from kvconform.reference.allocators.base import ExtendingAllocator, PlainAllocator
from kvconform.reference.allocators.paged import PagedAllocator
from kvconform.reference.allocators.rows import Growth, pages_for, read_extend
from kvconform.reference.allocators.token import TokenAllocator
from kvconform.reference.indices import (
    as_list,
    as_tensor,
    require,
    require_distinct,
    require_same_length,
    require_within,
)


class SwaAllocator(ExtendingAllocator):
    group_holds_peers = True

    def __init__(self, config: SwaConfig, kvcache: KvPool | None = None) -> None:
        super().__init__(config, kvcache)
        self.size_swa = config.size_swa
        self.size = min(self.size_full, self.size_swa)
        self.merge_rule = config.merge_rule
        self.full = self._new_pool(self.size_full)
        self.window = self._new_pool(self.size_swa)
        self._last_slot = (self.size_full // self.page_size + 1) * self.page_size - 1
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
        self.full.clear()
        self.window.clear()
        self.full_to_swa_index_mapping[:-1] = 0
        self.full_to_swa_index_mapping[-1] = -1
        self._in_group = False
        self._held_free: list[int] = []
        self._held_peers: list[int] = []
        self._held_full: list[int] = []
        self._held_segments: list[int] = []
        self._held_segment_peers: list[int] = []

    def full_available_size(self) -> int:
        return self.full.available_size()

    def swa_available_size(self) -> int:
        return self.window.available_size()

    def available_size(self) -> int:
        return min(self.full_available_size(), self.swa_available_size())

    def free_lists(self) -> list[tuple[list[int], list[int]]]:
        return self.full.free_lists() + self.window.free_lists()

    def debug_print(self) -> str:
        return f"full_available_size={self.full_available_size()} swa_available_size={self.swa_available_size()}"

    # Allocation. Both pools are checked for room before either is called, so a refusal never merges.

    def alloc(self, need_size: int) -> Tensor | None:
        require(self.page_size == 1, "alloc needs page size 1; use alloc_extend")
        if need_size > self.available_size():
            return None
        return self._pair(self.full.alloc(need_size), self.window.alloc(need_size))

    def extend(self, batch: list[Growth]) -> Tensor | None:
        return self._grow_both(batch, PagedAllocator.extend)

    def decode(self, batch: list[Growth]) -> Tensor | None:
        return self._grow_both(batch, PagedAllocator.decode)

    def _grow_both(
        self, batch: list[Growth], grow: Callable[[PagedAllocator, list[Growth]], Tensor | None]
    ) -> Tensor | None:
        self.check_rows(batch)
        full, window = self._paged_pools()
        if full.pages_needed(batch) * self.page_size > self.available_size():
            return None
        window_batch = [self._in_window(request) for request in batch]
        return self._pair(grow(full, batch), grow(window, window_batch))

    def check_rows(self, batch: list[Growth]) -> None:
        """Raises unless each row can grow in both pools."""
        self._check_full_rows(batch)
        _, window = self._paged_pools()
        window.check_rows([self._in_window(request) for request in batch])

    def _in_window(self, request: Growth) -> Growth:
        """The same growth, as the window pool sees it. A row that ends with a whole page needs no peer."""
        if request.prefix_len % self.page_size == 0:
            return request._replace(last_loc=-1)
        peer = int(self.full_to_swa_index_mapping[request.last_loc])
        require(peer > 0, f"last_loc {request.last_loc} is in a partly filled page that has no window page")
        return request._replace(last_loc=peer)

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
        batch = read_extend(prefix_lens, prefix_lens_cpu, seq_lens, seq_lens_cpu, last_loc, extend_num_tokens)
        self._check_full_rows(batch)
        full, window = self._paged_pools()
        require(len(batch) == 1, f"a tail allocation takes one request, not {len(batch)}")
        require_within([swa_tail_len], 0, extend_num_tokens, "swa_tail_len")
        tail_start = batch[0].seq_len - swa_tail_len
        require(
            swa_tail_len == 0 or tail_start % self.page_size == 0,
            f"the tail starts at position {tail_start}, inside a page",
        )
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

    def _paged_pools(self) -> tuple[PagedAllocator, PagedAllocator]:
        if not isinstance(self.full, PagedAllocator) or not isinstance(self.window, PagedAllocator):
            raise IllegalCallError("extend and decode need a page size above 1; use alloc")
        return self.full, self.window

    def _check_full_rows(self, batch: list[Growth]) -> None:
        full, _ = self._paged_pools()
        full.check_rows(batch)
        self._require_owned([request.last_loc for request in batch if request.prefix_len % self.page_size])

    def _pair(self, slots: Tensor | None, peers: Tensor | None) -> Tensor | None:
        assert slots is not None
        assert peers is not None
        self.full_to_swa_index_mapping[slots] = peers
        return slots

    # Release

    def free(self, free_index: Tensor) -> None:
        """Unless the rule is `page_start`, a group holds the call whole, so the mapping stays until it ends."""
        slots = as_list(free_index)
        self.check_free(slots)
        if self._page_starts:
            self.free_swa(free_index)
            self.free_full(free_index)
        elif self._in_group:
            self._held_free += slots
        else:
            self.full.free(free_index)
            self.window.free(as_tensor(self._unmap(slots)))

    def free_swa(self, free_index: Tensor) -> None:
        """Even in a group it unmaps at once, so a later remap cannot change which peers are freed."""
        slots = as_list(free_index)
        require_within(slots, 0, self._last_slot, "slot")
        require_distinct([slot for slot in slots if slot > 0], "slot")
        self._check_peers(slots)
        if self._page_starts and self.page_size == 1:
            self._require_peers(slots)
        peers = self._unmap(slots)
        if self._in_group and self.group_holds_peers:
            self._held_peers += peers
        else:
            self.window.free(as_tensor(peers))

    def free_full(self, free_index: Tensor) -> None:
        slots = as_list(free_index)
        self._check_free_full(slots)
        if self._in_group:
            self._held_full += slots
        else:
            self.full.free(free_index)

    def free_segments(self, segments: Iterable[Segment]) -> None:
        segments = list(segments)
        if self._page_starts:
            first_slots = [slot for piece, _ in self._cut(segments) for slot in as_list(piece)[:: self.page_size]]
            self._require_owned(first_slots)
            self._require_peers(first_slots)
        super().free_segments(segments)

    def free_full_segments(self, segments: Iterable[Segment]) -> None:
        pieces = [indices for indices, _ in self._cut(segments)]
        self._check_free_full([slot for piece in pieces for slot in as_list(piece)])
        for piece in pieces:
            self._free_piece(piece, self.free_full)

    def _free_piece(self, piece: Tensor, plain_free: Callable[[Tensor], None] | None = None) -> None:
        """By the rule `page_start`, a paged pool gets a piece as a segment, and so keeps its row order."""
        if not self._page_starts or self.page_size == 1:
            (plain_free or self.free)(piece)
            return
        self._held_segments += as_list(piece)
        self._held_segment_peers += self._unmap(as_list(piece))
        if not self._in_group:
            self._apply_held_frees()

    def _apply_held_frees(self) -> None:
        self._check_peers(self._held_free)
        self.full.free(as_tensor(self._held_free))
        self.window.free(as_tensor(self._unmap(self._held_free)))
        self.window.free_segment(self._whole_pages(self._held_segment_peers), start_pos=0)
        self.window.free(as_tensor(self._held_peers))
        self.full.free(as_tensor(self._held_full))
        self.full.free_segment(self._whole_pages(self._held_segments), start_pos=0)
        self._held_segments, self._held_segment_peers = [], []
        self._held_free, self._held_peers, self._held_full = [], [], []

    def _whole_pages(self, slots: list[int]) -> Tensor:
        pages = dict.fromkeys(slot // self.page_size for slot in slots)
        return as_tensor(page * self.page_size + offset for page in pages for offset in range(self.page_size))

    def _peers(self, slots: list[int]) -> list[int]:
        return [peer for peer in as_list(self.full_to_swa_index_mapping[self._whole_pages(slots)]) if peer > 0]

    def _unmap(self, slots: list[int]) -> list[int]:
        peers = self._peers(slots)
        self.full_to_swa_index_mapping[self._whole_pages(slots)] = 0
        return peers

    # The mapping

    def translate_loc_from_full_to_swa(self, kv_indices: Tensor) -> Tensor:
        require_within(as_list(kv_indices), -1, self._last_slot, "slot")
        return self.full_to_swa_index_mapping[kv_indices]

    def set_full_to_swa_mapping(self, full_indices: Tensor, swa_indices: Tensor) -> None:
        slots, peers = as_list(full_indices), as_list(swa_indices)
        require_same_length(full_indices=slots, swa_indices=peers)
        require_distinct(slots, "slot")
        self._require_owned(slots)
        self._require_owned_peers([peer for peer in peers if peer != 0])
        self.full_to_swa_index_mapping[full_indices] = as_tensor(peers)

    def clear_full_to_swa_mapping(self, full_indices: Tensor) -> None:
        require_within(as_list(full_indices), 0, self._last_slot, "slot")
        self.full_to_swa_index_mapping[full_indices] = 0

    # Legality

    def check_free(self, slots: list[int]) -> None:
        require_distinct(slots, "slot")
        self._require_owned(slots)
        self._check_peers(slots)

    def _check_free_full(self, slots: list[int]) -> None:
        require_distinct(slots, "slot")
        self._require_owned(slots)
        if peers := self._peers(slots):
            raise IllegalCallError(f"free_full of a page that still maps to window slot {peers[0]}")

    def _check_peers(self, slots: list[int]) -> None:
        peers = self._peers(slots)
        require_distinct(peers, "window slot")
        self._require_owned_peers(peers)

    def _require_peers(self, slots: list[int]) -> None:
        for slot in slots:
            require(int(self.full_to_swa_index_mapping[slot]) > 0, f"slot {slot} has no window slot")

    def _require_owned(self, slots: list[int]) -> None:
        self._require_callers(self.full, slots, self._held_free + self._held_full + self._held_segments, "slot")

    def _require_owned_peers(self, peers: list[int]) -> None:
        self._require_callers(self.window, peers, self._held_peers + self._held_segment_peers, "window slot")

    def _require_callers(self, pool: PlainAllocator, slots: list[int], held: list[int], noun: str) -> None:
        held_pages = {slot // self.page_size for slot in held}
        for slot in slots:
            page = slot // self.page_size
            if page not in pool.pages.in_use or page in held_pages:
                raise IllegalCallError(f"{noun} {slot} is not allocated: it is free, or outside the pool")
