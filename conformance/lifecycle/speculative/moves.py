"""The steps of a server that decodes speculatively. Each reserves what it needs, and skips a request with no room."""

from itertools import count, islice
from random import Random
from typing import Literal

from kvconform.conformance.lifecycle.speculative import operations as op
from kvconform.engine.errors import BadInputError
from kvconform.engine.scenario import Move, Session

Finder = Literal["runs", "uniform", "known"]
"""The function that finds a verify step's windows. With "known", the step calls none."""


class _Server:
    """Holds the rows, and hands out pages at random, so that no row's slots follow from its positions."""

    def __init__(self) -> None:
        self.lengths: dict[int, int] = {}
        """How many tokens each row's request has committed."""
        self.slots: dict[int, dict[int, int]] = {}
        """For each row, the slot at each position that was reserved. Of a long prompt only the end is."""
        self.tokens = count(1)
        self._used_pages: set[int] = set()
        self._random = Random(0)

    def reserve(self, session: Session, ends: dict[int, int], always: bool = False) -> None:
        """Grows these rows to their ends, in whole pages. A row that is long enough has an empty run."""
        page_size, starts, stops, slots = session.config.page_size, [], [], []
        for row, end in ends.items():
            cells = self.slots[row]
            start = next(reversed(cells)) + 1 if cells else max(self.lengths[row] - 1, 0) // page_size * page_size
            new = [slot for _ in range(start, end, page_size) for slot in self._new_page(session)]
            cells.update(enumerate(new, start))
            starts.append(start)
            stops.append(start + len(new))
            slots += new
        if slots or (always and ends):
            session.call(op.Reserve(list(ends), starts, stops, slots))

    def _new_page(self, session: Session) -> range:
        page_size = session.config.page_size
        num_pages = session.config.size // page_size
        if len(self._used_pages) == num_pages:
            raise BadInputError("the pool is too small for these moves, which use no page twice")
        while (page := self._random.randint(1, num_pages)) in self._used_pages:
            pass
        self._used_pages.add(page)
        return range(page * page_size, (page + 1) * page_size)

    def write(self, session: Session, slots: list[int]) -> None:
        session.call(op.WriteKv(slots, list(islice(self.tokens, len(slots)))))

    def admit(self, session: Session, prompts: dict[int, int], ahead: int = 0) -> None:
        """Gives these rows to new requests, and writes the last page of each prompt."""
        self.lengths |= prompts
        self.slots |= {row: {} for row in prompts}
        width = _room(session)
        self.reserve(session, {row: min(length + ahead, width) for row, length in prompts.items()})
        self.write(session, [slot for row in prompts for at, slot in self.slots[row].items() if at < prompts[row]])

    def batch(self, session: Session, rows: list[int], ahead: dict[int, int] | int) -> tuple[list[int], list[int]]:
        """Reserves so many positions past each prefix. Gives the rows that have the room, and their lengths."""
        live = [row for row in rows if row in self.lengths]
        ends = {row: self.lengths[row] + (ahead if isinstance(ahead, int) else ahead[row]) for row in live}
        ends = {row: end for row, end in ends.items() if end <= _room(session)}
        self.reserve(session, ends)
        return list(ends), [self.lengths[row] for row in ends]

    def windows(self, rows: list[int], width: int) -> list[int]:
        return [self.slots[row][self.lengths[row] + token] for row in rows for token in range(width)]


def _room(session: Session) -> int:
    """Counts the positions of a row that whole pages can fill."""
    return int(session.config.max_context_len // session.config.page_size * session.config.page_size)


class Admit(Move, frozen=True):
    """New requests take these rows. Each is a row and a prompt's length, and reserves `ahead` more positions."""

    prompts: list[tuple[int, int]]
    ahead: int = 0

    def play(self, session: Session) -> None:
        session.memory(_Server).admit(session, dict(self.prompts), self.ahead)


class ReserveAhead(Move, frozen=True):
    """The scheduler's reserve, which it makes even if some rows, or all, need nothing."""

    rows: list[int]
    ahead: int

    def play(self, session: Session) -> None:
        server, width = session.memory(_Server), _room(session)
        ends = {row: min(server.lengths[row] + self.ahead, width) for row in self.rows if row in server.lengths}
        server.reserve(session, ends, always=True)


class Draft(Move, frozen=True):
    """A draft model finds the slots of its branches, and writes them."""

    rows: list[int]
    topk: int
    num_steps: int
    by: Literal["prepare", "parts"] = "prepare"
    """With "parts", it calls the one function that its page size needs."""

    def play(self, session: Session) -> None:
        server, page_size = session.memory(_Server), session.config.page_size
        topk, num_steps = max(self.topk, 1), max(self.num_steps, 1)
        is_paged = topk > 1 and page_size > 1
        tails = {row: length % page_size for row, length in server.lengths.items()}
        num_pages = {row: -(-(tail + num_steps) // page_size) for row, tail in tails.items()}
        paged = {row: topk * num_pages[row] * page_size - tail for row, tail in tails.items()}
        rows, seq_lens = server.batch(session, self.rows, paged if is_paged else topk * num_steps)
        if not rows:
            return
        if self.by == "prepare":
            slots = session.call(op.PrepareDraft(rows, seq_lens, topk, num_steps))["out_cache_loc"]
            server.write(session, slots.tensor.tolist())
        elif is_paged:
            bases = [server.lengths[row] - tails[row] for row in rows]
            session.call(
                op.CopyTails(rows, bases, [tails[row] for row in rows], [*map(num_pages.__getitem__, rows)], topk)
            )
        else:
            server.write(session, session.call(op.ReadContiguous(rows, seq_lens, topk, num_steps)).tensor.tolist())


class ReadRagged(Move, frozen=True):
    """Finds the slots of a verify step in which each request has a number of tokens of its own, up to `width`."""

    requests: list[tuple[int, int]]
    width: int

    def play(self, session: Session) -> None:
        width = max(self.width, 1)
        counts = {row: min(length, width) for row, length in self.requests}
        rows, starts = session.memory(_Server).batch(session, list(counts), counts)
        if rows:
            ends = [start + counts[row] for row, start in zip(rows, starts, strict=True)]
            session.call(op.ReadRuns(rows, starts, ends, width))


class _Verifying(Move, frozen=True):
    """A step that has a verify step's outcome. Each request is a row and the drafts that it accepts, from 1 on."""

    requests: list[tuple[int, list[int]]]
    width: int

    def play(self, session: Session) -> None:
        server, width, drafts = session.memory(_Server), max(self.width, 1), dict(self.requests)
        rows, seq_lens = server.batch(session, list(drafts), width)
        paths = [sorted({0, *(draft for draft in drafts[row] if draft < width)}) for row in rows]
        if rows:
            indices = [[request * width + token for token in path] for request, path in enumerate(paths)]
            self.finish(session, rows, seq_lens, server.windows(rows, width), indices)

    def finish(
        self, session: Session, rows: list[int], seq_lens: list[int], slots: list[int], paths: list[list[int]]
    ) -> None:
        raise NotImplementedError


def _padded(paths: list[list[int]], depth: int = 0) -> list[list[int]]:
    depth = max(depth, *map(len, paths))
    return [path + [-1] * (depth - len(path)) for path in paths]


class Verify(_Verifying, frozen=True):
    """A whole verify step: it finds the windows, writes them, moves the accepted tokens and commits them."""

    depth: int = 0
    """The least number of accept indices for each request."""
    by: Finder = "known"
    reuses_a_row: bool = False
    """The first request has finished, and a new one takes its row before the move."""

    def finish(
        self, session: Session, rows: list[int], seq_lens: list[int], slots: list[int], paths: list[list[int]]
    ) -> None:
        server, width, counts = session.memory(_Server), len(slots) // len(rows), [*map(len, paths)]
        if self.by == "uniform":
            slots = session.call(op.ReadWindows(rows, seq_lens, width)).tensor.tolist()
        elif self.by == "runs":
            ends = [seq_len + width for seq_len in seq_lens]
            slots = session.call(op.ReadRuns(rows, seq_lens, ends, width)).tensor.tolist()
        server.write(session, slots)
        server.lengths |= {row: seq_len + more for row, seq_len, more in zip(rows, seq_lens, counts, strict=True)}
        arguments = _padded(paths, min(self.depth, width)), slots, [each - 1 for each in counts], rows, seq_lens
        if self.reuses_a_row:
            server.admit(session, {rows[0]: seq_lens[0] + 1}, width)
        session.call(op.MoveAfterReuse(*arguments, rows[:1]) if self.reuses_a_row else op.MoveAccepted(*arguments))


class FindSources(_Verifying, frozen=True):
    """Packs the accepted slots. Each index whose place is a multiple of `holes` is -1 too, unless that is 0."""

    holes: int = 0

    def finish(
        self, session: Session, rows: list[int], seq_lens: list[int], slots: list[int], paths: list[list[int]]
    ) -> None:
        places = count(1)
        kept = [[-1 if self.holes and next(places) % self.holes == 0 else each for each in path] for path in paths]
        session.call(op.FillAccepted(_padded(kept), slots))


class FindTargets(_Verifying, frozen=True):
    """Packs the fronts of the windows."""

    def finish(
        self, session: Session, rows: list[int], seq_lens: list[int], slots: list[int], paths: list[list[int]]
    ) -> None:
        session.call(op.FillFronts([*map(len, paths)], slots))


class FindSpare(_Verifying, frozen=True):
    """Works out what a server frees right after the verify step, for a tree and for a chain.

    The requests whose rows are multiples of 3 have finished.
    """

    def finish(
        self, session: Session, rows: list[int], seq_lens: list[int], slots: list[int], paths: list[list[int]]
    ) -> None:
        width, num_correct = len(slots) // len(rows), [len(path) - 1 for path in paths]
        counted = session.call(op.CountSpare(seq_lens, slots, op.flat(paths), num_correct, width))
        split = session.call(op.SplitWindows(num_correct, counted["to_free_num_slots"].tensor.tolist(), slots, width))
        num_kept = [len(path) if row % 3 else 0 for row, path in zip(rows, paths, strict=True)]
        session.call(op.FilterFinished(split["tgt_cache_loc"].tensor.tolist(), num_correct, num_kept))
        flags = [int(token >= len(path)) for path in paths for token in range(width)]
        session.call(op.AlignMask(seq_lens, flags, width))
