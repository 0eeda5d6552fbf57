"""Makes a failed run short: steps first, then batches and lengths, then the config."""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import msgspec

from kvconform.contract import Backend
from kvconform.engine.cause import cause
from kvconform.engine.context import IndexForm
from kvconform.engine.errors import BadInputError, UnsupportedError
from kvconform.engine.runner import Run, run
from kvconform.engine.scenario import Call, Scenario


def shrink(failed: Run, reference: Backend, candidate: Backend, seconds: float) -> Run:
    def attempt(scenario: Scenario) -> Run:
        if reason := scenario.unsupported(candidate):
            raise UnsupportedError(reason)
        return run(scenario, reference, candidate)

    return shrink_by(attempt, failed, seconds)


def shrink_by(attempt: Callable[[Scenario], Run], failed: Run, seconds: float) -> Run:
    """Keeps a reduction only if it is legal, makes no more calls, and fails with the same cause."""
    assert failed.failure is not None
    if failed.failure.in_reference:
        return failed  # What a trace recorded holds for that exact trace only.
    if failed.scenario.order == "any" and isinstance(failed.scenario.steps[0], Call):
        return failed  # Without the reference, nothing would tell that fewer calls are still legal.
    due, best = cause(failed.failure.rule, failed.failure.difference), failed
    deadline = time.monotonic() + seconds

    def keeps_failing(scenario: Scenario) -> bool:
        nonlocal best
        if time.monotonic() > deadline:
            raise TimeoutError
        with suppress(BadInputError, UnsupportedError):
            again = attempt(scenario)
            seen = again.failure and cause(again.failure.rule, again.failure.difference)
            if seen == due and len(again.calls) <= len(best.calls):
                best = again
                return True
        return False

    def change(**fields: Any) -> bool:
        return keeps_failing(replace(best.scenario, **fields))

    with suppress(TimeoutError):
        if all(isinstance(step, Call) for step in failed.scenario.steps) and not change(
            steps=failed.scenario.component.loosen(failed.calls)
        ):
            return failed
        previous = None
        while previous != best.scenario:  # A run that was kept may have the same scenario, once its profile is applied.
            previous = best.scenario
            _reduce(list(best.scenario.steps[: best.steps_played]), lambda steps: change(steps=steps))
            _reduce(best.scenario.config, lambda config: change(config=config))
            if best.scenario.indices != IndexForm():
                change(indices=IndexForm())
    return best


def _reduce(value: Any, accept: Callable[[Any], bool]) -> Any:
    """Offers simpler forms of `value` to `accept`, and gives the last one that it took."""
    if isinstance(value, msgspec.Struct):
        return _reduce_fields(value, accept)
    if isinstance(value, list):
        return _reduce_items(_delete_items(value, accept), accept)
    if isinstance(value, tuple):
        return tuple(_reduce_items(list(value), lambda items: accept(tuple(items))))
    if type(value) is int:
        while (lower := next((number for number in _below(value) if accept(number)), None)) is not None:
            value = lower
    return value


def _below(number: int) -> Iterator[int]:
    """Small numbers first. Powers of two keep a size a multiple of its page size."""
    powers = (1 << exponent for exponent in range(number.bit_length()))
    closing_in = (number - (number >> shift) for shift in range(number.bit_length()))
    return iter(sorted({lower for lower in (*powers, *closing_in) if 0 <= lower < number}))


def _delete_items(items: list[Any], accept: Callable[[Any], bool]) -> list[Any]:
    """Deletes runs of halving length. It goes from the back, so dependants go before what they depend on."""
    length = len(items)
    while length:
        for start in reversed(range(0, len(items), length)):
            if accept(fewer := items[:start] + items[start + length :]):
                items = fewer
        length = min(length // 2, len(items))
    return items


def _reduce_items(items: list[Any], accept: Callable[[Any], bool]) -> list[Any]:
    items = list(items)
    for at in range(len(items)):

        def accept_item(item: Any, at: int = at) -> bool:
            return accept([*items[:at], item, *items[at + 1 :]])

        items[at] = _reduce(items[at], accept_item)
    return items


def _reduce_fields(record: msgspec.Struct, accept: Callable[[Any], bool]) -> msgspec.Struct:
    values = msgspec.structs.asdict(record)
    for field in msgspec.structs.fields(record):

        def accept_field(value: Any, name: str = field.name) -> bool:
            try:
                changed = type(record)(**values | {name: value})
            except ValueError:
                return False
            return accept(changed)

        if values[field.name] == field.default:
            continue
        if field.default is not msgspec.NODEFAULT and accept_field(field.default):
            values[field.name] = field.default
        else:
            values[field.name] = _reduce(values[field.name], accept_field)
    return type(record)(**values)
