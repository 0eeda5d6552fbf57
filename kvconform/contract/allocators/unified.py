"""The unified allocator: a full side and a window side that grow toward each other in one buffer."""

from collections.abc import Iterable
from typing import Protocol

from torch import Tensor

from kvconform.contract.allocators import ExtendingAllocator, Segment
from kvconform.contract.configs import SwaConfig


class UnifiedSwaConfig(SwaConfig, frozen=True, kw_only=True):
    """The config of the unified allocator, for which `need_sort` has no effect.

    `layer_bytes` is what one slot takes in one layer, K and V together.
    """

    component = "allocator.unified_swa"
    full_layers: int
    swa_layers: int
    layer_bytes: int
    lazy_compaction: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._at_least(1, "full_layers", "swa_layers", "layer_bytes")
        larger_page = self.page_size * max(self.full_layers, self.swa_layers)
        if self.size * self.full_layers + self.size_swa * self.swa_layers < 2 * larger_page:
            raise ValueError("size and size_swa leave no room for a page of the larger side after the padding page")

    def options(self) -> tuple[str, ...]:
        return ()


class UnifiedSwaAllocator(ExtendingAllocator, Protocol):
    """An allocator whose callers see *virtual* slots. A virtual page is *bound* to a physical page on each side.

    Any allocation, free or flush may move physical pages, and a move carries the page's bytes. So a translation holds
    only until the next such call. Even a refused allocation may move pages.
    """

    size_swa: int
    buffer: Tensor
    """The bytes of both sides, as uint8. Page `p` of a side whose pages take `B` bytes starts at byte `p * B`."""
    full_v2p_page_table: Tensor
    """Each virtual page's physical page as int64: 0 for page 0, and -1 if unbound. It is always the same tensor."""
    swa_v2p_page_table: Tensor
    """The window side's page table, in the form of `full_v2p_page_table`."""

    def available_size(self) -> int:
        """Counts the most slots that could be bound on both sides with no flush."""

    def full_available_size(self) -> int:
        """Counts the slots that the full side alone could still bind.

        That is at most `size_full` less the slots bound there, and so can be negative.
        """

    def swa_available_size(self) -> int:
        """Counts the slots that the window side alone could still bind, up to `size_swa` less those bound."""

    def free_swa(self, free_index: Tensor, *, start_pos: int | None = None) -> None:
        """Unbinds the window side of these pages, if it is bound. No group holds this call."""

    def free_full(self, free_index: Tensor) -> None:
        """Frees pages whose window side is unbound."""

    def free_full_segments(self, segments: Iterable[Segment]) -> None:
        """Frees pieces of one row as `free_segments` does, for pages whose window side is unbound."""

    def transfer_swa_pages(self, kept: Tensor, incoming: Tensor) -> None:
        """Rebinds the window pages of `incoming` to the pages of `kept`, which have none. No bytes move.

        Both are whole pages in row order. A tree does this to revive a locked node, and then frees `incoming`.
        """

    def flush_opportunistic(self) -> int:
        """Moves pages into holes, at most 4096 on each side, and returns how many."""

    def translate_kv_loc(self, loc: Tensor) -> Tensor:
        """Gives `full page * page_size + offset` for each slot as int64, or 0 where the page is unbound."""

    def translate_loc_from_full_to_swa(self, kv_indices: Tensor) -> Tensor:
        """Gives `window page * page_size * 2 * swa_layers + offset` as int64, or 0 where the page is unbound."""
