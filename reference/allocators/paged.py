"""allocator.paged: whole pages, last freed, first reused."""

from torch import Tensor

from kvconform.contract import PagedConfig
from kvconform.contract.pools import KvPool
from kvconform.reference.allocators import preconditions
from kvconform.reference.allocators.base import ExtendingAllocator, PlainAllocator
from kvconform.reference.allocators.merge_rules import MERGE_RULES
from kvconform.reference.allocators.rows import Growth, read_extend
from kvconform.reference.indices import as_list, as_tensor


class PagedAllocator(PlainAllocator, ExtendingAllocator):
    """An allocator of whole pages, which reuses the most recently freed pages first."""

    check_rows = preconditions.paged_rows

    def __init__(self, config: PagedConfig, kvcache: KvPool | None = None) -> None:
        super().__init__(config, kvcache)
        self._estimate = MERGE_RULES[config.merge_rule or "tokens"]

    def clear(self) -> None:
        """Frees every page, in ascending order, and drops an open group. Rules: allocator.clear."""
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
        """Grows each row to its sequence length. `num_new_pages` changes nothing. Rules: allocator.extend."""
        batch = read_extend(prefix_lens, prefix_lens_cpu, seq_lens, seq_lens_cpu, last_loc, extend_num_tokens)
        preconditions.page_count(num_new_pages, self.pages_needed(batch))
        return self.extend(batch)

    def extend(self, batch: list[Growth]) -> Tensor | None:
        """Grows each row of a batch, or none. Rules: allocator.extend."""
        return self._grow(batch, self._estimate.extend(batch, self.page_size))

    def decode(self, batch: list[Growth]) -> Tensor | None:
        """Does as `extend`, except that `merge_rule` has another estimate for a decode. Rules: allocator.decode."""
        return self._grow(batch, self._estimate.decode(batch, self.page_size))

    def pages_needed(self, batch: list[Growth]) -> int:
        """Counts the new pages that the batch would take."""
        return sum(request.num_new_pages(self.page_size) for request in batch)

    def _grow(self, batch: list[Growth], estimate: int) -> Tensor | None:
        """Gives each new position the slot after the one before it, or a new page at a page edge.

        Rules: allocator.contiguous.
        """
        preconditions.paged_rows(self, batch)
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

    def free(self, free_index: Tensor) -> None:
        """Puts the pages of these slots at the front of the free list, in ascending order. Rules: allocator.free."""
        self._held += self._retire(free_index)
        if not self.in_group:
            self._apply_held_frees()

    def _free_piece(self, piece: Tensor) -> None:
        """Puts the pages of a segment at the front of the free list, in row order. Rules: allocator.segments."""
        self._held_segments += self._retire(piece)
        if not self.in_group:
            self._apply_held_frees()

    def _apply_held_frees(self) -> None:
        self.pages.put_front(sorted(self._held))
        self.pages.put_front(self._held_segments)
        self._held, self._held_segments = [], []

    def _retire(self, indices: Tensor) -> list[int]:
        """Takes the pages of these slots from the caller, and lists them in the order in which they first appear."""
        slots = as_list(indices)
        preconditions.plain_free(self, slots)
        pages = list(dict.fromkeys(slot // self.page_size for slot in slots))
        self.pages.retire(pages)
        return pages


CLASSES = {"allocator.paged": PagedAllocator}
