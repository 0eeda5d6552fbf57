"""`kvconform faults`: which case catches each faulty backend."""

import argparse
import json
import re
import sys
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import replace
from statistics import median
from typing import Literal

import msgspec

from kvconform.backends import load_backend
from kvconform.conformance.catalog import all_cases
from kvconform.contract import BackendUnavailableError, rules
from kvconform.engine.errors import UnsupportedError
from kvconform.engine.plan import plan
from kvconform.engine.runner import Run, run
from kvconform.engine.scenario import LEVELS, Call, Case, Scenario
from kvconform.faults import FAULTS
from kvconform.faults.fault import Fault
from kvconform.options import TIME_LIMITS
from kvconform.reference.backend import REFERENCE
from kvconform.worker.choice import Choice
from kvconform.worker.worker import Worker

SHRINK_SECONDS = 1.5
HANG_SECONDS = 2


class Row(msgspec.Struct):
    fault: str
    change: str
    stands_in_for: str | None
    alone: bool
    outcome: Literal["caught", "survived", "not run"] = "survived"
    rule: str | None = None
    level: str | None = None
    case: str | None = None
    steps: int | None = None
    """Of the shrunk trace."""
    reason: str | None = None


def main(options: argparse.Namespace) -> int:
    if unknown := [name for name in options.names if name not in FAULTS]:
        print(f"kvconform: unknown fault {unknown[0]!r}; there are {', '.join(FAULTS)}", file=sys.stderr)
        return 2
    faults, cases, rows = [FAULTS[name] for name in dict.fromkeys(options.names or FAULTS)], all_cases(), []
    if not options.json:
        print(f"{'fault':40}{'caught by rule':28}{'level':10}{'steps':7}case")
    for fault in faults:
        rows.append(row := hunt(fault, cases, options.seed))
        if not options.json:
            print(_line(row), flush=True)

    steps = [row.steps for row in rows if row.steps is not None]
    hardware = [fault.stands_in_for for fault in faults if fault.needs_hardware]
    if options.json:
        summary = {"format": "kvconform-faults/1", "faults": len(rows), "caught": len(steps), "seed": options.seed}
        details = {"median_steps": median(steps) if steps else None, "need_hardware": hardware, "rows": rows}
        print(json.dumps(msgspec.to_builtins(summary | details), indent=1))
    else:
        print(f"\n{len(steps)} of {len(rows)} faults caught", end="")
        print(f"; the median shrunk trace has {median(steps):g} steps" if steps else "")
        if hardware:
            print(f"These kinds need hardware to show, so only their stand-ins ran: {', '.join(map(str, hardware))}")
    return int(any(row.outcome == "survived" for row in rows))


def _line(row: Row) -> str:
    if row.outcome != "caught":
        return f"{row.fault:40}{row.outcome.upper()}: {row.reason or row.change}"
    notes = [" (without the reference)"] * row.alone + [f" (nearest equivalent: {row.change})"] * bool(
        row.stands_in_for
    )
    return f"{row.fault:40}{row.rule:28}{row.level:10}{row.steps:<7}{row.case}{''.join(notes)}"


def hunt(fault: Fault, cases: Sequence[Case], seed: int) -> Row:
    """Tries the fault's own component first, level by level, and then the required cases of all others."""
    row = Row(fault.name, fault.text, fault.stands_in_for, fault.alone)
    cases = [case for case in cases if case.level != "deep" or (fault.near != "/" and _is_near(fault, case))]
    cases.sort(key=lambda case: (not _is_near(fault, case), not _is_own(fault, case), LEVELS.index(case.level)))
    choice = Choice(f"{Fault.__module__.rpartition('.')[0]}:{re.sub(r'[-.]', '_', fault.name)}", fault.device)
    can_die = fault.rule in (rules.NO_CRASH.id, rules.IN_TIME.id)
    try:
        worker = Worker(choice, TIME_LIMITS["standard"] if can_die else None)
    except BackendUnavailableError as error:
        row.outcome, row.reason = "not run", str(error)
        return row
    with closing(worker):
        if fault.rule == rules.IN_TIME.id:
            worker.seconds = HANG_SECONDS
        for case in cases:
            if failed := _catch(fault, worker, case, seed):
                assert failed.failure is not None
                small = (
                    failed
                    if len(failed.calls) == 1 or failed.failure.in_reference
                    else worker.shrink(failed, SHRINK_SECONDS)
                )
                row.outcome, row.rule, row.steps = "caught", failed.failure.rule.id, len(small.calls)
                row.level, row.case = case.level, case.id
                break
    return row


def _is_own(fault: Fault, case: Case) -> bool:
    return case.id.startswith(f"{fault.component}/")


def _is_near(fault: Fault, case: Case) -> bool:
    return _is_own(fault, case) and fault.near in case.id


def _catch(fault: Fault, worker: Worker, case: Case, seed: int) -> Run | None:
    with suppress(UnsupportedError):
        for scenario in plan(case, seed, worker.facts.target()).scenarios:
            if failed := _attempt(fault, worker, replace(scenario, order="any") if fault.alone else scenario):
                return failed
    return None


def _attempt(fault: Fault, worker: Worker, scenario: Scenario) -> Run | None:
    """A failure counts only if the same steps pass on the backend without the fault."""
    if fault.alone and any(isinstance(step, Call) and step.illegal for step in scenario.steps):
        return None
    with suppress(UnsupportedError):
        in_its_place = fault.base == "reference"
        made = run(scenario, worker.choice.load(), None) if in_its_place else worker.attempt(scenario)[1]
        if made.failure is not None and fault.rule in (None, made.failure.rule.id):
            same_steps = replace(scenario, steps=scenario.steps[: made.steps_played])
            return made if run(same_steps, REFERENCE, load_backend(fault.base, fault.device)).failure is None else None
    return None
