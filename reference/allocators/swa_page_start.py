"""How allocator.swa frees from SGLang 0.5.20 on, where `free_rule` is "page_start"."""

from collections.abc import Iterable

from torch import Tensor

from kvconform.contract.allocators import Segment
from kvconform.reference.allocators import preconditions
from kvconform.reference.allocators.swa import SwaAllocator
from kvconform.reference.indices import as_list, as_tensor


class PageStartSwaAllocator(SwaAllocator):
    """A window allocator whose segments start at page edges. Every free unmaps at once, even in a group.

    Above page size 1, both pools get a segment as a segment, and so keep its pages in row order.
    """

    def clear(self) -> None:
        """Frees every page of both pools, and drops an open group. Rules: allocator.clear."""
        super().clear()
        self._held_segments: list[int] = []
        self._held_segment_peers: list[int] = []

    def free(self, free_index: Tensor) -> None:
        """Frees the window pages of these slots, and then their full pages. Rules: allocator.free."""
        preconditions.swa_free(self, as_list(free_index))
        self.free_swa(free_index)
        self.free_full(free_index)

    def free_segments(self, segments: Iterable[Segment]) -> None:
        """Frees pieces of one row in both pools. Rules: allocator.segments."""
        pieces = self._pieces(segments)
        preconditions.page_start_free_segments(self, pieces)
        for piece, _ in pieces:
            if self.page_size == 1:
                self.free(piece)
            else:
                self._free_in_row_order(as_list(piece))

    def _free_window_piece(self, piece: Tensor) -> None:
        if self.page_size == 1:
            self.free_swa(piece)
            return
        self._held_segment_peers += self._unmap(as_list(piece))
        if not self.in_group:
            self._apply_held_frees()

    def _free_full_piece(self, piece: Tensor) -> None:
        if self.page_size == 1:
            self.free_full(piece)
        else:
            self._free_in_row_order(as_list(piece))

    def _free_in_row_order(self, slots: list[int]) -> None:
        self._held_segments += slots
        self._held_segment_peers += self._unmap(slots)
        if not self.in_group:
            self._apply_held_frees()

    def _apply_held_frees(self) -> None:
        self.window.free_segment(self._whole_pages(self._held_segment_peers), start_pos=0)
        self.window.free(as_tensor(self._held_peers))
        self.full.free(as_tensor(self._held_full))
        self.full.free_segment(self._whole_pages(self._held_segments), start_pos=0)
        self._held_segments, self._held_segment_peers, self._held_peers, self._held_full = [], [], [], []

    def held_slots(self) -> list[int]:
        return self._held_full + self._held_segments

    def held_window_slots(self) -> list[int]:
        return self._held_peers + self._held_segment_peers
