"""The base classes of the allocators."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from kvconform.contract.allocators import Segment
from kvconform.contract.configs import AllocatorConfig
from kvconform.contract.pools import KvPool
from kvconform.reference.allocators import preconditions
from kvconform.reference.allocators.free_list import FreeList
from kvconform.reference.allocators.rows import Growth, cut_shared_pages, read_decode, read_extend
from kvconform.reference.indices import as_tensor


class Allocator(ABC):
    """An allocator hands out pages of slots. This class has the segments and free groups that all kinds share.

    Rules: allocator.sizes.
    """

    def __init__(self, config: AllocatorConfig, kvcache: KvPool | None = None) -> None:
        self.size = self.size_full = config.size
        self.page_size = config.page_size
        self.need_sort = config.need_sort
        self.device = torch.device("cpu")
        self._kvcache = kvcache
        self.free_rule = getattr(config, "free_rule", None)
        self.last_slot = (config.size // self.page_size + 1) * self.page_size - 1
        self.in_group = False

    @abstractmethod
    def available_size(self) -> int: ...

    @abstractmethod
    def check_free(self, slots: list[int]) -> None:
        """Raises IllegalCallError unless a `free` of these slots is legal now.

        A subclass names its precondition here.
        """

    @abstractmethod
    def free(self, free_index: Tensor) -> None: ...

    @abstractmethod
    def _apply_held_frees(self) -> None:
        """Makes the pages that frees have collected available. Outside a group, each free ends with this."""

    def free_segment(self, free_index: Tensor, *, start_pos: int) -> None:
        """Frees the piece of a row that starts at position `start_pos`. Rules: allocator.segments."""
        self.free_segments([(free_index, start_pos)])

    def free_segments(self, segments: Iterable[Segment]) -> None:
        """Frees pieces of one row, one piece after the other. Rules: allocator.segments."""
        pieces = self._pieces(segments)
        preconditions.free_segments(self, pieces)
        for piece, _ in pieces:
            self._free_piece(piece)

    def _pieces(self, segments: Iterable[Segment]) -> list[Segment]:
        """Reads the segments of a call, and cuts them so that no page is in two of them."""
        segments = list(segments)
        preconditions.segments(self, segments)
        return cut_shared_pages(segments, self.page_size)

    def _free_piece(self, piece: Tensor) -> None:
        """Frees one piece of a row. A subclass overrides this if it orders a segment's pages in its own way."""
        self.free(piece)

    def free_group_begin(self) -> None:
        """Opens a group, which holds freed pages back. Rules: allocator.group."""
        preconditions.free_group_begin(self)
        self.in_group = True

    def free_group_end(self) -> None:
        """Makes the held pages available, and closes the group if one is open. Rules: allocator.group."""
        self._apply_held_frees()
        self.in_group = False

    def debug_print(self) -> str:
        """Gives one line of free sizes for a log."""
        return f"available_size={self.available_size()}"

    def get_kvcache(self) -> KvPool | None:
        """Gives the KV pool that this allocator was built with, or None."""
        return self._kvcache

    def get_cpu_copy(self, indices: Tensor) -> Any:
        """Takes a snapshot of these slots in the KV pool. Rules: pool.backup."""
        return self._pool().get_cpu_copy(indices)

    def load_cpu_copy(self, kv_cache_cpu: Any, indices: Tensor) -> None:
        """Writes a snapshot to these slots in the KV pool. Rules: pool.backup."""
        self._pool().load_cpu_copy(kv_cache_cpu, indices)

    def translate_kv_indices_for_transfer(self, kv_indices: Tensor) -> Tensor:
        """Gives each slot's place in the KV buffers, which here is the slot itself. Rules: transfer.pages."""
        return kv_indices

    def _pool(self) -> KvPool:
        preconditions.cpu_copy(self)
        assert self._kvcache is not None
        return self._kvcache


class ExtendingAllocator(Allocator):
    """An allocator that grows rows. It reads a batch's tensors once, and works on a list of `Growth`."""

    @abstractmethod
    def extend(self, batch: list[Growth]) -> Tensor | None: ...

    @abstractmethod
    def decode(self, batch: list[Growth]) -> Tensor | None: ...

    def alloc_extend(
        self,
        prefix_lens: Tensor,
        prefix_lens_cpu: Tensor,
        seq_lens: Tensor,
        seq_lens_cpu: Tensor,
        last_loc: Tensor,
        extend_num_tokens: int,
    ) -> Tensor | None:
        """Grows each row from its prefix length to its sequence length. Rules: allocator.extend."""
        batch = read_extend(prefix_lens, prefix_lens_cpu, seq_lens, seq_lens_cpu, last_loc, extend_num_tokens)
        return self.extend(batch)

    def alloc_decode(self, seq_lens: Tensor, seq_lens_cpu: Tensor, last_loc: Tensor) -> Tensor | None:
        """Grows each row by one slot. Rules: allocator.decode."""
        return self.decode(read_decode(seq_lens, seq_lens_cpu, last_loc))


class PlainAllocator(Allocator):
    """An allocator of one pool with one free list. Its subclasses differ in where freed pages go."""

    check_free = preconditions.plain_free

    def __init__(self, config: AllocatorConfig, kvcache: KvPool | None = None) -> None:
        super().__init__(config, kvcache)
        self.clear()

    def clear(self) -> None:
        """Frees every page, in ascending order, and drops an open group. Rules: allocator.clear."""
        self.pages = FreeList(self.size // self.page_size, self.need_sort)
        self.in_group = False
        self._held: list[int] = []

    def available_size(self) -> int:
        """Counts the slots of the free pages, without those that a group holds. Rules: allocator.conserved."""
        return len(self.pages) * self.page_size

    def alloc(self, need_size: int) -> Tensor | None:
        """Gives every slot of the next free pages, or None. Rules: allocator.alloc, allocator.refusal."""
        page_size = self.page_size
        preconditions.alloc(need_size, page_size)
        pages = self.pages.take(need_size // page_size, estimate=need_size // page_size)
        if pages is None:
            return None
        return as_tensor(page * page_size + offset for page in pages for offset in range(page_size))

    def free_lists(self) -> list[tuple[list[int], list[int]]]:
        """Gives copies of the ready and the released pages, for a recording to start from."""
        return [(list(self.pages.ready), list(self.pages.released))]

    def merge_and_sort_free(self) -> None:
        """Makes the released pages ready. Rules: allocator.merge."""
        self.pages.merge()
