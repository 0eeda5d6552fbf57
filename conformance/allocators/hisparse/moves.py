"""A request's way through HiSparse: prefill on the device, a fixed device buffer, decode, release."""

from collections import defaultdict

from kvconform.conformance.allocators import moves, page_starts
from kvconform.conformance.allocators import operations as op
from kvconform.conformance.allocators.hisparse import operations as hisparse
from kvconform.conformance.allocators.hisparse.operations import keys_of, ratio_of
from kvconform.conformance.allocators.moves import last_slot, rows_of
from kvconform.conformance.allocators.window_moves import FinishSideBySide
from kvconform.engine.scenario import Move, Session


class Buffers(defaultdict[int, list[int]]):
    def __init__(self) -> None:
        super().__init__(list)


def _device_page_size(session: Session) -> int:
    return int(session.config.page_size) // ratio_of(session.config)


def _peers(session: Session, row: list[int]) -> list[int]:
    """For each compressed index of the row, its device slot or 0."""
    return list(session.state["hisparse_mapping"].tensor[keys_of(row, ratio_of(session.config))].tolist())


class Prefill(moves.Grow, frozen=True):
    def can_grow(self, session: Session, row: list[int]) -> bool:
        """A partly filled device page must still be mapped."""
        peers = _peers(session, row)
        return super().can_grow(session, row) and (len(peers) % _device_page_size(session) == 0 or peers[-1] > 0)


class PrefillToHost(moves.Grow, frozen=True):
    extend = hisparse.AllocLogicalOnly


class TakeBuffer(Move, frozen=True):
    """Does nothing if the request has a buffer, if its device slots are no row from its start, or without room."""

    request: int
    num_pages: int

    def play(self, session: Session) -> None:
        row, page_size = rows_of(session)[self.request], _device_page_size(session)
        peers = [peer for peer in _peers(session, row) if peer > 0]
        size, buffers = max(self.num_pages, 1) * page_size, session.memory(Buffers)
        fits = size - len(peers) - -len(peers) % page_size <= session.state["hisparse_available_size"]
        if fits and not buffers[self.request] and all((peer - at) % page_size == 0 for at, peer in enumerate(peers)):
            operation = hisparse.AllocBuffer(keys_of(row, ratio_of(session.config)), size)
            if (taken := session.call(operation)) is not None:
                buffers[self.request] = taken.tensor.tolist()


class ReturnBuffer(Move, frozen=True):
    request: int
    padded: bool = False
    """With the 0 and -1 that stand for unused places."""

    def play(self, session: Session) -> None:
        session.call(hisparse.FreeBuffer([0, -1] * self.padded + session.memory(Buffers).pop(self.request, [])))


class Offload(Move, frozen=True):
    """Frees the device slots of a row, from one of its pages on."""

    request: int
    first_page: int = 0
    by_compressed_index: bool = False

    def play(self, session: Session) -> None:
        slots = rows_of(session)[self.request][self.first_page * session.config.page_size :]
        ratio = ratio_of(session.config)
        compressed = self.by_compressed_index and ratio > 1 and not page_starts.applies(session.config)
        session.call(hisparse.FreeCompressed(keys_of(slots, ratio)) if compressed else hisparse.FreeHiSparse(slots))


class Release(Move, frozen=True):
    """Gives back all that a request has: its buffer, its other device slots, and its row."""

    request: int
    pieces: list[tuple[int, int]] | None = None
    side_by_side: bool = False

    def play(self, session: Session) -> None:
        ReturnBuffer(self.request).play(session)
        Offload(self.request).play(session)
        if self.side_by_side and ratio_of(session.config) > 1:
            FinishSideBySide(self.request, self.pieces).play(session)
        elif self.pieces is None:
            moves.Finish([self.request]).play(session)
        else:
            moves.FinishInPieces(self.request, self.pieces).play(session)


class LookUp(Move, frozen=True):
    requests: list[int]

    def play(self, session: Session) -> None:
        for operation in (hisparse.LastCompressed, hisparse.LastOnDevice):
            session.call(operation([last_slot(rows_of(session)[request]) for request in self.requests]))


class Reset(moves.Reset, frozen=True):
    def play(self, session: Session) -> None:
        super().play(session)
        session.memory(Buffers).clear()


class Drain(Move, frozen=True):
    """Takes every free page of every pool, which shows their free orders."""

    def play(self, session: Session) -> None:
        moves.close_group(session)
        session.call(op.AllocExtend([0], [session.state["available_size"] + session.config.page_size], [-1]))
        session.call(hisparse.AllocLogicalOnly([0], [session.state["logical_available_size"]], [-1]))
        if ratio_of(session.config) > 1:  # No observation counts the full pool's pages.
            while session.call(op.AllocExtendSwaTail([0], [4 * session.config.page_size], [-1], 0)) is not None:
                pass
        if size := session.state["hisparse_available_size"]:
            session.call(hisparse.AllocBuffer([], size))
