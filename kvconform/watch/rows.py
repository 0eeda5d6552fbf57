"""Follows the request table: who has each row, and which pages the row names."""

import mmap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from kvconform.contract.rules import Rule
from kvconform.optimized.device import upload
from kvconform.watch import rules
from kvconform.watch.allocator import AllocatorWatch
from kvconform.watch.findings import Moment
from kvconform.watch.journal import Array, Journal, Reading, id_of, ranges
from kvconform.watch.taps import Group, Observer, Taps
from kvconform.watch.tree import TreeWatch, node_of

After = Callable[[Any], None]
_CELLS_OF_A_STEP, _CELLS_OF_A_ROW = 1024, 64
"""Rows that no call has changed are read again in turn: so many cells in each step, with a least charge for a row."""
_FEW_ROWS = _CELLS_OF_A_STEP // _CELLS_OF_A_ROW
"""So few rows are read at the end of a batch even if no call has changed one."""


@dataclass
class Holder:
    req: Any
    took: Moment


class RowWatch:
    """It keeps a copy of the page numbers in each row, and reads from the table only the cells that are new."""

    def __init__(
        self, table: Any, allocator: AllocatorWatch, tree: TreeWatch | None, journal: Journal, taps: Taps
    ) -> None:
        self._table, self._allocator, self._tree, self._journal = table, allocator, tree, journal
        self._pages, self._page_size = allocator.pages, allocator.pages.page_size
        num_rows, self._width = table.req_to_token.shape
        self.holders: dict[int, Holder] = {}
        self.ended: dict[str | None, Moment] = {}
        """Where requests have given back their rows since the last check."""
        self.beams: list[Any] = []
        """The requests with a beam search. They share pages with rows that have no request."""
        self._taken: set[int] = set()
        self._lengths, self._protected = np.zeros(num_rows, np.int64), np.zeros(num_rows, np.int64)
        self._written: dict[int, Moment] = {}
        self._credit = self._next_swept = 0
        # From here on the fields are the ledger's, and lag until the journal is played.
        self.names = np.full(num_rows, None, object)
        self._num_columns = np.zeros(num_rows, np.int64)
        shape = num_rows, -(-self._width // self._page_size)
        self.copy = np.ndarray(shape, np.int32, mmap.mmap(-1, 4 * shape[0] * shape[1], access=mmap.ACCESS_COPY))
        """The system gives this memory as it is touched, so a long context costs nothing until a request has one."""
        observers: dict[str, Observer] = {"alloc": self._alloc, "alloc_rows": self._alloc_rows, "free": self._free}
        taps.add(table, {**observers, "free_rows": self._free_rows, "clear": self._clear}, Group())
        taps.add(table, {"write": self._write})

    # The taps

    def _alloc(self, reqs: Sequence[Any]) -> After:
        new, moment = [req for req in reqs if req.kv.req_pool_idx is None], self._journal.moment(of_a_request=False)

        def after(rows: Any) -> None:
            for req in new if rows is not None else ():
                row, took = req.kv.req_pool_idx, Moment(moment.step, moment.lines, id_of(req))
                if row in self._taken:
                    first = self.holders[row].took if row in self.holders else None
                    self._report(rules.TWO_OWNERS, took.request, f"row {row} is handed out while in use", first, took)
                    self.forget(row, took)
                self._taken.add(row)
                self._journal.status.rows += 1
                if getattr(req, "beam_group", None) is None:
                    self.holders[row], self._lengths[row] = Holder(req, took), 0
                    self._journal.later(self.names.__setitem__, row, took.request)
                else:
                    self.beams.append(req)

        return after

    def _alloc_rows(self, need_size: int) -> After:
        return lambda rows: self._taken.update(rows or ())

    def _free(self, req: Any) -> After | None:
        self.beams = [each for each in self.beams if each is not req]
        return None if req.kv.req_pool_idx is None else self._free_rows([req.kv.req_pool_idx])

    def _free_rows(self, indices: Sequence[int]) -> After:
        moment, due, took = self._journal.moment(), self._table.available_size() + len(indices), None
        for row in indices:
            if row not in self._taken:
                self._report(rules.DOUBLE_FREE, moment.request, f"row {row} is freed, and not in use", None, moment)
            self._taken.discard(row)
            took = self.holders[row].took if row in self.holders else None
            self.forget(row, moment)

        def after(_: Any) -> None:
            if self._table.available_size() < due:
                message = f"row {indices[-1]} is freed, and missing from the free list"
                self._report(rules.ROW_LEAK, moment.request, message, took, moment)

        return after

    def _clear(self) -> None:
        moment = self._journal.moment()
        for row in list(self.holders):
            self.forget(row, moment)
        self._taken.clear()

    def _write(self, indices: Any, values: Any) -> None:
        if isinstance(indices, tuple) and isinstance(indices[0], int) and indices[0] in self.holders:
            self._written[indices[0]] = self._journal.moment()

    def forget(self, row: int, moment: Moment | None) -> None:
        if (holder := self.holders.pop(row, None)) is not None:
            self._written.pop(row, None)
            self._journal.later(self._cut, row, 0, moment)
            if moment is not None:
                self.ended[holder.took.request] = moment

    def _report(self, rule: Rule, request: str | None, message: str, took: Moment | None, lost: Moment | None) -> None:
        self._journal.later(lambda: self._journal.report(rule, request, message, took=took, lost=lost))

    def end_all_but(self, running: set[int]) -> None:
        """Reports each row whose request has finished, or is not among these `id`s."""
        for row in [
            row
            for row, holder in self.holders.items()
            if id(holder.req) not in running
            or holder.req.finished_reason is not None
            or holder.req.kv.req_pool_idx != row
        ]:
            took = self.holders[row].took
            self._report(rules.ROW_LEAK, took.request, f"it no longer runs, and still has row {row}", took, None)
            self.forget(row, None)

    def read(self, batch: Sequence[Any] | None) -> None:
        """Notes the cells that are new. It is called as a batch starts, with its requests, and as one ends."""
        if batch is None and self._journal.is_quiet and not self._written and len(self.holders) > _FEW_ROWS:
            return
        rows = np.fromiter(self.holders, np.int64, len(self.holders))
        kvs = [holder.req.kv for holder in self.holders.values()]
        lengths = np.minimum(np.array([kv.kv_allocated_len for kv in kvs], np.int64), self._width)
        protected = np.array([kv.cache_protected_len for kv in kvs], np.int64)
        starts = self._lengths[rows]
        is_changed = (starts == 0) | (starts > lengths) | (protected != self._protected[rows])
        written, self._written = self._written, {}
        if written:
            is_changed |= np.isin(rows, list(written))
        starts[is_changed] = 0
        self._lengths[rows], self._protected[rows] = lengths, protected
        changed = [
            (row, length, self._locked_path(self.holders[row].req))
            for row, length in zip(rows[is_changed].tolist(), lengths[is_changed].tolist(), strict=True)
        ]
        starts[self._sweep(lengths)] = 0
        cells = ranges(rows * self._width + starts, rows * self._width + lengths)
        slots = self._journal.read(self._table.req_to_token.view(-1)[upload(cells, self._journal.device)])
        order = [req.kv.req_pool_idx or 0 for req in batch or ()]
        self._journal.later(self._apply, cells, slots, self._protected.copy(), changed, written, order)
        self._journal.is_quiet = True

    def _locked_path(self, req: Any) -> Reading | None:
        locked = self._tree and self._tree.nodes.get(node_of(req))
        return locked.path if locked else None

    def _sweep(self, lengths: Array) -> list[int]:
        self._credit, swept = min(self._credit, 0) + _CELLS_OF_A_STEP, list[int]()
        while self._credit > 0 and len(swept) < len(lengths):
            self._next_swept = (self._next_swept + 1) % len(lengths)
            swept.append(self._next_swept)
            self._credit -= max(int(lengths[self._next_swept]), _CELLS_OF_A_ROW)
        return swept

    # The ledger's side

    def _cut(self, row: int, num_columns: int, moment: Moment | None) -> None:
        self._unname(self.copy[row, num_columns : self._num_columns[row]].astype(np.int64), moment)
        self.copy[row, num_columns : self._num_columns[row]] = 0
        self._num_columns[row] = num_columns

    def _unname(self, listed: Array, moment: Moment | None) -> None:
        pages = self._pages
        np.subtract.at(pages.named, listed, np.int32(1))
        own = listed[pages.used[listed] & ~pages.in_tree[listed]]
        pages.lost[own] = moment
        pages.doubt(own)

    def _apply(
        self,
        cells: Array,
        slots: Reading,
        protected: Array,
        changed: list[tuple[int, int, Reading | None]],
        written: dict[int, Moment],
        order: list[int],
    ) -> None:
        pages, page_size = self._pages, self._page_size
        for row, length, _ in changed:
            if -(-length // page_size) < self._num_columns[row]:
                self._cut(row, -(-length // page_size), written.get(row))
        rows, positions = np.divmod(cells, self._width)
        columns, offsets = np.divmod(positions, page_size)
        seen = pages.of(slots.values)
        is_new = (offsets == 0) & (self.copy[rows, columns] != seen)
        self._name(rows[is_new], columns[is_new], seen[is_new], written, order)
        self._allocator.name_findings()

        held = self.copy[rows, columns]
        is_own = positions >= protected[rows]
        is_wrong = (slots.values != held * page_size + offsets) | ~pages.used[held] | (is_own == pages.in_tree[held])
        is_wrong |= is_own & (pages.named[held] > 1)
        if (is_moved := is_new & ~is_own).any():  # The tree's part of a row changes only with the request's lock.
            is_wrong |= is_moved & ~np.isin(rows, [row for row, _, _ in changed])
        if is_wrong.any():
            self._explain(rows[is_wrong], seen[is_wrong])
        for row, _, path in changed:
            if path is not None and (count := protected[row] // page_size):
                named, due = self.copy[row, :count], np.zeros(count, np.int64)
                due[: len(path.values)] = pages.of(path.values[:count])
                self._explain(np.full(np.count_nonzero(named != due), row), named[named != due])
        freed, self._allocator.freed = self._allocator.freed, []
        for listed in freed:
            if len(listed := listed[(pages.named[listed] > 0) & ~pages.used[listed] & (pages.excused[listed] == 0)]):
                self._explain(*self._cells_with(listed))

    def _name(self, rows: Array, columns: Array, listed: Array, written: dict[int, Moment], order: list[int]) -> None:
        pages, old = self._pages, self.copy[rows, columns]
        for row in set(rows[old > 0].tolist()):
            self._unname(old[(rows == row) & (old > 0)].astype(np.int64), written.get(row))
        np.add.at(pages.named, listed, np.int32(1))
        np.maximum.at(self._num_columns, rows, columns + 1)
        self.copy[rows, columns], pages.cell[listed] = listed, rows * self.copy.shape[1] + columns
        is_fresh = pages.turn[listed] > 0
        rows, listed = rows[is_fresh], listed[is_fresh]
        pages.taker[listed] = self.names[rows]
        if self._allocator.window:
            self._allocator.window.name_takers(listed)
        if order and len(rows) > 1:  # An allocation's pages go to the batch's requests in order.
            place = np.full(len(self.names), -1)
            place[order] = np.arange(len(order))
            by_place = np.argsort(place[rows], kind="stable")[np.count_nonzero(place[rows] < 0) :]
            turns = pages.turn[listed[by_place]]
            for at in by_place[1:][(turns[1:] < turns[:-1]) & (turns[1:] >> 32 == turns[:-1] >> 32)][:1]:
                text = f"{{}} in row {rows[at]}, and was handed out for another place in the batch"
                pages.report(rules.STALE_ROW, listed[at : at + 1], text, self.names[rows[at]])
        pages.turn[listed] = 0

    def _cells_with(self, listed: Array) -> tuple[Array, Array]:
        rows = np.flatnonzero(self._num_columns)
        copy = self.copy[rows, : self._num_columns.max()]
        at, columns = np.nonzero(np.isin(copy, listed[listed > 0]))
        return rows[at], copy[at, columns]

    def _explain(self, rows: Array, listed: Array) -> None:
        """Reports these cells, with a finding for each row and cause."""
        pages = self._pages
        is_shared = pages.used[listed] & ~pages.in_tree[listed] & (pages.named[listed] > 1)
        if pages.unreported(listed[is_shared]):
            sharing, shared = self._cells_with(listed[is_shared])
            is_second = self.names[sharing] != pages.taker[shared]
            for row in dict.fromkeys([*sharing[is_second].tolist(), *sharing.tolist()]):
                text = f"{{}} in row {row}, and in another row or place too"
                pages.report(rules.TWO_OWNERS, shared[sharing == row], text, self.names[row])
        for row in dict.fromkeys(rows.tolist()):
            named = listed[rows == row]
            pages.report(rules.STALE_ROW, named[~pages.used[named]], f"{{}} in row {row}, and free", self.names[row])
            pages.report(rules.STALE_ROW, named, f"{{}} in row {row} where the request holds another", self.names[row])
