"""The cases and backends of one pytest run."""

import argparse
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import pytest

from kvconform.backends import OPTIMIZED
from kvconform.conformance.allocators.workload import workload_cases
from kvconform.conformance.catalog import all_cases
from kvconform.contract import BackendUnavailableError
from kvconform.engine.errors import BadInputError, UnsupportedError
from kvconform.engine.plan import plan
from kvconform.engine.scenario import LEVELS, Case
from kvconform.options import UPSTREAM, time_limit
from kvconform.plugin.check import Checker
from kvconform.verdict.waivers import Waiver, read_waivers
from kvconform.verdict.words import listed
from kvconform.worker.choice import choices
from kvconform.worker.members import Inspection
from kvconform.worker.worker import DeadDeviceError, Worker


class Suite:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.choices = choices(options, OPTIMIZED)
        self.unavailable: dict[str, str] = {}
        self.workers: dict[str, Worker] = {}
        """Of the backends that have loaded so far."""
        self._checkers: dict[str, Checker] = {}
        self.waives_upstream = any(name.strip().lower() == UPSTREAM for name in options.waivers)
        self.waivers: list[Waiver] = []
        try:
            for path in (Path(name) for name in dict.fromkeys(options.waivers) if name.strip().lower() != UPSTREAM):
                self.waivers += read_waivers(path)
            self._workload = workload_cases(path, options.level) if (path := options.workload) else []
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

    def load(self) -> dict[str, Checker]:
        """Gives a checker for each backend that loads. A run of other tests never asks, and so starts none."""
        for choice in self.choices:
            if choice.name not in self.workers and choice.name not in self.unavailable:
                try:
                    self.workers[choice.name] = worker = Worker(choice, time_limit(self.options, self.options.level))
                    self._checkers[choice.name] = Checker(worker, self.options, self.waivers, self.waives_upstream)
                except BackendUnavailableError as error:
                    self.unavailable[choice.name] = str(error)
        return self._checkers

    def close(self) -> None:
        for worker in self.workers.values():
            worker.close()

    def lacking_members(self, name: str) -> list[str]:
        """Gives a warning for each class of the port that lacks members of the contract's interface."""
        worker = self.workers[name]
        classes = worker.facts.port.classes if worker.facts.port else []
        found = {each: self._inspect(worker, each) for each in classes if each in worker.facts.components}
        return [f"the class for {component} lacks {listed(members)}" for component, members in found.items() if members]

    def _inspect(self, worker: Worker, component: str) -> list[str]:
        cases = [case for case in all_cases() if case.id.startswith(f"{component}/")]
        with suppress(DeadDeviceError):  # The constructor crashed or hung. The cases will say so, with a trace.
            for case in sorted(cases, key=lambda case: "/traffic/" not in case.id):  # These fit any limits.
                with suppress(UnsupportedError):
                    scenario = plan(case, self.options.seed, worker.facts.target()).scenarios[0]
                    return worker.attempt(Inspection(scenario.component, scenario.config, []))[0].lacks
        return []
