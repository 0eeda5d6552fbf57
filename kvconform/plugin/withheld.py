"""Runs on the reference what a backend did not get to, and so learns what is missing from its evidence."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from kvconform.contract import Backend
from kvconform.contract.configs import DTYPE_NAMES
from kvconform.engine.errors import EXPECTED, BadInputError, UnsupportedError
from kvconform.engine.runner import run
from kvconform.engine.scenario import Call, Order, Scenario
from kvconform.reference.backend import REFERENCE
from kvconform.verdict.model import Withheld


def add_rest(withheld: Withheld, scenario: Scenario, target: Backend, made: Sequence[Call] = ()) -> None:
    """Adds what follows the calls that were made.

    The last of those failed and is waived. Its operation is thus known to be broken, and is not missing.
    """
    waived = made[-1].operation.op if made else None
    operations, rules = Counter(withheld.operations), set(withheld.rules)
    for call, held_to in _on_reference(scenario, target)[len(made) :]:
        if not scenario.lacks(target, call.operation):
            withheld.steps += 1
            if call.operation.op != waived:
                operations[call.operation.op] += 1
                rules |= held_to
    withheld.operations, withheld.rules = dict(operations), sorted(rules)


def of_unsupported(scenario: Scenario, target: Backend, order: Order) -> Withheld | None:
    """Gives what the scenario has that applies to `target` all the same.

    Calls are the same at any page size and in any dtype of 16 bits or more, so those limits excuse none. Any other
    limit of the declaration does: fp8, `debug` and each option bring calls and rules of their own.
    """
    wide = [name for name in DTYPE_NAMES if not name.startswith("float8")]
    any_page = replace(target, page_sizes=None, checks_calls=False)
    if replace(any_page, dtypes=[*target.dtypes, *wide]).unsupported(scenario.config):
        return None
    withheld = Withheld()
    with suppress(UnsupportedError):
        add_rest(withheld, scenario.in_any_order() if order == "any" else scenario, target)
    if any_page.unsupported(scenario.config):  # The rules of casts do depend on the dtype.
        withheld.rules = []
    return withheld if withheld.steps else None


def _on_reference(scenario: Scenario, target: Backend) -> list[tuple[Call, set[str]]]:
    """Gives each call with the ids of the rules that `target` would be held to in it."""
    reference, before_each = replace(REFERENCE, profile=target.profile), []

    def witness(*_: object) -> None:
        before_each.append(set(EXPECTED.get()))
        EXPECTED.get().clear()

    with suppress(BadInputError, UnsupportedError):
        done = run(scenario, reference, replace(reference, keeps_padding_slot=target.keeps_padding_slot), witness)
        return list(zip(done.calls, [*before_each[1:], done.rules], strict=False))
    return []
