"""The cases and backends of one pytest run."""

import argparse
import time
from collections import Counter
from functools import cached_property

import pytest

from kvconform.backends import OPTIMIZED
from kvconform.conformance.allocators.workload import workload_cases
from kvconform.conformance.catalog import all_cases
from kvconform.contract import BackendUnavailableError, rules
from kvconform.devices.simulated import SIMULATED
from kvconform.engine.errors import BadInputError, Cell, UnsupportedError
from kvconform.engine.plan import plan
from kvconform.engine.report import FAILURES_FOLDER, describe_failure, save_failure
from kvconform.engine.runner import Run
from kvconform.engine.scenario import LEVELS, Case
from kvconform.options import time_limit
from kvconform.verdict import model
from kvconform.verdict.model import Result
from kvconform.verdict.waivers import read_waivers
from kvconform.worker.candidate import Outcome
from kvconform.worker.choice import choices
from kvconform.worker.facts import Facts
from kvconform.worker.worker import Worker

INTERPRETED_TIME_FACTOR = 10
"""A kernel with an instance per request takes the interpreter minutes for the largest batches."""
FIRST_SHRINK_SECONDS = 30
LATER_SHRINK_SECONDS = 1
"""One bug fails many cases. The first to break a rule gets the time to become minimal."""

_OUTCOMES: dict[rules.Rule, model.Outcome] = {rules.NO_CRASH: "crashed", rules.IN_TIME: "timed out"}


def _is_slowed(facts: Facts) -> bool:
    return facts.mode == "interpreted" or facts.device.startswith(tuple(SIMULATED))


def _add(result: Result, outcome: Outcome) -> None:
    result.steps += outcome.steps
    result.inexact_steps += outcome.inexact_steps
    result.rules = sorted({*result.rules, *outcome.rules})
    result.launches = dict(Counter(result.launches) + Counter(outcome.launches))
    counts = Counter(result.device_counts)
    counts.update(outcome.device_counts)  # Unlike a sum, this keeps the zeros.
    result.device_counts = dict(counts)


class Suite:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.choices = choices(options, OPTIMIZED)
        self.unavailable: dict[str, str] = {}
        self._broken: set[tuple[str, str]] = set()
        self._workers: dict[str, Worker] = {}
        try:
            self.waivers = read_waivers(path) if (path := options.waivers) else []
            self._workload = workload_cases(path, options.level) if (path := options.workload) else []
            if path := options.report:
                path.mkdir(parents=True, exist_ok=True)
        except (BadInputError, OSError) as error:
            raise pytest.UsageError(error.in_file(path) if isinstance(error, BadInputError) else str(error)) from error

    @cached_property
    def cases(self) -> list[Case]:
        """Those of the level."""
        highest = LEVELS.index(self.options.level)
        return [case for case in all_cases() if LEVELS.index(case.level) <= highest] + self._workload

    @cached_property
    def shard(self) -> list[Case]:
        part, parts = self.options.shard or (1, 1)
        return self.cases[part - 1 :: parts]

    @cached_property
    def workers(self) -> dict[str, Worker]:
        """Of the backends that load. The first use starts them, so a run of other tests starts none."""
        for choice in self.choices:
            try:
                self._workers[choice.name] = worker = Worker(choice, time_limit(self.options, self.options.level))
                if worker.seconds and not self.options.time_limit and _is_slowed(worker.facts):
                    worker.seconds *= INTERPRETED_TIME_FACTOR
            except BackendUnavailableError as error:
                self.unavailable[choice.name] = str(error)
        return self._workers

    def close(self) -> None:
        for worker in self._workers.values():
            worker.close()

    def check(self, name: str, case: Case) -> Result:
        worker, started = self.workers[name], time.monotonic()
        try:
            if (component := case.id.partition("/")[0]) not in worker.facts.components:
                raise UnsupportedError(f"backend {worker.facts.name} does not support {component}")
            planned = plan(case, self.options.seed, worker.facts.target(), self.options.order)
            result = Result(case.id, "passed", searched=dict(planned.searched), fitted=list(planned.fitted))
            refused: Counter[str] = Counter()
            for scenario in planned.scenarios:
                try:
                    outcome, made = worker.attempt(scenario)
                except UnsupportedError as error:  # Some limits show only when the backend builds a component.
                    if planned.searched or refused.total() == len(planned.scenarios) - 1:
                        raise
                    refused[str(error)] += 1
                    continue
                _add(result, outcome)
                if outcome.failure is not None:
                    break
            result.fitted += [f"{count} scenarios are left out: {reason}" for reason, count in refused.items()]
        except UnsupportedError as error:
            return Result(case.id, "unsupported", message=str(error))
        result.seconds = round(time.monotonic() - started, 3)
        if outcome.failure is not None:
            self._explain(worker, made, result)
        elif not result.steps:
            result.outcome, result.message = "failed", f"{case.id} compared nothing"
        return result

    def _explain(self, worker: Worker, failed: Run, result: Result) -> None:
        assert failed.failure is not None
        name, rule = worker.choice.name, failed.failure.rule
        message = "\n".join(describe_failure(failed, result.case, worker.facts))
        waiver = next((each for each in self.waivers if each.waives(result.case, rule.id, message)), None)
        seconds = 0 if waiver else LATER_SHRINK_SECONDS if (name, rule.id) in self._broken else FIRST_SHRINK_SECONDS
        if not waiver:
            self._broken.add((name, rule.id))
        small = worker.shrink(failed, seconds)
        assert small.failure is not None

        shrunk_from = len(failed.calls) if len(small.calls) < len(failed.calls) else None
        lines = describe_failure(small, f"{result.case}, seed {self.options.seed}", worker.facts, shrunk_from)
        if waiver:
            lines.insert(0, f"waived   {waiver.reason}")
        elif not failed.failure.in_reference:
            folder = self.options.failures or (
                self.options.report / "traces" if self.options.report else FAILURES_FOLDER
            )
            limit = ["--time-limit", f"{self.options.time_limit:g}"] if self.options.time_limit else []
            file_name = f"{name}-{result.case}-seed{self.options.seed}"
            lines += save_failure(small, folder, file_name, worker.facts, worker.choice.options() + limit)
        found = small.failure.difference
        result.outcome = "waived" if waiver else _OUTCOMES.get(rule, "failed")
        result.broken_rule, result.message = rule.id, "\n".join(lines)
        result.picture = list(found.cells or [Cell(found.where, found.due, found.seen)])
