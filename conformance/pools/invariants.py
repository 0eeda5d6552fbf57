"""What was written reads back, and nothing else changes."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from kvconform.conformance.pools import casts, layout, rules
from kvconform.conformance.pools import operations as op
from kvconform.conformance.pools.fields import Content
from kvconform.contract.rules import Rule
from kvconform.engine.component import Operation, State
from kvconform.engine.errors import BrokenRuleError
from kvconform.engine.tensors import bits
from kvconform.engine.values import Data, Value, difference, within


class PoolInvariants:
    """It works out the next state from the last one."""

    def __init__(self, config: Any) -> None:
        self._config = config
        self._dtype = getattr(torch, config.dtype)
        self._backups: dict[tuple[str | None, str], tuple[Tensor, Tensor]] = {}

    def check(self, operation: Operation, name: str | None, result: Value, before: State, after: State) -> None:
        for buffer in filter(before.__contains__, layout.row_shapes(self._config)):
            old, new = bits(before[buffer].tensor), bits(after[buffer].tensor)
            due, places = old.clone(), before[buffer].places
            match operation:
                case op.Write(layer_id):
                    layer = layer_id - self._config.start_layer
                    parts = [
                        casts.by_pytorch(x.tensor(), self._dtype, scale) for x, scale in operation.sources()[buffer]
                    ]
                    rows, known = torch.cat([bits(x) for x, _ in parts], -1), torch.cat([mask for _, mask in parts], -1)
                    _write(due[layer, None], new[layer, None], places(operation.slots()), rows[None], known[None])
                case op.MoveSlots(tgt_loc, src_loc):
                    _write(due, new, places(tgt_loc), *_read(old, places(src_loc)))
                case op.Backup(indices):
                    self._backups[name, buffer] = _read(old, places(indices))
                case op.Restore(backup, indices):
                    _write(due, new, places(indices), *self._backups[backup, buffer])
                case op.Read() | op.GetParts():
                    self._check_read(operation, buffer, before[buffer], result)
            _expect(operation.rule, buffer, due, after[buffer])

    def _check_read(self, operation: op.Read | op.GetParts, buffer: str, content: Content, result: Value) -> None:
        rows, known = _read(
            bits(content.tensor)[operation.layer_id - self._config.start_layer, None], content.places(operation.loc)
        )
        if isinstance(operation, op.GetParts):
            seen = Data(
                torch.cat([bits(part.tensor) for part in result.values()], -1).view(result["nope"].tensor.dtype)
            )
        else:
            seen = result[buffer[0]]
        due, exact = casts.by_pytorch(rows[0].view(self._dtype), seen.tensor.dtype, None)
        _expect(rules.READ, "result", torch.where(known[0] & exact, bits(due), bits(seen.tensor)), seen)


def _read(content: Tensor, at: Tensor) -> tuple[Tensor, Tensor]:
    """The rows, and a mask of those that are known. What slot 0 holds is not."""
    return content[:, at], (at >= 0)[None, :, None, None]


def _write(due: Tensor, seen: Tensor, at: Tensor, rows: Tensor, known: Tensor) -> None:
    due[:, at[at >= 0]] = torch.where(known, rows, seen[:, at])[:, at >= 0]


def _expect(rule: Rule, name: str, due_bits: Tensor, seen: Data) -> None:
    if found := difference(replace(seen, tensor=due_bits.view(seen.tensor.dtype)), seen):
        raise BrokenRuleError(rule, within(name, found))
