"""The results of a replay, as a report."""

import argparse
import datetime
from collections import Counter, defaultdict
from collections.abc import Sequence

import msgspec

from kvconform import __version__
from kvconform.conformance.catalog import RULES
from kvconform.contract import rules
from kvconform.engine.cause import cause
from kvconform.engine.errors import Cell
from kvconform.engine.runner import Failure
from kvconform.engine.scenario import Order, Scenario
from kvconform.verdict import model
from kvconform.verdict.evidence import Evidence
from kvconform.verdict.files import command_line
from kvconform.verdict.judge import judge
from kvconform.verdict.model import FORMAT, BackendReport, Cost, Report, Result
from kvconform.verdict.required import required_cases
from kvconform.worker.candidate import Outcome
from kvconform.worker.facts import Facts

_OUTCOMES: dict[rules.Rule, model.Outcome] = {rules.NO_CRASH: "crashed", rules.IN_TIME: "timed out"}


def result_of(case: str, scenario: Scenario, outcome: Outcome) -> Result:
    """Gives the evidence of one trace. `describe` adds its failure."""
    dtype, page_size = (getattr(scenario.config, name, None) for name in ("dtype", "page_size"))
    costs = [Cost(c.rule.id, c.operation, c.difference.where, c.difference.seen, c.promised) for c in outcome.costs]
    return Result(
        case,
        "passed",
        steps=outcome.steps,
        inexact_steps=outcome.inexact_steps,
        launches=outcome.launches,
        device_counts=outcome.device_counts,
        rules=sorted(outcome.rules),
        operations=outcome.operations,
        dtypes=[dtype] if dtype else [],
        page_sizes=[page_size] if page_size else [],
        interpreted=outcome.interpreted,
        costs=costs,
    )


def describe(result: Result, failure: Failure, lines: Sequence[str]) -> None:
    rule, found = failure.rule, failure.difference
    result.outcome, result.broken_rule = _OUTCOMES.get(rule, "failed"), rule.id
    result.cause, result.message = ", ".join(filter(None, cause(rule, found))), "\n".join(lines)
    result.picture = list(found.cells or [Cell(found.where, found.due, found.seen)])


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
        """A required case counts as run only if it is whole and supported. A run would have fitted any other."""
        results, facts, missing = [*map(_total, self.of_traces[name].values())], self.facts.get(name), 0
        if facts is not None:
            required = {case for case in required_cases(facts.profile) if case.partition("/")[0] in facts.components}
            for each in results:
                has_run = (facts.profile, each.case) in self.whole and each.outcome != "unsupported"
                each.required = has_run and each.case in required
            missing = len(required) - sum(each.required for each in results)
        return BackendReport(name, facts, results, missing, True, self.load_errors.get(name), "incomplete", [])


def _total(results: list[Result]) -> Result:
    """Gives the result of a case. That is its first failure, and it has passed only if all of its traces have."""
    evidence = Evidence(results)
    first = max(results, key=lambda each: (each.broken_rule is not None, each.outcome != "passed"))
    return msgspec.structs.replace(
        first,
        steps=evidence.steps,
        inexact_steps=sum(each.inexact_steps for each in results),
        seconds=round(sum(each.seconds for each in results), 3),
        launches=dict(evidence.launches),
        device_counts=dict(sum((Counter(each.device_counts) for each in results), Counter[str]())),
        rules=sorted(evidence.rules),
        operations=dict(evidence.operations),
        dtypes=sorted(evidence.values["dtype"]),
        page_sizes=sorted(evidence.values["page_size"]),
        interpreted=any(each.interpreted for each in results),
        costs=list(dict.fromkeys(cost for each in results for cost in each.costs)),
    )
