"""What a scheduler does with an allocator. A request is a number, and its row starts out empty."""

from collections import defaultdict
from random import Random
from typing import ClassVar

from kvconform.conformance.allocators import operations as op
from kvconform.conformance.allocators.page_starts import free
from kvconform.contract.configs import ExtendingConfig
from kvconform.engine.component import Operation
from kvconform.engine.scenario import Move, Session


class Caller:
    def __init__(self) -> None:
        self.rows: defaultdict[int, list[int]] = defaultdict(list)
        self.in_group = False


def rows_of(session: Session) -> defaultdict[int, list[int]]:
    return session.memory(Caller).rows


def extends(session: Session) -> bool:
    """Otherwise rows grow by `alloc`."""
    config = session.config
    return isinstance(config, ExtendingConfig) and (config.page_size > 1 or config.component != "allocator.swa")


def last_slot(row: list[int]) -> int:
    return row[-1] if row else -1


def append(session: Session, operation: Operation, new_tokens: dict[int, int]) -> None:
    """Makes an allocation, and adds its slots to the rows unless it is refused."""
    if (result := session.call(operation)) is not None:
        slots, done = result.tensor.tolist(), 0
        for request, count in new_tokens.items():
            rows_of(session)[request] += slots[done : done + count]
            done += count


class Grow(Move, frozen=True):
    """One batch of `(request, new tokens)`."""

    extend: ClassVar[type[op.AllocExtend]] = op.AllocExtend

    batch: list[tuple[int, int]]
    decode: bool = False
    """Each request then gains one token."""

    def play(self, session: Session) -> None:
        rows = rows_of(session)
        new = {
            request: 1 if self.decode else count
            for request, count in self.batch
            if self.can_grow(session, rows[request])
        }
        if not new:
            return
        prefix_lens, last_loc = [len(rows[each]) for each in new], [last_slot(rows[each]) for each in new]
        seq_lens = [len(rows[request]) + count for request, count in new.items()]
        if not extends(session):
            append(session, op.Alloc(sum(new.values())), new)
        elif self.decode:
            append(session, op.AllocDecode(seq_lens, last_loc), new)
        else:
            append(session, self.extend(prefix_lens, seq_lens, last_loc), new)

    def can_grow(self, session: Session, row: list[int]) -> bool:
        """A partly filled page that has lost its window page cannot be continued."""
        mapping = session.state.get("swa_mapping")
        return mapping is None or len(row) % session.config.page_size == 0 or bool(mapping.tensor[row[-1]] > 0)


def decode(requests: range | list[int]) -> Grow:
    return Grow([(request, 1) for request in requests], decode=True)


class Reserve(Move, frozen=True):
    """Adds whole pages, by `alloc`, to a row that ends at a page edge."""

    request: int
    num_pages: int

    def play(self, session: Session) -> None:
        page_size = session.config.page_size
        if len(rows_of(session)[self.request]) % page_size == 0:
            append(session, op.Alloc(self.num_pages * page_size), {self.request: self.num_pages * page_size})


class Finish(Move, frozen=True):
    """One `free` of whole rows."""

    requests: list[int]
    shuffle: int = 0
    """If not 0, the seed of the slots' order."""
    one_slot_per_page: bool = False

    def play(self, session: Session) -> None:
        step = session.config.page_size if self.one_slot_per_page else 1
        slots = [slot for request in self.requests for slot in rows_of(session).pop(request, [])[::-step][::-1]]
        if self.shuffle:
            Random(self.shuffle).shuffle(slots)
        free(session, op.Free(slots))


def cut(row: list[int], pieces: list[tuple[int, int]]) -> list[op.Piece]:
    """Each piece is `(tokens skipped before it, its length)`."""
    segments, end = [], 0
    for skipped, length in pieces:
        start, end = end + skipped, end + skipped + length
        segments.append(op.Piece(row[start:end], start))
    return segments


class FinishInPieces(Move, frozen=True):
    """Frees pieces of a row, as `cut` reads them. A page that none of them touches stays allocated for good."""

    request: int
    pieces: list[tuple[int, int]]

    def play(self, session: Session) -> None:
        match cut(rows_of(session).pop(self.request, []), self.pieces):
            case [only]:
                free(session, op.FreeSegment(only.indices, only.start_pos))
            case segments:
                free(session, op.FreeSegments(segments))


class RollBack(Move, frozen=True):
    """Drops a row's last tokens, as after rejected drafts, and frees the pages that only they used."""

    request: int
    num_tokens: int

    def play(self, session: Session) -> None:
        row = rows_of(session)[self.request]
        keep = max(len(row) - self.num_tokens, 0)
        edge = keep + -keep % session.config.page_size
        free(session, op.FreeSegment(row[edge:], edge))
        del row[keep:]


class ToggleGroup(Move, frozen=True):
    def play(self, session: Session) -> None:
        caller = session.memory(Caller)
        session.call(op.GroupEnd() if caller.in_group else op.GroupBegin())
        caller.in_group = not caller.in_group


def close_group(session: Session) -> None:
    if session.memory(Caller).in_group:
        ToggleGroup().play(session)


class BeginGroup(Move, frozen=True):
    def play(self, session: Session) -> None:
        if not session.memory(Caller).in_group:
            ToggleGroup().play(session)


class EndGroup(Move, frozen=True):
    """Closes the free group, whether or not one is open."""

    def play(self, session: Session) -> None:
        session.call(op.GroupEnd())
        session.memory(Caller).in_group = False


class Merge(Move, frozen=True):
    def play(self, session: Session) -> None:
        session.call(op.Merge())


class Reset(Move, frozen=True):
    def play(self, session: Session) -> None:
        session.call(op.Clear())
        rows_of(session).clear()
        session.memory(Caller).in_group = False


class Drain(Move, frozen=True):
    """Takes every free page and asks for one more. That shows the free order with no look at private fields."""

    def play(self, session: Session) -> None:
        close_group(session)
        for size in (session.state["available_size"], session.config.page_size):
            session.call(op.AllocExtend([0], [size], [-1]) if extends(session) else op.Alloc(size))
        if extends(session) and (rest := session.state.get("full_available_size")):
            session.call(op.AllocExtendSwaTail([0], [rest], [-1], swa_tail_len=0))
