"""What the searches of all allocators have in common: the moves of one request, and when two states are the same."""

from collections.abc import Hashable

from kvconform.conformance.allocators import moves
from kvconform.engine.scenario import Move, Session

_TABLES = ("swa_mapping", "hisparse_mapping", "swa_page_table")


def moves_of_a_row(page_size: int, reset: type[Move] = moves.Reset, grow: type[moves.Grow] = moves.Grow) -> list[Move]:
    """A free of an empty row and the end of a group that is not open change nothing, and are calls all the same."""
    growing = [grow([(0, page_size + 1)]), moves.decode([0])]
    return [reset(), *growing, moves.RollBack(0, 1), moves.Finish([0]), moves.BeginGroup(), moves.EndGroup()]


def state(session: Session) -> Hashable:
    """Pages are alike, so a state is the counts of free slots, the lengths of the rows, and which slots have peers."""
    caller = session.memory(moves.Caller)
    counts = tuple(value for value in session.state.values() if isinstance(value, int))
    rows = tuple((request, _peers(session, row)) for request, row in sorted(caller.rows.items()) if row)
    return counts, caller.in_group, rows


def _peers(session: Session, row: list[int]) -> Hashable:
    """For each slot of the row's pages, whether each table has an entry. A row that was cut back leaves some."""
    page_size, ratio = session.config.page_size, session.state.get("compress_ratio", 1)
    slots = [*row, *range(row[-1] + 1, row[-1] + 1 + -len(row) % page_size)]
    units = dict(zip(_TABLES, (1, ratio, page_size), strict=True))
    tables = [(session.state[name].tensor.tolist(), units[name]) for name in _TABLES if name in session.state]
    return len(row), tuple(table[slot // unit] > 0 for table, unit in tables for slot in slots)
