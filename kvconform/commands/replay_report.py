"""The results of a replay, as a report."""

import argparse
import datetime
from collections import defaultdict
from collections.abc import Sequence

from kvconform import __version__
from kvconform.conformance.catalog import RULES
from kvconform.engine.scenario import Order
from kvconform.verdict.files import command_line
from kvconform.verdict.judge import judge
from kvconform.verdict.model import FORMAT, BackendReport, Report, Result
from kvconform.verdict.required import required_cases
from kvconform.verdict.results import total
from kvconform.worker.facts import Facts


class Results:
    """What a replay has found so far."""

    def __init__(self, options: argparse.Namespace, backends: Sequence[str]) -> None:
        self._command = command_line(["kvconform", *options.words])
        self._date = f"{datetime.datetime.now(datetime.timezone.utc):%Y-%m-%d %H:%M} UTC"
        self.of_traces: dict[str, defaultdict[str, list[Result]]] = {name: defaultdict(list) for name in backends}
        """For each backend and case, a result for each trace."""
        self.facts: dict[str, Facts] = {}
        self.load_errors: dict[str, str] = {}
        self.whole: set[tuple[str, str]] = set()
        """The profile and id of each case whose traces all ran, just as this release exports them."""
        self.lacking: set[tuple[str, str]] = set()
        """Each backend and case with a trace that the backend does not support, though the default declaration does."""
        self.bad_input: list[str] = []
        self.seed = 0
        self.order: Order = "exact"

    def report(self, stopped: str | None) -> Report:
        backends, texts = [*map(self._backend, self.of_traces)], {name: rule.text for name, rule in RULES.items()}
        report = Report(FORMAT, __version__, "standard", self.seed, self.order, backends, texts, [], [], stopped, [])
        report.date, report.commands = self._date, [self._command]
        judge(report)
        report.problems += self.bad_input
        return report

    def _backend(self, name: str) -> BackendReport:
        """A required case counts as run only if it is whole and lacks no trace. A run would have fitted it."""
        results, facts, missing = [*map(_total, self.of_traces[name].values())], self.facts.get(name), 0
        if facts is not None:
            required = {case for case in required_cases(facts.profile) if case.partition("/")[0] in facts.components}
            for each in results:
                has_run = (facts.profile, each.case) in self.whole and (name, each.case) not in self.lacking
                each.required = has_run and each.case in required
            missing = len(required) - sum(each.required for each in results)
        return BackendReport(name, facts, results, missing, True, self.load_errors.get(name), "incomplete", [])


def _total(results: list[Result]) -> Result:
    """Gives the result of a case. That is its first failure, and it has passed only if all of its traces have."""
    return total(max(results, key=lambda each: (each.broken_rule is not None, each.outcome != "passed")), results)
