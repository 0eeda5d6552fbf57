"""How a scheduler frees under the rule `page_start`, where some of the usual calls are illegal."""

from typing import Any

import msgspec

from kvconform.conformance.allocators import operations as op
from kvconform.conformance.allocators.invariants import slots_of
from kvconform.contract import SwaConfig
from kvconform.engine.component import Operation
from kvconform.engine.scenario import Session


def applies(config: Any) -> bool:
    return getattr(config, "free_rule", None) == "page_start"


def free(session: Session, operation: Operation) -> None:
    """Makes this call, or the nearest legal ones."""
    for each in _legal(session, operation) if applies(session.config) else [operation]:
        session.call(each)


def _legal(session: Session, operation: Operation) -> list[Operation]:
    page_size, pieces = session.config.page_size, None
    if isinstance(operation, op.FreeSegment):
        pieces = [_from_page_start(op.Piece(operation.indices, operation.start_pos), page_size)]
        operation = op.FreeSegment(pieces[0].indices, pieces[0].start_pos)
    elif isinstance(operation, op.FreeSegments):
        pieces = [_from_page_start(piece, page_size) for piece in operation.segments]
        operation = msgspec.structs.replace(operation, segments=pieces)
    if session.config.component != SwaConfig.component or isinstance(operation, op.FreeFull | op.FreeFullSegments):
        return [operation]

    slots = slots_of(operation)
    peers = session.state["swa_mapping"].tensor[slots].tolist()
    live, dead = ([slot for slot, peer in zip(slots, peers, strict=True) if bool(peer) is has] for has in (True, False))
    if not dead or (page_size > 1 and pieces is None):
        return [operation]
    if page_size > 1:
        return [op.Free(slots)]
    return [op.FreeSwa(live)] if isinstance(operation, op.FreeSwa) else [op.FreeFull(dead), op.Free(live)]


def _from_page_start(piece: op.Piece, page_size: int) -> op.Piece:
    skipped = -piece.start_pos % page_size
    return op.Piece(piece.indices[skipped:], piece.start_pos + skipped)
