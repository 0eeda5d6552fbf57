"""Tells whether two failures are the same one: for the shrinker, and for a report that groups them."""

import re
from typing import NamedTuple

from kvconform.contract import rules
from kvconform.contract.rules import Rule
from kvconform.engine.errors import Difference

_NUMBERS = re.compile(r"-?\d+(?:, -?\d+)*")
_LINE_OF_CODE = re.compile(r"\S:\d+, in \S")


class Cause(NamedTuple):
    """What stays the same when one fault shows in other cases, or in a shorter form of one case."""

    rule: str
    place: str
    """A line of code, or the result or observation that differs, with `N` for each of its indices."""
    kind: str = ""
    """The type of an exception, or the signal or exit code of a crash."""


def cause(rule: Rule, difference: Difference) -> Cause:
    """Gives a key that is equal for failures of one cause. An exception's message is no part of it."""
    # A loop that never ends is stopped at any of its lines, so the place of a hang is its function.
    exact = _LINE_OF_CODE.search(difference.where) and rule != rules.IN_TIME
    place = difference.where if exact else _NUMBERS.sub("N", difference.where)
    if rule == rules.COMPLETES:
        return Cause(rule.id, place, difference.seen.partition(": ")[0])
    return Cause(rule.id, place, difference.seen if rule == rules.NO_CRASH else "")
