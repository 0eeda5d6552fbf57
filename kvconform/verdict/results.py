"""Makes the result of a case from the outcomes of its scenarios, for a run and for a replay."""

from collections import Counter
from collections.abc import Sequence

import msgspec

from kvconform.contract import rules
from kvconform.engine.cause import cause
from kvconform.engine.errors import Cell
from kvconform.engine.runner import Failure
from kvconform.engine.scenario import Scenario
from kvconform.verdict import model
from kvconform.verdict.evidence import Evidence
from kvconform.verdict.model import Cost, Result
from kvconform.worker.candidate import Outcome

_OUTCOMES: dict[rules.Rule, model.Outcome] = {rules.NO_CRASH: "crashed", rules.IN_TIME: "timed out"}


def result_of(case: str, scenario: Scenario, outcome: Outcome) -> Result:
    """Gives the evidence of one scenario. `describe` adds its failure."""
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


def total(case: Result, results: Sequence[Result]) -> Result:
    """Gives `case` with the evidence of all these results."""
    evidence = Evidence(results)
    return msgspec.structs.replace(
        case,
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
