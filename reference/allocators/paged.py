"""allocator.paged: whole pages, last freed, first reused."""

from torch import Tensor

from kvconform.contract import PagedConfig
from kvconform.contract.pools import KvPool
from kvconform.reference.allocators.base import ExtendingAllocator, PlainAllocator
from kvconform.reference.allocators.rows import Growth, pages_for, read_extend
from kvconform.reference.indices import as_list, as_tensor, require, require_distinct, require_within


class PagedAllocator(PlainAllocator, ExtendingAllocator):
    def __init__(self, config: PagedConfig, kvcache: KvPool | None = None) -> None:
        super().__init__(config, kvcache)
        self.merge_rule = config.merge_rule

    def clear(self) -> None:
        super().clear()
        self._held_segments: list[int] = []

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
        batch = read_extend(prefix_lens, prefix_lens_cpu, seq_lens, seq_lens_cpu, last_loc, extend_num_tokens)
        needed = self.pages_needed(batch)
        require(num_new_pages in (None, needed), f"num_new_pages is {num_new_pages}, not {needed}")
        return self.extend(batch)

    def extend(self, batch: list[Growth]) -> Tensor | None:
        new_tokens = sum(request.seq_len - request.prefix_len for request in batch)
        if self.merge_rule == "exact":
            return self._grow(batch, estimate=self.pages_needed(batch))
        if self.merge_rule == "tokens_per_request":
            return self._grow(batch, estimate=len(batch) * pages_for(new_tokens, self.page_size))
        return self._grow(batch, estimate=new_tokens // self.page_size + len(batch) + 1)

    def decode(self, batch: list[Growth]) -> Tensor | None:
        return self._grow(batch, estimate=self.pages_needed(batch) if self.merge_rule == "exact" else len(batch))

    def pages_needed(self, batch: list[Growth]) -> int:
        return sum(request.num_new_pages(self.page_size) for request in batch)

    def _grow(self, batch: list[Growth], estimate: int) -> Tensor | None:
        self.check_rows(batch)
        pages = self.pages.take(self.pages_needed(batch), estimate)
        if pages is None:
            return None
        new_pages = iter(pages)
        slots = []
        for prefix_len, seq_len, slot in batch:
            for position in range(prefix_len, seq_len):
                opens_page = position % self.page_size == 0
                slot = next(new_pages) * self.page_size if opens_page else slot + 1
                slots.append(slot)
        return as_tensor(slots)

    def check_rows(self, batch: list[Growth]) -> None:
        """Raises unless each `last_loc` can end a row of its length."""
        page_size = self.page_size
        last_slot = (self.size // page_size + 1) * page_size - 1
        continued = []
        for prefix_len, seq_len, last_loc in batch:
            require_within([last_loc], -1, last_slot, "last_loc")
            require(
                (last_loc + 1) % page_size == prefix_len % page_size,
                f"last_loc {last_loc} cannot end a row of {prefix_len} tokens at page size {page_size}",
            )
            if prefix_len % page_size:
                self.pages.require_in_use([last_loc], page_size)
                if seq_len > prefix_len:
                    continued.append(last_loc // page_size)
        require_distinct(continued, "partly filled page")

    def free(self, free_index: Tensor) -> None:
        """The pages go to the front, in ascending order."""
        self._held += self._retire(free_index)
        if not self._in_group:
            self._apply_held_frees()

    def _free_piece(self, piece: Tensor) -> None:
        """A segment's pages go to the front, in row order."""
        self._held_segments += self._retire(piece)
        if not self._in_group:
            self._apply_held_frees()

    def _apply_held_frees(self) -> None:
        self.pages.put_front(sorted(self._held))
        self.pages.put_front(self._held_segments)
        self._held, self._held_segments = [], []

    def _retire(self, indices: Tensor) -> list[int]:
        slots = as_list(indices)
        self.check_free(slots)
        pages = list(dict.fromkeys(slot // self.page_size for slot in slots))
        self.pages.retire(pages)
        return pages
