"""What a scheduler and a cache do with the window side of an allocator."""

from kvconform.conformance.allocators import operations as op
from kvconform.conformance.allocators.moves import append, cut, extends, last_slot, rows_of
from kvconform.conformance.allocators.page_starts import free
from kvconform.engine.scenario import Move, Session


class Slide(Move, frozen=True):
    """Frees the peers of a row's first tokens, whether or not they still have any."""

    request: int
    num_tokens: int

    def play(self, session: Session) -> None:
        free(session, op.FreeSwa(rows_of(session)[self.request][: self.num_tokens]))


class SlideSegment(Move, frozen=True):
    """Frees, as one segment, the peers of a row's next whole pages that still have any."""

    request: int
    num_pages: int

    def play(self, session: Session) -> None:
        row, size = rows_of(session)[self.request], session.config.page_size
        mapped = [bool(peer) for peer in session.state["swa_mapping"].tensor[row[::size]]] + [False]
        first = mapped.index(True) if any(mapped) else 0
        end = min(mapped.index(False, first), first + self.num_pages)
        session.call(op.FreeSwaSegment(row[first * size : end * size], first * size))


class GrowWithTail(Move, frozen=True):
    """Of the new pages, the first `skipped_pages` get no peers."""

    request: int
    num_tokens: int
    skipped_pages: int = 0

    def play(self, session: Session) -> None:
        if extends(session):
            row, page_size = rows_of(session)[self.request], session.config.page_size
            tail = max(self.num_tokens - -len(row) % page_size - self.skipped_pages * page_size, 0)
            operation = op.AllocExtendSwaTail([len(row)], [len(row) + self.num_tokens], [last_slot(row)], tail)
            append(session, operation, {self.request: self.num_tokens})


class LookUp(Move, frozen=True):
    """Translates a row, with the two keys that pad a batch."""

    request: int

    def play(self, session: Session) -> None:
        session.call(op.Translate([-1, *rows_of(session)[self.request], 0]))


class HandOver(Move, frozen=True):
    """Moves the peers of one row's first pages to another row, as a cache does when it revives a tombstone."""

    giver: int
    taker: int

    def play(self, session: Session) -> None:
        giver, taker = rows_of(session)[self.giver], rows_of(session)[self.taker]
        shared = min(len(giver), len(taker))
        shared -= shared % session.config.page_size
        if shared and self.giver != self.taker:
            free(session, op.FreeSwa(taker[:shared]))
            peers = session.call(op.Translate(giver[:shared])).tensor.tolist()
            session.call(op.SetMapping(taker[:shared], peers))
            session.call(op.ClearMapping(giver[:shared]))


class FinishSideBySide(Move, frozen=True):
    """Frees a row's window side, then its full side: whole, or in `pieces` as `cut` reads them."""

    request: int
    pieces: list[tuple[int, int]] | None = None

    def play(self, session: Session) -> None:
        row = rows_of(session).pop(self.request, [])
        free(session, op.FreeSwa(row))
        free(session, op.FreeFull(row) if self.pieces is None else op.FreeFullSegments(cut(row, self.pieces)))
