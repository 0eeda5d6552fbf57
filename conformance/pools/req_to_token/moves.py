"""What a scheduler does with the request table. Rows and positions wrap around, so a move fits any table."""

from collections.abc import Hashable

from kvconform.conformance.pools.req_to_token import operations as op
from kvconform.engine.scenario import Move, Session


class _Caller:
    def __init__(self) -> None:
        self.has_row: dict[str, bool] = {}
        self.bare_rows: list[int] = []


def holders(session: Session) -> Hashable:
    """Rows are alike, so for a search a state is which requests have one, and how many others are taken."""
    caller = session.memory(_Caller)
    return frozenset(name for name, has_row in caller.has_row.items() if has_row), len(caller.bare_rows)


class Admit(Move, frozen=True):
    requests: list[int]

    def play(self, session: Session) -> None:
        has_row, names = session.memory(_Caller).has_row, [f"r{number}" for number in dict.fromkeys(self.requests)]
        for name in names:
            if name not in has_row:
                session.call(op.NewRequest(), name)
                has_row[name] = False
        if session.call(op.Alloc(names)) is not None:
            has_row.update(dict.fromkeys(names, True))


class Finish(Move, frozen=True):
    request: int

    def play(self, session: Session) -> None:
        has_row, name = session.memory(_Caller).has_row, f"r{self.request}"
        if has_row.get(name):
            session.call(op.Free(name))
            has_row[name] = False


class TakeRows(Move, frozen=True):
    count: int

    def play(self, session: Session) -> None:
        session.memory(_Caller).bare_rows += session.call(op.AllocRows(self.count)) or []


class ReturnRows(Move, frozen=True):
    """Of those from `TakeRows`, the latest first."""

    count: int

    def play(self, session: Session) -> None:
        held = session.memory(_Caller).bare_rows
        session.call(op.FreeRows([held.pop() for _ in range(min(self.count, len(held)))]))


class Reset(Move, frozen=True):
    def play(self, session: Session) -> None:
        session.call(op.Clear())
        session.memory(_Caller).has_row.clear()
        session.memory(_Caller).bare_rows.clear()


def _value(seed: int) -> int:
    """Slots from all over int32's positive range."""
    return (seed + 1) * 2654435761 % (1 << 31)


class Prefill(Move, frozen=True):
    row: int
    start: int
    length: int

    def play(self, session: Session) -> None:
        row, start = self.row % (session.config.size + 1), self.start % session.config.max_context_len
        positions = range(start, min(start + self.length, session.config.max_context_len))
        session.call(op.WriteRun(row, start, [_value(self.length + position) for position in positions]))


class Decode(Move, frozen=True):
    """Writes `(row, position)` cells."""

    cells: list[tuple[int, int]]

    def play(self, session: Session) -> None:
        height, width = session.config.size + 1, session.config.max_context_len
        cells = {(row % height, at % width): _value(row * 7919 + at) for row, at in self.cells}
        session.call(op.WriteCells([row for row, _ in cells], [at for _, at in cells], list(cells.values())))


class LookUp(Move, frozen=True):
    """Asks for the last slot of `(row, length)` prefixes."""

    prefixes: list[tuple[int, int]]

    def play(self, session: Session) -> None:
        height, lengths = session.config.size + 1, session.config.max_context_len + 1
        session.call(op.LastLoc([row % height for row, _ in self.prefixes], [n % lengths for _, n in self.prefixes]))
