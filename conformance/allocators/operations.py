"""The calls on an allocator, as a trace has them."""

from bisect import bisect_right
from collections.abc import Callable
from itertools import accumulate
from types import MappingProxyType
from typing import Any

import msgspec
from torch import Tensor

from kvconform.conformance.allocators import rules
from kvconform.contract.allocators import Allocator, ExtendingAllocator, PlainAllocator, Segment, SwaAllocator
from kvconform.engine.component import Int, Operation
from kvconform.engine.context import Context
from kvconform.engine.errors import Difference
from kvconform.engine.values import Data, Indices, Value

MAX_LISTED_SLOTS = 1 << 20


class _NewSlots(Indices):
    """The result of an allocation. A trace holds a very long one as a hash of its slots as int64."""

    def to_json(self, digest: bool) -> Any:
        is_long = len(self.tensor) > MAX_LISTED_SLOTS
        return Data(self.tensor.long()).to_json(digest=True) if is_long else super().to_json(digest)

    def differs_from_record(self, recorded: Any) -> Difference | None:
        if isinstance(recorded, dict):
            return Data(self.tensor.long()).differs_from_record(recorded)
        return super().differs_from_record(recorded)


def new_slots(result: Tensor | None, context: Context, place: Callable[[int], str]) -> Value:
    return None if result is None else _NewSlots(result, place, context.config.page_size, declared_width=True)


class Alloc(Operation, frozen=True):
    op, rule, returns = "alloc", rules.ALLOC, True
    need_size: Int

    def run(self, subject: Allocator, context: Context) -> Value:
        return new_slots(subject.alloc(self.need_size), context, "token {}".format)


class AllocExtend(Operation, frozen=True):
    op, rule, returns = "alloc_extend", rules.EXTEND, True
    prefix_lens: list[Int]
    seq_lens: list[Int]
    last_loc: list[Int]

    def run(self, subject: Any, context: Context) -> Value:
        return new_slots(getattr(subject, self.op)(*self.arguments(context)), context, self.place)

    def arguments(self, context: Context) -> list[Tensor | int]:
        return [
            *context.with_host_copy("prefix_lens", self.prefix_lens),
            *context.with_host_copy("seq_lens", self.seq_lens),
            context.slots("last_loc", self.last_loc),
            sum(self.seq_lens) - sum(self.prefix_lens),
        ]

    def place(self, token: int) -> str:
        ends = list(accumulate(end - start for start, end in zip(self.prefix_lens, self.seq_lens, strict=True)))
        request = bisect_right(ends, token)
        return f"request {request}, position {self.seq_lens[request] - (ends[request] - token)}"


class AllocExtendSwaTail(AllocExtend, frozen=True):
    op, rule = "alloc_extend_swa_tail", rules.TAIL
    swa_tail_len: Int

    def arguments(self, context: Context) -> list[Tensor | int]:
        return [*super().arguments(context), self.swa_tail_len]


class AllocDecode(Operation, frozen=True):
    op, rule, returns = "alloc_decode", rules.DECODE, True
    seq_lens: list[Int]
    last_loc: list[Int]

    def run(self, subject: ExtendingAllocator, context: Context) -> Value:
        lengths = context.with_host_copy("seq_lens", self.seq_lens)
        result = subject.alloc_decode(*lengths, context.slots("last_loc", self.last_loc))
        return new_slots(result, context, lambda request: f"request {request}, position {self.seq_lens[request] - 1}")


class OnSlots(Operation, frozen=True):
    """A method that takes one tensor of slots and returns nothing."""

    indices: list[Int]

    def run(self, subject: Any, context: Context) -> None:
        getattr(subject, self.op)(context.slots("indices", self.indices))


class Free(OnSlots, frozen=True):
    op, rule = "free", rules.FREE


class FreeSwa(OnSlots, frozen=True):
    op, rule = "free_swa", rules.FREE


class FreeFull(OnSlots, frozen=True):
    op, rule = "free_full", rules.FREE


class ClearMapping(OnSlots, frozen=True):
    op, rule = "clear_full_to_swa_mapping", rules.MAPPING


class FreeSegment(Operation, frozen=True):
    op, rule = "free_segment", rules.SEGMENTS
    indices: list[Int]
    start_pos: Int

    def run(self, subject: Allocator, context: Context) -> None:
        subject.free_segment(context.slots("indices", self.indices), start_pos=self.start_pos)


class FreeSwaSegment(FreeSwa, frozen=True):
    op, rule, needs = "free_swa_segment", rules.SEGMENTS, MappingProxyType({"free_rule": "page_start"})
    start_pos: Int

    def run(self, subject: Any, context: Context) -> None:
        subject.free_swa_segment(context.slots("indices", self.indices), start_pos=self.start_pos)


class Piece(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    indices: list[Int]
    start_pos: Int


class FreeSegments(Operation, frozen=True):
    op, rule = "free_segments", rules.SEGMENTS
    segments: list[Piece]

    def run(self, subject: Any, context: Context) -> None:
        segments: list[Segment] = [
            (context.slots(f"segment {at}", piece.indices), piece.start_pos) for at, piece in enumerate(self.segments)
        ]
        getattr(subject, self.op)(segments)


class FreeFullSegments(FreeSegments, frozen=True):
    op = "free_full_segments"


class GroupBegin(Operation, frozen=True):
    op, rule = "free_group_begin", rules.GROUP

    def run(self, subject: Allocator, context: Context) -> None:
        subject.free_group_begin()


class GroupEnd(Operation, frozen=True):
    op, rule = "free_group_end", rules.GROUP

    def run(self, subject: Allocator, context: Context) -> None:
        subject.free_group_end()


class Clear(Operation, frozen=True):
    op, rule = "clear", rules.CLEAR

    def run(self, subject: Allocator, context: Context) -> None:
        subject.clear()


class Merge(Operation, frozen=True):
    op, rule = "merge_and_sort_free", rules.MERGE

    def run(self, subject: PlainAllocator, context: Context) -> None:
        subject.merge_and_sort_free()


class Translate(Operation, frozen=True):
    op, rule, returns = "translate_loc_from_full_to_swa", rules.MAPPING, True
    indices: list[Int]

    def run(self, subject: Any, context: Context) -> Value:
        result = getattr(subject, self.op)(context.slots("indices", self.indices))
        return Indices(result, lambda at: f"element {at} (slot {self.indices[at]})", context.config.page_size)


class SetMapping(Operation, frozen=True):
    op, rule = "set_full_to_swa_mapping", rules.MAPPING
    indices: list[Int]
    swa_indices: list[Int]

    def run(self, subject: SwaAllocator, context: Context) -> None:
        subject.set_full_to_swa_mapping(
            context.slots("indices", self.indices), context.slots("swa_indices", self.swa_indices)
        )


COMMON: list[type[Operation]] = [Alloc, Free, FreeSegment, FreeSegments, GroupBegin, GroupEnd, Clear]
EXTENDING: list[type[Operation]] = [*COMMON, AllocExtend, AllocDecode]
WINDOW: list[type[Operation]] = [
    *(AllocExtendSwaTail, FreeSwa, FreeFull, FreeFullSegments),
    *(Translate, SetMapping, ClearMapping),
]
