"""`kvconform replay`: traces on backends."""

import argparse
import sys
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cache
from pathlib import Path

from kvconform import __version__
from kvconform.commands import export_index
from kvconform.commands.replay_report import Results
from kvconform.conformance.catalog import COMPONENTS
from kvconform.contract import Backend, BackendUnavailableError
from kvconform.engine.errors import BadInputError, UnsupportedError
from kvconform.engine.report import FAILURES_FOLDER, describe_backend, describe_failure, save_failure
from kvconform.engine.runner import Run, run
from kvconform.engine.scenario import Call, Scenario
from kvconform.engine.trace import read_trace
from kvconform.options import time_limit
from kvconform.reference.backend import REFERENCE
from kvconform.verdict import summary
from kvconform.verdict.files import write_report
from kvconform.verdict.folder import TRACES
from kvconform.verdict.model import Result
from kvconform.verdict.results import describe, result_of
from kvconform.worker.choice import choices
from kvconform.worker.worker import DeadDeviceError, Worker

MATCH, DIFFERENCE, BAD_INPUT = 0, 1, 2
SHRINK_SECONDS = 10
MOST_SHRUNK = 5
"""One bug fails many cases of an export. So only the first case of each cause is shrunk, and only this many causes."""


def main(options: argparse.Namespace) -> int:
    """Goes through every file, whatever the others gave, and returns the highest of their exit codes."""
    replay = _Replay(options)
    stopped: str | None = "the replay was interrupted"
    with ExitStack() as stack:
        try:
            if replay.load(stack):
                for path in options.files:
                    replay.folder(path) if (path / export_index.NAME).is_file() else replay.file(path)
            stopped = None
        except DeadDeviceError as error:
            stopped = str(error)
            replay.refuse(f"kvconform: {error}")
        finally:
            replay.conclude(stopped)
    return replay.code


class _Replay:
    def __init__(self, options: argparse.Namespace) -> None:
        self._options, self._choices = options, choices(options, ["reference"])
        self._results = Results(options, [choice.name for choice in self._choices])
        self._workers: list[Worker] = []
        self._names: Counter[str] = Counter()
        self._causes: set[tuple[str, str]] = set()
        self._has_export = False
        self.code = MATCH

    def load(self, stack: ExitStack) -> bool:
        for choice in self._choices:
            seconds = None if choice.name == "reference" and not choice.impls else time_limit(self._options, "standard")
            try:
                self._workers.append(worker := stack.enter_context(closing(Worker(choice, seconds))))
            except BackendUnavailableError as error:
                self._results.load_errors[choice.name] = str(error)
                self.refuse(f"kvconform: backend {choice.name}: {error}")
                return False
            self._results.facts[choice.name] = worker.facts
        return True

    def refuse(self, message: str) -> None:
        print(message, file=sys.stderr)
        self.code = BAD_INPUT

    def folder(self, folder: Path) -> None:
        """Replays an export. As in a run, an unsupported case is no error, and the summary has the failures."""
        try:
            index = export_index.read_index(folder / export_index.NAME)
        except BadInputError as error:
            return self._bad_input(error, folder / export_index.NAME)
        self._has_export, self._results.seed = True, index.seed
        for case, digests in index.cases.items():
            whole = [self.file(folder / name, case) and export_index.digest(folder / name) for name in digests]
            if whole == list(digests.values()) and index.kvconform == __version__:
                self._results.whole.add((index.profile, case))
        return None

    def file(self, path: Path, exported_case: str | None = None) -> bool:
        """Says whether the file could be used."""
        try:
            scenario = read_trace(path, COMPONENTS, as_text=True)
            if scenario.order == "any":
                self._results.order = "any"
            case = exported_case or self._case_id(scenario, path)
            alone = cache(lambda: run(scenario, REFERENCE, None))
            said: list[str] = []
            for worker in self._workers:
                started, result = time.monotonic(), self._on(worker, scenario, alone, path, case, bool(exported_case))
                result.seconds = time.monotonic() - started
                if not exported_case and (line := _line(result, scenario, worker, path)) not in said:
                    said += [line] * bool(result.broken_rule)  # A wrong record reads the same for every backend.
                    self.refuse(line) if result.outcome == "unsupported" else print(line)
        except BadInputError as error:
            self._bad_input(error, path)
            return False
        return True

    def conclude(self, stopped: str | None) -> None:
        if not (self._has_export or self._options.report):
            return
        report = self._results.report(stopped)
        print(*summary.failure_lines(report) if self._has_export else (), *summary.lines(report), sep="\n")
        if report.failed() and self.code == MATCH:  # Nothing was compared.
            self.code = BAD_INPUT
        if folder := self._options.report:
            try:
                write_report(folder, report, [self._options.failures] if self._options.failures else [])
                print(f"report: {folder / 'report.html'}")
            except OSError as error:
                self.refuse(f"kvconform: the report cannot be written to {folder}: {error.strerror}")

    def _bad_input(self, error: BadInputError, path: Path) -> None:
        self._results.bad_input.append(error.in_file(path))
        self.refuse(error.in_file(path))

    def _case_id(self, scenario: Scenario, path: Path) -> str:
        self._names[case := f"{scenario.component.name}/replay/{path.name}"] += 1
        return case if self._names[case] == 1 else f"{case}-{self._names[case]}"

    def _on(
        self, worker: Worker, scenario: Scenario, alone: Callable[[], Run], path: Path, case: str, is_exported: bool
    ) -> Result:
        """The attempt holds the reference to the record too. Only if it ends early does the reference run `alone`."""
        earlier = self._results.of_traces[worker.choice.name].get(case, [])
        if earlier and earlier[-1].broken_rule:  # A search may have thousands of traces with the same hang.
            return Result(case, "not run")
        try:
            outcome, made = worker.attempt(scenario)
            result = result_of(case, scenario, outcome)
        except UnsupportedError as error:
            result, made = Result(case, "unsupported", message=str(error)), Run(scenario)
            if not _needs_a_declaration(scenario):
                self._results.lacking.add((worker.choice.name, case))
        if (made.failure or (result.outcome == "unsupported" and not is_exported)) and alone().failure:
            made = alone()
        self._results.of_traces[worker.choice.name][case].append(result)
        if made.failure is not None:
            self.code = max(self.code, DIFFERENCE)
            lines = describe_failure(made, f"{path}:{made.calls[-1].line}", worker.facts)
            describe(result, made.failure, lines)  # A signal may come while it is shrunk.
            if not made.failure.in_reference:
                result.message = "\n".join(lines + self._shrunk(worker, made, path, result, is_exported))
        return result

    def _shrunk(self, worker: Worker, failed: Run, path: Path, result: Result, is_exported: bool) -> list[str]:
        """Gives the lines about a shorter trace. A report gets a trace in any case, so that its folder can be sent."""
        options, key = self._options, (worker.choice.name, result.cause)
        if is_exported and (key in self._causes or len(self._causes) >= MOST_SHRUNK):
            if not options.report:
                return []
            small = worker.shrink(failed, 0)
        else:
            self._causes.add(key)
            small = worker.shrink(failed, SHRINK_SECONDS)
        if options.report:
            name = f"{worker.choice.name}-{result.case}-seed{self._results.seed}"
        elif len(small.calls) < len(failed.scenario.steps):
            name = f"{worker.facts.name}-{result.case if is_exported else path.name}-shrunk"
        else:
            return []
        folder = options.failures or (options.report / TRACES if options.report else FAILURES_FOLDER)
        limit = ["--time-limit", f"{options.time_limit:g}"] if options.time_limit else []
        return save_failure(small, folder, name, worker.facts, worker.choice.options() + limit)


def _needs_a_declaration(scenario: Scenario) -> bool:
    """Says whether a trace has something that a port takes only if it says so, such as an fnuz dtype or slot -1."""
    usual = replace(REFERENCE, dtypes=Backend.dtypes, padding_slots=Backend.padding_slots)
    operations = (step.operation for step in scenario.steps if isinstance(step, Call))
    return bool(scenario.unsupported(usual)) or any(scenario.lacks(usual, each) for each in operations)


def _line(result: Result, scenario: Scenario, worker: Worker, path: Path) -> str:
    if result.outcome == "unsupported":
        return f"{path}:1: {result.message}"
    if result.outcome != "passed":
        return f"{result.message}\n"
    kept = "match" if scenario.order == "exact" else "keep the safety rules"
    bounded = f"; {result.inexact_steps} of them within a bound, not bit for bit" * bool(result.inexact_steps)
    return f"{path}: {result.steps} steps {kept} on {describe_backend(worker.facts)}{bounded}"
