"""`kvconform replay`: traces on backends."""

import argparse
import sys
from contextlib import ExitStack, closing
from pathlib import Path

from kvconform.conformance.catalog import COMPONENTS
from kvconform.contract import BackendUnavailableError
from kvconform.engine.errors import BadInputError, UnsupportedError
from kvconform.engine.report import FAILURES_FOLDER, describe_backend, describe_failure, save_failure
from kvconform.engine.runner import Run, run
from kvconform.engine.trace import read_trace
from kvconform.options import time_limit
from kvconform.reference.backend import REFERENCE
from kvconform.worker.choice import choices
from kvconform.worker.worker import DeadDeviceError, Worker

MATCH, DIFFERENCE, BAD_INPUT = 0, 1, 2
SHRINK_SECONDS = 10


def main(options: argparse.Namespace) -> int:
    """Goes through every file, whatever the others gave, and returns the highest of their exit codes."""
    with ExitStack() as stack:
        workers = []
        try:
            for choice in choices(options, ["reference"]):
                seconds = None if choice.name == "reference" and not choice.impls else time_limit(options, "standard")
                workers.append(stack.enter_context(closing(Worker(choice, seconds))))
            return max(_replay(path, workers, options.failures or FAILURES_FOLDER) for path in options.files)
        except (BackendUnavailableError, DeadDeviceError) as error:
            print(f"kvconform: backend {choice.name}: {error}", file=sys.stderr)
            return BAD_INPUT


def _replay(path: Path, workers: list[Worker], failures: Path) -> int:
    try:
        # The reference goes through the whole file first, so an illegal trace never reaches a candidate.
        checked = run(read_trace(path, COMPONENTS), REFERENCE, None)
        if checked.failure:
            print(*describe_failure(checked, f"{path}:{checked.calls[-1].line}", REFERENCE), "", sep="\n")
            return DIFFERENCE
        return max(_replay_on(worker, checked, path, failures) for worker in workers)
    except BadInputError as error:
        print(error.in_file(path), file=sys.stderr)
        return BAD_INPUT


def _replay_on(worker: Worker, checked: Run, path: Path, failures: Path) -> int:
    try:
        outcome, made = worker.attempt(checked.scenario)
    except UnsupportedError as error:
        print(f"{path}:1: {error}", file=sys.stderr)
        return BAD_INPUT
    if outcome.failure is None:
        kept = "match" if checked.scenario.order == "exact" else "keep the safety rules"
        bounded = f"; {outcome.inexact_steps} of them within a bound, not bit for bit" * bool(outcome.inexact_steps)
        print(f"{path}: {outcome.steps} steps {kept} on {describe_backend(worker.facts)}{bounded}")
        return MATCH
    lines = describe_failure(made, f"{path}:{made.calls[-1].line}", worker.facts)
    small = worker.shrink(made, SHRINK_SECONDS)
    if len(small.calls) < len(checked.calls):
        name = f"{worker.facts.name}-{path.name}-shrunk"
        lines += save_failure(small, failures, name, worker.facts, worker.choice.options())
    print(*lines, "", sep="\n")
    return DIFFERENCE
