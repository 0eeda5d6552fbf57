"""What a scheduler and a cache do with the unified allocator, beyond what they do with any other."""

from kvconform.conformance.allocators import operations as op
from kvconform.conformance.allocators.moves import close_group, cut, rows_of
from kvconform.conformance.allocators.unified import operations as unified
from kvconform.engine.scenario import Move, Session


class Slide(Move, frozen=True):
    """Frees the window side of a piece of a row, whether or not it still has one."""

    request: int
    start: int
    num_tokens: int
    with_position: bool = False

    def play(self, session: Session) -> None:
        (piece,) = cut(rows_of(session)[self.request], [(self.start, self.num_tokens)])
        session.call(unified.FreeSwa(piece.indices, piece.start_pos if self.with_position else None))


class Flush(Move, frozen=True):
    def play(self, session: Session) -> None:
        session.call(unified.Flush())


class LookUp(Move, frozen=True):
    """Translates a row on both sides, with the slot that pads a batch."""

    request: int

    def play(self, session: Session) -> None:
        for translate in (unified.TranslateFull, unified.TranslateWindow):
            session.call(translate([*rows_of(session)[self.request], 0]))


class HandOver(Move, frozen=True):
    """Moves the window pages of one row to another, as a cache does when it revives a tombstone."""

    giver: int
    taker: int

    def play(self, session: Session) -> None:
        giver, taker, page_size = rows_of(session)[self.giver], rows_of(session)[self.taker], session.config.page_size
        table = session.state["swa_page_table"].tensor
        places = [
            page * page_size + offset
            for page in range(min(len(giver), len(taker)) // page_size)
            if table[giver[page * page_size] // page_size] > 0
            for offset in range(page_size)
        ]
        if places and self.giver != self.taker:
            session.call(unified.FreeSwa([taker[at] for at in places]))
            session.call(unified.Transfer([taker[at] for at in places], [giver[at] for at in places]))


class Drain(Move, frozen=True):
    """Takes what is available until even an urgent flush gives no page. That shows the order of every list."""

    def play(self, session: Session) -> None:
        close_group(session)
        while session.call(op.Alloc(session.state["available_size"] or session.config.page_size)) is not None:
            pass
