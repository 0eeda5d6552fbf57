"""How a run can end other than by passing."""

from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from kvconform.contract.rules import Rule


class BadInputError(Exception):
    """A file cannot be used. That says nothing about any backend."""

    def __init__(self, cause: str, line: int | None = None) -> None:
        super().__init__(cause)
        self.line = line

    def in_file(self, path: Path) -> str:
        return f"{path}: {self}" if self.line is None else f"{path}:{self.line}: {self}"


class UnsupportedError(Exception):
    """The scenario needs something that the backend does not declare."""


class Cell(NamedTuple):
    """One box in the picture of a difference: a slot of a result, or a row of a buffer."""

    label: str
    due: str
    seen: str
    pages: tuple[int, int] | None = None
    """The page that is due and the one that is seen, if the box has to do with slots."""


@dataclass(frozen=True)
class Difference:
    where: str
    due: str
    seen: str
    index: tuple[int, ...] = ()
    """Of the first differing element, if a tensor differs."""
    cells: tuple[Cell, ...] = ()
    """That element's surroundings."""


class BrokenRuleError(Exception):
    def __init__(self, rule: Rule, difference: Difference) -> None:
        super().__init__(f"{rule.id}: {difference}")
        self.rule = rule
        self.difference = difference


EXPECTED: ContextVar[set[str]] = ContextVar("EXPECTED")
"""The runner's record of the rules that `expect` has been asked about."""


def expect(rule: Rule, where: str, due: object, seen: object) -> None:
    """For invariants: plain values that must be equal."""
    EXPECTED.get(set()).add(rule.id)
    if due != seen:
        raise BrokenRuleError(rule, Difference(where, str(due), str(seen)))
