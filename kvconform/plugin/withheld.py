"""Runs on the reference what a backend did not get to, and so learns what is missing from its evidence."""

from collections import Counter
from contextlib import suppress
from dataclasses import replace

from kvconform.contract import Backend
from kvconform.contract.configs import DTYPE_NAMES
from kvconform.engine.errors import BadInputError, UnsupportedError
from kvconform.engine.runner import Run, run
from kvconform.engine.scenario import Order, Scenario
from kvconform.reference.backend import REFERENCE
from kvconform.verdict.model import Withheld


def add_rest(withheld: Withheld, scenario: Scenario, target: Backend, num_made: int) -> None:
    """Adds what follows the first `num_made` calls of a scenario."""
    if whole := _on_reference(scenario, target):
        rest = [call for call in whole.calls[num_made:] if not scenario.lacks(target, call.operation)]
        withheld.steps += len(rest)
        withheld.operations = dict(Counter(withheld.operations) + Counter(call.operation.op for call in rest))
        if not any(scenario.lacks(target, call.operation) for call in whole.calls):
            withheld.rules = sorted({*withheld.rules, *whole.rules})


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
        add_rest(withheld, scenario.in_any_order() if order == "any" else scenario, target, 0)
    if any_page.unsupported(scenario.config):  # The rules of casts do depend on the dtype.
        withheld.rules = []
    return withheld if withheld.steps else None


def _on_reference(scenario: Scenario, target: Backend) -> Run | None:
    reference = replace(REFERENCE, profile=target.profile)
    with suppress(BadInputError, UnsupportedError):
        return run(scenario, reference, reference)
    return None
