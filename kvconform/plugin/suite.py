"""The cases and backends of one pytest run."""

from collections import Counter
from typing import Any

import pytest

from kvconform.backends import OPTIMIZED, load_backend
from kvconform.conformance.catalog import all_cases
from kvconform.conformance.workload import workload_cases
from kvconform.contract import Backend, BackendUnavailableError
from kvconform.engine.errors import BadInputError
from kvconform.engine.report import describe_failure, save_failure
from kvconform.engine.runner import Run, run
from kvconform.engine.scenario import LEVELS, Case
from kvconform.engine.shrink import shrink
from kvconform.engine.values import is_exact
from kvconform.reference.backend import REFERENCE

FIRST_SHRINK_SECONDS = 30
LATER_SHRINK_SECONDS = 2
"""One bug fails many cases. The first to break a rule gets the time to become minimal."""


class Suite:
    def __init__(self, config: pytest.Config) -> None:
        self.options = options = config.option
        self.cases = [case for case in all_cases() if LEVELS.index(case.level) <= LEVELS.index(options.level)]
        if options.workload is not None:
            try:
                self.cases += workload_cases(options.workload, options.level)
            except BadInputError as error:
                raise pytest.UsageError(error.in_file(options.workload)) from error

        self.backends: dict[str, Backend] = {}
        self.unavailable: dict[str, str] = {}
        for name in options.backend or OPTIMIZED:
            try:
                self.backends[name] = load_backend(name, options.device)
            except BackendUnavailableError as error:
                self.unavailable[name] = str(error)
        if self.unavailable and (options.backend or not self.backends):
            raise pytest.UsageError(*(f"backend {name}: {why}" for name, why in self.unavailable.items()))
        self._broken: set[tuple[str, str]] = set()

    def check(self, name: str, case: Case, properties: list[tuple[str, Any]]) -> None:
        """Leaves what it counted in `properties`, which reach the summary and JUnit XML."""
        backend = self.backends[name]
        properties += [("backend", name), ("mode", backend.mode)]
        if (component := case.id.partition("/")[0]) not in backend.factories:
            pytest.skip(f"unsupported: backend {backend.name} does not support {component}")
        scenario = case.scenario(self.options.seed)
        if reason := scenario.unsupported(backend):
            pytest.skip(f"unsupported: {reason}")

        launched_before = Counter(backend.launches())
        outcome = run(scenario, REFERENCE, backend)
        properties.append(("steps", len(outcome.calls)))
        properties.append(("inexact_steps", sum(not is_exact(call.returns) for call in outcome.calls)))
        properties.append(("launches", dict(Counter(backend.launches()) - launched_before)))
        if outcome.failure is not None:
            pytest.fail("\n".join(self._report(name, case, outcome)), pytrace=False)
        if not outcome.calls:
            pytest.fail(f"{case.id} compared nothing", pytrace=False)

    def _report(self, name: str, case: Case, failed: Run) -> list[str]:
        assert failed.failure is not None
        backend, broken = self.backends[name], (name, failed.failure.rule.id)
        seconds = LATER_SHRINK_SECONDS if broken in self._broken else FIRST_SHRINK_SECONDS
        self._broken.add(broken)
        small = shrink(failed, REFERENCE, backend, seconds)
        shrunk_from = None if small is failed else len(failed.calls)
        lines = describe_failure(small, f"{case.id}, seed {self.options.seed}", backend, shrunk_from)
        if failed.failure.in_reference:
            return lines
        options = ["--backend", name, *(["--device", self.options.device] if self.options.device else [])]
        file_name = f"{name}-{case.id}-seed{self.options.seed}"
        return lines + save_failure(small, self.options.failures, file_name, backend, options)
