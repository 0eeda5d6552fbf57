"""How a run can end other than by passing."""

from dataclasses import dataclass
from pathlib import Path

from kvconform.contract.rules import Rule


class BadInputError(Exception):
    """A file cannot be used. That says nothing about any backend."""

    def __init__(self, cause: str, line: int | None = None) -> None:
        super().__init__(cause)
        self.line = line

    def in_file(self, path: Path) -> str:
        return f"{path}: {self}" if self.line is None else f"{path}:{self.line}: {self}"


@dataclass(frozen=True)
class Difference:
    where: str
    due: str
    seen: str
    index: tuple[int, ...] = ()
    """Of the first differing element, if a tensor differs."""


class BrokenRuleError(Exception):
    def __init__(self, rule: Rule, difference: Difference) -> None:
        super().__init__(f"{rule.id}: {difference}")
        self.rule = rule
        self.difference = difference


def expect(rule: Rule, where: str, due: object, seen: object) -> None:
    """For invariants: plain values that must be equal."""
    if due != seen:
        raise BrokenRuleError(rule, Difference(where, str(due), str(seen)))
