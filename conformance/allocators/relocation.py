"""Lets a trace shrink. Deleting one allocation moves every later one, so slots are named by where they came from."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from kvconform.conformance.allocators import operations as op
from kvconform.conformance.allocators.invariants import slots_of, spans_of
from kvconform.engine.component import Operation
from kvconform.engine.scenario import Call, Session

Origin = tuple[int, int]
"""The number of the call that gave a slot, and the slot's place in that result."""


class _Results(dict[int, list[int]]):
    pass


@dataclass(frozen=True)
class Relocated:
    number: int
    call: Call
    origins: dict[int, Origin]

    def play(self, session: Session) -> None:
        results = session.memory(_Results)
        now = {slot: results[call][at] if call in results else None for slot, (call, at) in self.origins.items()}
        result = session.perform(replace(self.call, operation=_relocate(self.call.operation, now)))
        if result is not None and spans_of(self.call.operation):
            results[self.number] = result.tensor.tolist()


def relocated(calls: Sequence[Call]) -> Iterator[Relocated]:
    origins: dict[int, Origin] = {}
    for number, call in enumerate(calls):
        used = [*slots_of(call.operation), *getattr(call.operation, "last_loc", [])]
        yield Relocated(number, call.unchecked(), {slot: origins[slot] for slot in used if slot in origins})
        if call.returns not in (None, msgspec.UNSET) and spans_of(call.operation):
            origins.update((slot, (number, at)) for at, slot in enumerate(call.returns.tensor.tolist()))


def _relocate(operation: Operation, now: dict[int, int | None]) -> Operation:
    """A slot that is gone is left out. A row that has lost its last slot starts again from position 0."""

    def kept(slots: list[int]) -> list[int]:
        return [moved for slot in slots if (moved := now.get(slot, slot)) is not None]

    fields: dict[str, Any] = msgspec.structs.asdict(operation)
    if "indices" in fields:
        fields["indices"] = kept(fields["indices"])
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
