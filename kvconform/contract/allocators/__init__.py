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

    def register_mapping(self, mapping: Tensor, /) -> None: ...


class Allocator(Protocol):
    size: int
    size_full: int
    page_size: int
    need_sort: bool
    device: torch.device

    def available_size(self) -> int:
        """Free slots, ready or released. Slots that a free group holds do not count."""

    def alloc(self, need_size: int) -> Tensor | None:
        """Every slot of the next `need_size // page_size` pages."""

    def free(self, free_index: Tensor) -> None:
        """One slot frees its whole page. The caller must hold the page, and frees it once."""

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
        """One line of free sizes."""

    def get_kvcache(self) -> KvPool | None:
        """The pool that this allocator was built with."""

    def get_cpu_copy(self, indices: Tensor) -> Any:
        """Passed on to that pool."""

    def load_cpu_copy(self, kv_cache_cpu: Any, indices: Tensor) -> None:
        """Passed on to that pool."""


class PlainAllocator(Allocator, Protocol):
    def merge_and_sort_free(self) -> None:
        """If any page is released, makes all free pages ready, in ascending order."""


class ExtendingAllocator(Allocator, Protocol):
    """Each `_cpu` argument is a host copy of the one before it. A `last_loc` of -1 is an empty row."""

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
    """A full pool and a sliding-window pool. Callers see full slots; a window slot is a full slot's *peer*."""

    size_swa: int
    full_to_swa_index_mapping: Tensor
    """int64. 0 means no peer, and key -1 reads -1. Always the same tensor, so its users see every change."""

    def full_available_size(self) -> int: ...

    def swa_available_size(self) -> int: ...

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
        """As `free_segments`, but each piece goes to `free_full`."""

    def translate_loc_from_full_to_swa(self, kv_indices: Tensor) -> Tensor:
        """Reads the mapping."""

    def set_full_to_swa_mapping(self, full_indices: Tensor, swa_indices: Tensor) -> None:
        """Writes the mapping, and touches neither pool."""

    def clear_full_to_swa_mapping(self, full_indices: Tensor) -> None:
        """Zeroes these entries, and touches neither pool."""
