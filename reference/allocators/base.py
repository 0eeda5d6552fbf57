"""What all allocators do alike."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from kvconform.contract import IllegalCallError
from kvconform.contract.allocators import Segment
from kvconform.contract.configs import AllocatorConfig
from kvconform.contract.pools import KvPool
from kvconform.reference.allocators.free_list import FreeList
from kvconform.reference.allocators.rows import Growth, cut_shared_pages, read_decode, read_extend
from kvconform.reference.indices import as_list, as_tensor, require, require_distinct


class Allocator(ABC):
    def __init__(self, config: AllocatorConfig, kvcache: KvPool | None = None) -> None:
        self.size = self.size_full = config.size
        self.page_size = config.page_size
        self.need_sort = config.need_sort
        self.device = torch.device("cpu")
        self._kvcache = kvcache
        self._page_starts = getattr(config, "free_rule", None) == "page_start"
        self._in_group = False

    @abstractmethod
    def available_size(self) -> int: ...

    @abstractmethod
    def check_free(self, slots: list[int]) -> None:
        """Raises unless one `free` of these slots is legal now."""

    @abstractmethod
    def free(self, free_index: Tensor) -> None: ...

    @abstractmethod
    def _apply_held_frees(self) -> None: ...

    def free_segment(self, free_index: Tensor, *, start_pos: int) -> None:
        self.free_segments([(free_index, start_pos)])

    def free_segments(self, segments: Iterable[Segment]) -> None:
        pieces = [indices for indices, _ in self._cut(segments)]
        self.check_free([slot for piece in pieces for slot in as_list(piece)])
        for piece in pieces:
            self._free_piece(piece)

    def _cut(self, segments: Iterable[Segment]) -> list[Segment]:
        segments = list(segments)
        for indices, start_pos in segments if self._page_starts else ():
            require(not len(indices) or start_pos % self.page_size == 0, f"position {start_pos} is inside a page")
        return cut_shared_pages(segments, self.page_size)

    def _free_piece(self, piece: Tensor) -> None:
        self.free(piece)

    def free_group_begin(self) -> None:
        require(not self._in_group, "a free group is already open")
        self._in_group = True

    def free_group_end(self) -> None:
        self._apply_held_frees()
        self._in_group = False

    def debug_print(self) -> str:
        return f"available_size={self.available_size()}"

    def get_kvcache(self) -> KvPool | None:
        return self._kvcache

    def get_cpu_copy(self, indices: Tensor) -> Any:
        return self._pool().get_cpu_copy(indices)

    def load_cpu_copy(self, kv_cache_cpu: Any, indices: Tensor) -> None:
        self._pool().load_cpu_copy(kv_cache_cpu, indices)

    def _pool(self) -> KvPool:
        if self._kvcache is None:
            raise IllegalCallError("this allocator was built without a kvcache")
        return self._kvcache


class ExtendingAllocator(Allocator):
    """Reads a batch from its tensors. One allocator hands a batch to another as a list."""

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
        batch = read_extend(prefix_lens, prefix_lens_cpu, seq_lens, seq_lens_cpu, last_loc, extend_num_tokens)
        return self.extend(batch)

    def alloc_decode(self, seq_lens: Tensor, seq_lens_cpu: Tensor, last_loc: Tensor) -> Tensor | None:
        return self.decode(read_decode(seq_lens, seq_lens_cpu, last_loc))


class PlainAllocator(Allocator):
    """One pool with one free list. Its kinds differ in where freed pages go."""

    def __init__(self, config: AllocatorConfig, kvcache: KvPool | None = None) -> None:
        super().__init__(config, kvcache)
        self.clear()

    def clear(self) -> None:
        self.pages = FreeList(self.size // self.page_size, self.need_sort)
        self._in_group = False
        self._held: list[int] = []

    def available_size(self) -> int:
        return len(self.pages) * self.page_size

    def alloc(self, need_size: int) -> Tensor | None:
        page_size = self.page_size
        require(need_size >= 0, f"need_size {need_size} is negative")
        require(need_size % page_size == 0, f"need_size {need_size} is not a multiple of {page_size}")
        pages = self.pages.take(need_size // page_size, estimate=need_size // page_size)
        if pages is None:
            return None
        return as_tensor(page * page_size + offset for page in pages for offset in range(page_size))

    def free_lists(self) -> list[tuple[list[int], list[int]]]:
        return [(list(self.pages.ready), list(self.pages.released))]

    def merge_and_sort_free(self) -> None:
        self.pages.merge()

    def check_free(self, slots: list[int]) -> None:
        require_distinct(slots, "slot")
        self.pages.require_in_use(slots, self.page_size)
