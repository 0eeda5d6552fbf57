"""Lets a trace shrink. Deleting one allocation moves every later one, so slots are named by where they came from."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from kvconform.conformance.allocators import operations as op
from kvconform.conformance.allocators.invariants import slots_of, spans_of
from kvconform.engine.component import Operation
from kvconform.engine.scenario import Call, Session
from kvconform.engine.values import Indices

Origin = tuple[int, int]
"""The number of the call that gave a slot, and the slot's place in that result."""


class Numbering:
    """What the numbers in a call stand for. This one fits an allocator whose callers see the slots of one pool."""

    def gives(self, operation: Operation) -> str | None:
        """The pool whose new slots the call returns."""
        return "slots" if spans_of(operation) else None

    def takes(self, operation: Operation) -> tuple[str, int]:
        """The pool of its indices, and their ratio `r`: index `i` stands for slot `i * r + r - 1`."""
        return "slots", 1


class _Results(dict[int, list[int]]):
    pass


@dataclass(frozen=True)
class Relocated:
    number: int
    call: Call
    origins: dict[int, Origin]
    numbering: Numbering

    def play(self, session: Session) -> None:
        results, operation = session.memory(_Results), self.call.operation
        _, ratio = self.numbering.takes(operation)
        now = {
            index: results[call][at] // ratio if call in results else None for index, (call, at) in self.origins.items()
        }
        result = session.perform(replace(self.call, operation=_relocate(operation, now)))
        if isinstance(result, Indices) and self.numbering.gives(operation):
            results[self.number] = result.tensor.tolist()


def relocated(calls: Sequence[Call], numbering: Numbering) -> Iterator[Relocated]:
    origins: dict[tuple[str, int], Origin] = {}
    for number, call in enumerate(calls):
        operation = call.operation
        pool, ratio = numbering.takes(operation)
        used = [*slots_of(operation), *getattr(operation, "incoming", []), *getattr(operation, "last_loc", [])]
        slots = {index: (pool, index * ratio + ratio - 1) for index in used}
        known = {index: origins[slot] for index, slot in slots.items() if slot in origins}
        yield Relocated(number, call.unchecked(), known, numbering)
        if isinstance(call.returns, Indices) and (source := numbering.gives(operation)):
            origins.update(((source, slot), (number, at)) for at, slot in enumerate(call.returns.tensor.tolist()))


def _relocate(operation: Operation, now: dict[int, int | None]) -> Operation:
    """A slot that is gone is left out. A row that has lost its last slot starts again from position 0."""

    def kept(slots: list[int]) -> list[int]:
        return [moved for slot in slots if (moved := now.get(slot, slot)) is not None]

    fields: dict[str, Any] = msgspec.structs.asdict(operation)
    for name in fields.keys() & {"indices", "incoming"}:
        fields[name] = kept(fields[name])
    if "segments" in fields:
        fields["segments"] = [op.Piece(kept(piece.indices), piece.start_pos) for piece in fields["segments"]]
    if "last_loc" in fields:
        spans = [
            (0, stop - start, -1) if (last := now.get(slot, slot)) is None else (start, stop, last)
            for start, stop, slot in spans_of(operation)
        ]
        for column, name in enumerate(("prefix_lens", "seq_lens", "last_loc")):
            if name in fields:
                fields[name] = [span[column] for span in spans]
    return type(operation)(**fields)
