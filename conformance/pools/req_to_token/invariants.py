"""Each row has one owner, and what was written reads back."""

from dataclasses import replace

import torch

from kvconform.conformance.pools import rules
from kvconform.conformance.pools.req_to_token import operations as op
from kvconform.engine.component import Operation, State
from kvconform.engine.errors import BrokenRuleError, expect
from kvconform.engine.values import Value, difference, within


class TableInvariants:
    def __init__(self, size: int) -> None:
        self._size = size
        self._handed_out: list[int] = []
        self._row_of: dict[str | None, int] = {}

    def check(self, operation: Operation, name: str | None, result: Value, before: State, after: State) -> None:
        self._follow_rows(operation, name, result)
        every_row = sorted(self._handed_out + after["free_slots"])
        expect(rules.TABLE_ONE_OWNER, "rows handed out or free", list(range(1, self._size + 1)), every_row)
        expect(rules.TABLE_ONE_OWNER, "available_size", len(after["free_slots"]), after["available_size"])
        _check_cells(operation, result, before, after)

    def _follow_rows(self, operation: Operation, name: str | None, result: Value) -> None:
        match operation:
            case op.NewRequest():
                self._row_of.pop(name, None)
            case op.AllocRows() if result is not None:
                self._handed_out += result
            case op.Alloc(requests) if result is not None:
                for request, row in zip(requests, result, strict=True):
                    self._handed_out += [row] * (request not in self._row_of)
                    expect(rules.TABLE_ONE_OWNER, f"row of {request}", self._row_of.setdefault(request, row), row)
            case op.Free() | op.FreeRows():
                freed = {self._row_of.pop(operation.req)} if isinstance(operation, op.Free) else set(operation.rows)
                self._handed_out = [row for row in self._handed_out if row not in freed]
            case op.Clear():
                self._handed_out = []


def _check_cells(operation: Operation, result: Value, before: State, after: State) -> None:
    table, first = before["req_to_token"].tensor.clone(), before["req_to_token"].first_slot
    match operation:
        case op.WriteRun(row, start, values):
            table[row - first, start : start + len(values)] = torch.tensor(values, dtype=torch.int32)
        case op.WriteCells(rows, positions, values):
            table[[row - first for row in rows], positions] = torch.tensor(values, dtype=torch.int32)
        case op.LastLoc(rows, lengths):
            due = [
                int(table[row - first, length - 1]) if length else -1 for row, length in zip(rows, lengths, strict=True)
            ]
            expect(rules.TABLE_LAST_LOC, "result", due, result.tensor.tolist())
    if found := difference(replace(after["req_to_token"], tensor=table), after["req_to_token"]):
        raise BrokenRuleError(rules.TABLE_CELLS, within("req_to_token", found))
