"""Runs on the reference what a backend did not get to, and so learns what is missing from its evidence."""

from collections import Counter
from collections.abc import Sequence

from kvconform.contract import Backend
from kvconform.engine.errors import EXPECTED, BadInputError, UnsupportedError
from kvconform.engine.runner import run
from kvconform.engine.scenario import Call, Scenario
from kvconform.reference.backend import REFERENCE
from kvconform.verdict.model import Withheld


def add_rest(withheld: Withheld, scenario: Scenario, target: Backend, made: Sequence[Call] = ()) -> None:
    """Adds what follows the calls that were made.

    The last of those failed and is waived. Its operation is thus known to be broken, and is not missing.
    """
    waived = made[-1].operation.op if made else None
    operations, rules = Counter(withheld.operations), set(withheld.rules)
    for op, held_to in _on_reference(scenario, target)[len(made) :]:
        withheld.steps += 1
        if op != waived:
            operations[op] += 1
            rules |= held_to
    withheld.operations, withheld.rules = dict(operations), sorted(rules)


def _on_reference(scenario: Scenario, target: Backend) -> list[tuple[str, set[str]]]:
    """Gives the operation of each call that `target` would get to, with the ids of the rules that it is held to."""
    calls: list[tuple[str, set[str]]] = []

    def close_the_last() -> None:
        if calls:
            calls[-1][1].update(EXPECTED.get())
        EXPECTED.get().clear()

    def witness(call: Call, _: int) -> None:
        close_the_last()
        calls.append((call.operation.op, set()))

    try:
        run(scenario, REFERENCE, target, witness)
    except (BadInputError, UnsupportedError):
        return calls[:-1]
    close_the_last()
    return calls
