"""What the allocators share: free groups, the cutting of segments, and the reading of a batch."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from kvconform.contract import IllegalCallError
from kvconform.contract.allocators import Segment
from kvconform.contract.configs import AllocatorConfig
from kvconform.contract.pools import KvPool
from kvconform.optimized.allocators.batch import Batch, Decode, Extend, host_lengths
from kvconform.optimized.checks import check, check_none, check_unique, check_vectors


class Allocator(ABC):
    """The base of the allocators of KV slots. It checks a free's arguments, and leaves the freeing to `_free`."""

    def __init__(self, config: AllocatorConfig, device: torch.device, kvcache: KvPool | None) -> None:
        self.size = self.size_full = config.size
        self.page_size = config.page_size
        self.need_sort = config.need_sort
        self.device = device
        self._debug = config.debug
        self._kvcache = kvcache
        self.free_rule = getattr(config, "free_rule", None)
        self._page_start_rule = self.free_rule == "page_start"
        self._grouping = False

    @abstractmethod
    def available_size(self) -> int: ...

    @abstractmethod
    def _check_free(self, slots: Tensor) -> None: ...

    @abstractmethod
    def _free(self, slots: Tensor) -> None: ...

    @abstractmethod
    def _apply_held_frees(self) -> None:
        """Frees all that the open group holds."""

    def check_free(self, slots: Tensor) -> None:
        """Raises unless one `free` of these slots is legal now. It waits for the device."""
        self._check_free(slots)

    def free(self, free_index: Tensor) -> None:
        count = check_vectors(free_index)
        if self._debug:
            self._check_free(free_index)
        if count:
            self._free(free_index)

    def free_segment(self, free_index: Tensor, *, start_pos: int) -> None:
        if self._debug or start_pos < 0 or (self._page_start_rule and start_pos % self.page_size):
            self.free_segments([(free_index, start_pos)])
        elif free_index.numel() and check_vectors(free_index):
            self._free_segment(free_index, start_pos)

    def free_segments(self, segments: Iterable[Segment]) -> None:
        pieces = self._pieces(segments)
        if self._debug and pieces:
            self._check_free(torch.cat([slots for slots, _ in pieces]))
        for slots, start_pos in pieces:
            self._free_segment(slots, start_pos)

    def _free_segment(self, slots: Tensor, start_pos: int) -> None:
        self._free(slots)

    def free_group_begin(self) -> None:
        check(not self._grouping, "free groups do not nest")
        self._grouping = True

    def free_group_end(self) -> None:
        self._apply_held_frees()
        self._grouping = False

    def debug_print(self) -> str:
        return f"available_size={self.available_size()}"

    def get_kvcache(self) -> KvPool | None:
        return self._kvcache

    def get_cpu_copy(self, indices: Tensor) -> Any:
        return self._require_kvcache().get_cpu_copy(indices)

    def load_cpu_copy(self, kv_cache_cpu: Any, indices: Tensor) -> None:
        self._require_kvcache().load_cpu_copy(kv_cache_cpu, indices)

    def translate_kv_indices_for_transfer(self, kv_indices: Tensor) -> Tensor:
        return kv_indices

    def _require_kvcache(self) -> KvPool:
        if self._kvcache is None:
            raise IllegalCallError("the allocator has no kvcache")
        return self._kvcache

    def _pieces(self, segments: Iterable[Segment]) -> list[Segment]:
        """Cuts from each segment the page that an earlier one reaches into, and gives the pieces that are left."""
        segments = [segment for segment in segments if segment[0].numel()]
        if self._page_start_rule:
            check(not any(start_pos % self.page_size for _, start_pos in segments), "a segment starts inside a page")
        if self._debug and segments:
            self._check_row(segments)
        pieces = []
        covered = 0
        for slots, start_pos in segments:
            end_pos = start_pos + check_vectors(slots)
            if start_pos >= covered:
                pieces.append((slots, start_pos))
            elif end_pos > covered:
                pieces.append((slots[covered - start_pos :], covered))
            covered = end_pos + -end_pos % self.page_size
        return pieces

    def _check_row(self, segments: list[Segment]) -> None:
        slots = torch.cat([piece for piece, _ in segments])
        positions = torch.cat([torch.arange(len(piece), device=self.device) + at for piece, at in segments])
        check(positions[0] >= 0 and (positions.diff() > 0).all(), "segments overlap or are out of order")
        check_none((slots - positions) % self.page_size != 0, slots, "slot {} does not fit its position")
        pages, opens = slots // self.page_size, (positions // self.page_size).diff() > 0
        check_none((pages.diff() != 0) != opens, slots[1:], "slot {} is in the wrong page for its position")
        check_unique(torch.cat([pages[:1], pages[1:][opens]]), "page")


class ExtendingAllocator(Allocator):
    """An allocator that grows rows.

    It counts a batch once, and can hand it to another through `check_rows` and `grow`.
    """

    @abstractmethod
    def check_rows(self, batch: Batch, last_loc: Tensor) -> None:
        """Raises unless the rows can grow. It waits for the device, and so runs only with `debug` on."""

    @abstractmethod
    def grow(self, batch: Batch, last_loc: Tensor) -> Tensor | None: ...

    def alloc_extend(
        self,
        prefix_lens: Tensor,
        prefix_lens_cpu: Tensor,
        seq_lens: Tensor,
        seq_lens_cpu: Tensor,
        last_loc: Tensor,
        extend_num_tokens: int,
    ) -> Tensor | None:
        batch = self._read_extend(prefix_lens, prefix_lens_cpu, seq_lens, seq_lens_cpu, last_loc, extend_num_tokens)
        return self._grow(batch, last_loc)

    def alloc_decode(self, seq_lens: Tensor, seq_lens_cpu: Tensor, last_loc: Tensor) -> Tensor | None:
        return self._grow(self._read_decode(seq_lens, seq_lens_cpu, last_loc), last_loc)

    def _grow(self, batch: Batch, last_loc: Tensor) -> Tensor | None:
        if self._debug:
            self.check_rows(batch, last_loc)
        return self.grow(batch, last_loc)

    def _read_extend(
        self,
        prefix_lens: Tensor,
        prefix_lens_cpu: Tensor,
        seq_lens: Tensor,
        seq_lens_cpu: Tensor,
        last_loc: Tensor,
        extend_num_tokens: int,
    ) -> Extend:
        batch = Extend(
            host_lengths(prefix_lens, prefix_lens_cpu, last_loc, self._debug),
            host_lengths(seq_lens, seq_lens_cpu, last_loc, self._debug),
            self.page_size,
        )
        check(batch.new_tokens.min() >= 0, "a sequence is shorter than its prefix")
        check(batch.num_tokens == extend_num_tokens, "extend_num_tokens is not the sum of the new tokens")
        return batch

    def _read_decode(self, seq_lens: Tensor, seq_lens_cpu: Tensor, last_loc: Tensor) -> Decode:
        return Decode(seq_lens, host_lengths(seq_lens, seq_lens_cpu, last_loc, self._debug), self.page_size)


def drain(held: list[Tensor]) -> Iterable[Tensor]:
    """Empties one of a group's lists, and gives its content joined into one tensor, or nothing if it was empty."""
    joined = [torch.cat(held)] if held else []
    held.clear()
    return joined
