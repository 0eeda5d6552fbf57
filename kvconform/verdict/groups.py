"""Failures by cause, and costs by the line of code that has them."""

from collections import Counter, defaultdict
from collections.abc import Collection
from typing import NamedTuple

from kvconform.contract import rules
from kvconform.engine.report import saved_trace
from kvconform.verdict.model import BackendReport, Cost, Outcome, Result
from kvconform.verdict.words import counted, listed


class Group(NamedTuple):
    """The results that have one cause. The first is the example, and has the shortest trace."""

    results: list[Result]

    @property
    def example(self) -> Result:
        return self.results[0]

    @property
    def cause(self) -> str:
        return _cause(self.example)

    @property
    def is_of_cost(self) -> bool:
        return self.example.broken_rule in rules.OF_COST

    def title(self) -> str:
        components = listed(dict.fromkeys(sorted(result.component for result in self.results)), 3)
        return f"{counted(len(self.results), 'case')} of {components} {self.example.outcome}: {self.cause}"


def groups(backend: BackendReport, outcomes: Collection[Outcome]) -> list[Group]:
    """Wrong results come before costs, and then the causes with the most cases come first."""
    found = defaultdict(list)
    for result in backend.results:
        if result.outcome in outcomes:
            found[_cause(result)].append(result)
    made = [Group(sorted(results, key=_trace_length)) for results in found.values()]
    return sorted(made, key=lambda group: (group.is_of_cost, -len(group.results)))


def costs(backend: BackendReport) -> list[tuple[Cost, int]]:
    """Each broken rule of cost, with the number of cases in which it showed."""
    return Counter(cost for result in backend.results for cost in result.costs).most_common()


def _cause(result: Result) -> str:
    """A report of the first release has only the rule."""
    return result.cause or result.broken_rule or result.message.partition("\n")[0]


def _trace_length(result: Result) -> tuple[bool, int]:
    trace = saved_trace(result.message)
    return trace is None, trace.steps if trace else 0
