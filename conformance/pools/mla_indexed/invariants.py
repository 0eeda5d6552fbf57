"""What was written to the index-K buffer reads back, and nothing else changes there."""

from dataclasses import replace
from typing import Any

from kvconform.conformance.pools import operations as pool_op
from kvconform.conformance.pools import queries
from kvconform.conformance.pools.invariants import PoolInvariants
from kvconform.conformance.pools.mla_indexed import operations as op
from kvconform.engine.component import Operation, State
from kvconform.engine.errors import BrokenRuleError
from kvconform.engine.tensors import TensorRecord
from kvconform.engine.values import Value


class IndexedInvariants:
    """The index-K buffer is held to a pool's invariants, as if it were the one buffer of an MLA pool of its own."""

    def __init__(self, config: Any) -> None:
        self._rows, self._index = PoolInvariants(config), PoolInvariants(config)

    def check(self, operation: Operation, name: str | None, result: Value, before: State, after: State) -> None:
        self._rows.check(operation, name, result, before, after)
        states = {"kv": before["index_k"]}, {"kv": after["index_k"]}
        try:
            self._index.check(_on_index(operation), name, {"k": result}, *states)
        except BrokenRuleError as broken:
            where = broken.difference.where.replace("kv", "index_k", 1)
            raise BrokenRuleError(operation.rule, replace(broken.difference, where=where)) from None


def _on_index(operation: Operation) -> Operation:
    match operation:
        case op.SetIndexK(layer_id, loc, index_k):
            rows = TensorRecord(index_k.dtype, [len(loc), 1, index_k.shape[-1]], index_k.base64)
            return pool_op.SetRow(layer_id, loc, rows)
        case op.ReadIndexK(layer_id, loc):
            return pool_op.Read(layer_id, loc)
        case pool_op.MoveSlots() | pool_op.Backup() | pool_op.Restore():
            return operation
    return queries.SizeBytes()  # Any call that changes nothing.
