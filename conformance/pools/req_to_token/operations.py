"""The calls on the request table, as a trace has them."""

from types import SimpleNamespace

from kvconform.conformance.pools import rules
from kvconform.contract.pools import ReqToTokenPool
from kvconform.engine.component import Int, Operation
from kvconform.engine.context import Context
from kvconform.engine.values import Indices, Value


class NewRequest(Operation, frozen=True):
    op, rule = "new_req", rules.TABLE_ALLOC

    def run(self, subject: ReqToTokenPool, context: Context) -> None:
        context.keep(SimpleNamespace(kv=SimpleNamespace(req_pool_idx=None)))


class Alloc(Operation, frozen=True):
    op, rule, returns = "alloc", rules.TABLE_ALLOC, True
    reqs: list[str]

    def run(self, subject: ReqToTokenPool, context: Context) -> Value:
        return subject.alloc([context.named(name) for name in self.reqs])


class AllocRows(Operation, frozen=True):
    op, rule, returns = "alloc_rows", rules.TABLE_ALLOC, True
    need_size: Int

    def run(self, subject: ReqToTokenPool, context: Context) -> Value:
        return subject.alloc_rows(self.need_size)


class Free(Operation, frozen=True):
    op, rule = "free", rules.TABLE_FREE
    req: str

    def run(self, subject: ReqToTokenPool, context: Context) -> None:
        subject.free(context.named(self.req))


class FreeRows(Operation, frozen=True):
    op, rule = "free_rows", rules.TABLE_FREE
    rows: list[Int]

    def run(self, subject: ReqToTokenPool, context: Context) -> None:
        subject.free_rows(list(self.rows))


class Clear(Operation, frozen=True):
    op, rule = "clear", rules.TABLE_CLEAR

    def run(self, subject: ReqToTokenPool, context: Context) -> None:
        subject.clear()


class WriteRun(Operation, frozen=True):
    op, rule = "write", rules.TABLE_CELLS
    row: Int
    start: Int
    values: list[Int]

    def run(self, subject: ReqToTokenPool, context: Context) -> None:
        run = slice(self.start, self.start + len(self.values))
        subject.write((self.row, run), context.slots("values", self.values))


class WriteCells(Operation, frozen=True):
    op, rule = "write_at", rules.TABLE_CELLS
    rows: list[Int]
    positions: list[Int]
    values: list[Int]

    def run(self, subject: ReqToTokenPool, context: Context) -> None:
        cells = context.integers("rows", self.rows), context.integers("positions", self.positions)
        subject.write(cells, context.slots("values", self.values))


class LastLoc(Operation, frozen=True):
    op, rule, returns = "get_last_loc", rules.TABLE_LAST_LOC, True
    req_pool_indices: list[Int]
    prefix_lens: list[Int]

    def run(self, subject: ReqToTokenPool, context: Context) -> Value:
        rows, lengths = self.req_pool_indices, self.prefix_lens
        result = subject.get_last_loc(
            context.integers("req_pool_indices", rows), context.integers("prefix_lens", lengths)
        )
        return Indices(result, lambda at: f"request {at} (row {rows[at]}, length {lengths[at]})")


ALL: list[type[Operation]] = [NewRequest, Alloc, AllocRows, Free, FreeRows, Clear, WriteRun, WriteCells, LastLoc]
