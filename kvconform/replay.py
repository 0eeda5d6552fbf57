"""`kvconform replay`: traces on backends."""

import sys
from collections.abc import Sequence
from pathlib import Path

from kvconform.backends import load_backend
from kvconform.conformance.catalog import COMPONENTS
from kvconform.contract import Backend, BackendUnavailableError
from kvconform.engine.errors import BadInputError
from kvconform.engine.report import describe_backend, describe_failure, save_failure
from kvconform.engine.runner import Run, run
from kvconform.engine.shrink import shrink
from kvconform.engine.trace import read_trace
from kvconform.reference.backend import REFERENCE

MATCH, DIFFERENCE, BAD_INPUT = 0, 1, 2
SHRINK_SECONDS = 10


def replay(paths: Sequence[Path], names: Sequence[str], device: str | None, failures: Path) -> int:
    """Goes through every file, whatever the others gave, and returns the highest of their exit codes."""
    backends = {}
    for name in names:
        try:
            backends[name] = load_backend(name, device)
        except BackendUnavailableError as error:
            print(f"kvconform: backend {name}: {error}", file=sys.stderr)
            return BAD_INPUT

    worst = MATCH
    for path in paths:
        try:
            # The reference goes through the whole file first, so an illegal trace never reaches a candidate.
            checked = run(read_trace(path, COMPONENTS), REFERENCE, None)
            for name, backend in backends.items():
                if reason := checked.scenario.unsupported(backend):
                    raise BadInputError(reason, 1)
                outcome = checked if checked.failure else run(checked.scenario, REFERENCE, backend)
                options = ["--backend", name, *(["--device", device] if device else [])]
                print("\n".join(_report(outcome, path, backend, options, failures)))
                worst = max(worst, DIFFERENCE if outcome.failure else MATCH)
        except BadInputError as error:
            print(error.in_file(path), file=sys.stderr)
            worst = BAD_INPUT
    return worst


def _report(outcome: Run, path: Path, backend: Backend, options: list[str], failures: Path) -> list[str]:
    if outcome.failure is None:
        return [f"{path}: {len(outcome.calls)} steps match on {describe_backend(backend)}"]
    lines = describe_failure(outcome, f"{path}:{outcome.calls[-1].line}", backend)
    small = shrink(outcome, REFERENCE, backend, SHRINK_SECONDS)
    if len(small.calls) < len(outcome.scenario.steps) and not outcome.failure.in_reference:
        lines += save_failure(small, failures, f"{backend.name}-{path.name}-shrunk", backend, options)
    return [*lines, ""]
