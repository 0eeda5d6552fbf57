"""Invariants over fields: the next state is worked out from the last one, and nothing else may change."""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from kvconform.conformance.pools import casts, mapping, rules
from kvconform.conformance.pools.fields import Content
from kvconform.contract.rules import Rule
from kvconform.engine.component import Operation, State
from kvconform.engine.errors import BrokenRuleError, expect
from kvconform.engine.tensors import TensorRecord, bits
from kvconform.engine.values import Data, Value, difference, within

ALL_LAYERS = slice(None)


class Rows(NamedTuple):
    """Integers `[layers, tokens, heads, dim]`, and a mask of those that the contract fixes."""

    values: Tensor
    known: Tensor

    @classmethod
    def exactly(cls, values: Tensor) -> "Rows":
        return cls(bits(values), torch.ones(values.shape, dtype=torch.bool))

    @classmethod
    def cast(cls, record: TensorRecord, dtype: str, scale: float | None = None) -> "Rows":
        values, known = casts.by_pytorch(record.tensor()[None], getattr(torch, dtype), scale)
        return cls(bits(values), known)

    def take(self, index: object) -> "Rows":
        return Rows(self.values[index], self.known[index])  # type: ignore[index]

    def check(self, rule: Rule, name: str, seen: Data) -> None:
        actual = bits(seen.tensor).cpu()
        due = torch.where(self.known.reshape(actual.shape), self.values.reshape(actual.shape), actual)
        expect_bits(rule, name, due, seen)


def expect_bits(rule: Rule, name: str, due: Tensor, seen: Data) -> None:
    if found := difference(replace(seen, tensor=due.view(seen.tensor.dtype)), seen):
        raise BrokenRuleError(rule, within(name, found))


def one_layer(number: int) -> slice:
    return slice(number, number + 1)


class Expectation:
    """Reads see the state before the step. What padding slot 0 holds is not known, and writes to it do not count."""

    def __init__(self, before: State, after: State) -> None:
        self._before, self._after = before, after
        self._due = {name: bits(old.tensor) for name, old in before.items() if isinstance(old, Content)}

    def __contains__(self, name: str) -> bool:
        return name in self._due

    def read(self, name: str, slots: list[int], layers: slice = ALL_LAYERS) -> Rows:
        at = self._before[name].places(slots)
        values = bits(self._before[name].tensor)[layers][:, at]
        return Rows(values, (at >= 0)[None, :, None, None].expand(values.shape))

    def write(self, name: str, slots: list[int], rows: Rows, layers: slice = ALL_LAYERS) -> None:
        at = self._before[name].places(slots)
        values = torch.where(rows.known, rows.values, bits(self._after[name].tensor)[layers][:, at])
        self._due[name] = self._due[name].clone()
        self._due[name][layers][:, at[at >= 0]] = values[:, at >= 0]

    def settle(self, rule: Rule) -> None:
        for name, due in self._due.items():
            expect_bits(rule, name, due, self._after[name])


class FieldInvariants(ABC):
    """It also follows the caller's mapping."""

    def __init__(self) -> None:
        self._mapping: dict[int, int] = {}

    @abstractmethod
    def predict(self, operation: Operation, name: str | None, result: Value, due: Expectation) -> None:
        """Writes to `due` what the operation must change, and checks its result."""

    def mapped(self, slots: list[int]) -> list[int]:
        return [-1 if slot == -1 else self._mapping.get(slot, 0) for slot in slots]

    def check(self, operation: Operation, name: str | None, result: Value, before: State, after: State) -> None:
        match operation:
            case mapping.Register():
                self._mapping = {}
            case mapping.SetEntries(pairs):
                self._mapping |= dict(pairs)
        if after.get("mapping") is not None:
            entries = sorted([key, value] for key, value in self._mapping.items() if value)
            expect(rules.TRANSLATE, "mapping", entries, after["mapping"].to_json(digest=False))
        due = Expectation(before, after)
        self.predict(operation, name, result, due)
        due.settle(operation.rule)
