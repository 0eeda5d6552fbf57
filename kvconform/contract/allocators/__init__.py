"""The allocators' interfaces, with SGLang's names and argument order.

Slot `s` lies in page `s // page_size`. Page 0 is padding and is never handed out. A *row* is one request's
slots in token order. An allocation gives None when there is no room. No call changes or keeps its arguments,
and a result stays valid whatever is called later.
"""

from collections.abc import Iterable
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor

from kvconform.contract.pools import KvPool

Segment = tuple[Tensor, int]
"""A piece of a row: its slots, and the position of the first one in the row."""


@runtime_checkable
class MappedPool(Protocol):
    """A pool that translates slots. An allocator that has a mapping hands it to such a `kvcache`."""

    def register_mapping(self, mapping: Tensor, /) -> None:
        """Keeps the allocator's own mapping tensor, and so sees later changes to it."""


class Allocator(Protocol):
    """What every allocator of KV slots offers.

    A free page is *ready*, or with `need_sort` it may be *released*: freed, but not yet merged into the ready list.
    """

    size: int
    size_full: int
    page_size: int
    need_sort: bool
    device: torch.device

    def available_size(self) -> int:
        """Counts the free slots, ready or released. Slots that a free group holds do not count."""

    def alloc(self, need_size: int) -> Tensor | None:
        """Takes the next `need_size // page_size` free pages, and gives all of their slots."""

    def free(self, free_index: Tensor) -> None:
        """Frees the whole page of each slot. The caller must hold the page, and may free it only once."""

    def free_segment(self, free_index: Tensor, *, start_pos: int) -> None:
        """Frees the piece of a row that starts at token `start_pos`."""

    def free_segments(self, segments: Iterable[Segment]) -> None:
        """Frees ascending, disjoint pieces of one row. A page that two pieces share goes with the first."""

    def free_group_begin(self) -> None:
        """Holds all frees until `free_group_end`. Groups do not nest."""

    def free_group_end(self) -> None:
        """Applies the held frees."""

    def clear(self) -> None:
        """Restores the initial state, and drops an open group."""

    def debug_print(self) -> str:
        """Gives one line of free sizes for a log."""

    def get_kvcache(self) -> KvPool | None:
        """Gives the KV pool that this allocator was built with, or None."""

    def get_cpu_copy(self, indices: Tensor) -> Any:
        """Takes a snapshot of these slots in the allocator's KV pool."""

    def load_cpu_copy(self, kv_cache_cpu: Any, indices: Tensor) -> None:
        """Writes a snapshot to these slots in the allocator's KV pool."""


class PlainAllocator(Allocator, Protocol):
    """An allocator of one pool with one free list."""

    def merge_and_sort_free(self) -> None:
        """If any page is released, makes all free pages ready, in ascending order."""


class ExtendingAllocator(Allocator, Protocol):
    """An allocator that grows rows. Each `_cpu` argument is a host copy of the argument before it.

    `last_loc` has the last slot of each row, or -1 for an empty row.
    """

    def alloc_extend(
        self,
        prefix_lens: Tensor,
        prefix_lens_cpu: Tensor,
        seq_lens: Tensor,
        seq_lens_cpu: Tensor,
        last_loc: Tensor,
        extend_num_tokens: int,
    ) -> Tensor | None:
        """Grows each row from its prefix length to its sequence length. The batch is all or nothing."""

    def alloc_decode(self, seq_lens: Tensor, seq_lens_cpu: Tensor, last_loc: Tensor) -> Tensor | None:
        """Grows each row by one slot. `seq_lens` already counts the new token."""


class SwaAllocator(ExtendingAllocator, Protocol):
    """An allocator of a full pool and a sliding-window pool.

    Callers see full slots. The window slot that a full slot maps to is its *peer*.
    """

    size_swa: int
    full_to_swa_index_mapping: Tensor
    """Each full slot's peer as int64, 0 for none, and -1 at key -1. It is always the same tensor."""

    def full_available_size(self) -> int:
        """Counts the free slots of the full pool."""

    def swa_available_size(self) -> int:
        """Counts the free slots of the window pool."""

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
        """Extends one row, and gives peers to its last `swa_tail_len` slots only."""

    def free_swa(self, free_index: Tensor) -> None:
        """Unmaps the whole pages of these slots and frees their peers. Repeating it is harmless."""

    def free_full(self, free_index: Tensor) -> None:
        """Frees full pages whose peers are gone."""

    def free_full_segments(self, segments: Iterable[Segment]) -> None:
        """Frees pieces of one row as `free_segments` does, for pages whose peers are gone."""

    def translate_loc_from_full_to_swa(self, kv_indices: Tensor) -> Tensor:
        """Gives each slot's peer, 0 if it has none, and -1 for -1."""

    def set_full_to_swa_mapping(self, full_indices: Tensor, swa_indices: Tensor) -> None:
        """Maps each full slot to its window slot, and changes neither pool."""

    def clear_full_to_swa_mapping(self, full_indices: Tensor) -> None:
        """Unmaps exactly these slots, and changes neither pool."""


class PageStartSwaAllocator(SwaAllocator, Protocol):
    """A window allocator whose `free_rule` is "page_start"."""

    def free_swa_segment(self, free_index: Tensor, *, start_pos: int) -> None:
        """Unmaps a piece of a row, and frees its window pages in row order. Each of its pages must have one."""
