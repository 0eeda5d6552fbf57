"""Holds what a backend declares against what its cases compared. A verdict needs evidence for all of it.

An operation or a rule applies to a component if a required case has it, or what is left of that case within the
backend's limits. So only a waiver, or a refusal that the backend did not declare, can leave one out. Such a case says
what it would have compared.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from kvconform.conformance.catalog import COMPONENTS, all_cases
from kvconform.contract.configs import DTYPE_NAMES
from kvconform.verdict.model import BackendReport, Result
from kvconform.verdict.remainder import with_value
from kvconform.verdict.words import listed
from kvconform.worker.facts import Facts, Limits

MOST_WITHHELD = 0.9
"""If waivers withhold more than this share of an operation's calls, it counts as not compared.

The few calls that are left all come before the waived fault shows, such as a free of no slots before any allocation.
"""


class Evidence:
    """What some cases compared."""

    def __init__(self, results: Iterable[Result]) -> None:
        self.steps = 0
        self.operations: Counter[str] = Counter()
        self.launches: Counter[str] = Counter()
        self.rules: set[str] = set()
        self.values: dict[str, set[Any]] = {"dtype": set(), "page_size": set()}
        self.waived_operations: Counter[str] = Counter()
        self.waived_rules: set[str] = set()
        for result in results:
            self.steps += result.steps
            self.operations.update(result.operations)
            self.launches.update(result.launches)
            self.rules.update(result.rules)
            self.values["dtype"].update(result.dtypes)
            self.values["page_size"].update(result.page_sizes)
            if result.withheld and result.withheld.waivers:
                self.waived_operations.update(result.withheld.operations)
                self.waived_rules.update(result.withheld.rules)


def by_component(backend: BackendReport) -> dict[str, list[Result]]:
    results = defaultdict(list)
    for result in backend.results:
        results[result.component].append(result)
    return results


def missing_evidence(backend: BackendReport, facts: Facts) -> Iterator[str]:
    """Gives a sentence for each gap. A gap that only follows from cases which did not run is left out."""
    if facts.port is None:
        yield "the report has no record of what its cases compared"
        return
    whole, results = Evidence(backend.results), by_component(backend)
    if idle := [name for name in facts.port.kernels if not whole.launches[name]]:
        yield f"the port's kernel{'s' * (len(idle) > 1)} {listed(idle)} never ran"
    if dropped := [name for name in facts.port.classes if name not in facts.components]:
        yield f"the port's class for {listed(dropped)} never ran, as the backend does not declare that"
    unfinished = {each.component for each in backend.results if each.required and each.outcome == "not run"}
    for name in facts.components:
        evidence = Evidence(results.get(name, []))
        yield from _waived(name, evidence)
        if not (backend.required_above_level or name in unfinished):
            yield from _not_compared(name, evidence, results.get(name, []), facts.limits)


def _waived(name: str, evidence: Evidence) -> Iterator[str]:
    operations = COMPONENTS[name].operations if name in COMPONENTS else {}
    lost = [
        op
        for op, count in evidence.waived_operations.items()
        if op in operations and count > MOST_WITHHELD * (count + evidence.operations[op])
    ]
    kept = {operations[op].rule.id for op in evidence.operations if op in operations and op not in lost}
    unchecked = (evidence.waived_rules - evidence.rules) | ({operations[op].rule.id for op in lost} - kept)
    if unchecked:
        yield f"waivers left {listed(sorted(unchecked))} unchecked on {name}"
    if lost:
        yield f"waivers kept all or nearly all calls of {listed(sorted(lost))} on {name} from being compared"


def _not_compared(name: str, evidence: Evidence, results: list[Result], limits: Limits) -> Iterator[str]:
    if not evidence.steps or name not in COMPONENTS:
        reasons = Counter(result.message for result in results if result.outcome == "unsupported")
        yield ": ".join([f"no step of {name} was compared", *(reason for reason, _ in reasons.most_common(1))])
        return
    skipped = [each.withheld for each in results if each.required and each.outcome == "unsupported" and each.withheld]
    due = {op for each in skipped for op in each.operations if op in COMPONENTS[name].operations}
    if missing := due - evidence.operations.keys() - evidence.waived_operations.keys():
        yield f"no call of {listed(sorted(missing))} on {name} was compared"
    if unchecked := {rule for each in skipped for rule in each.rules} - evidence.rules - evidence.waived_rules:
        yield f"{listed(sorted(unchecked))} went unchecked on {name}"
    dtypes = () if set(limits.dtypes) >= set(DTYPE_NAMES) else limits.dtypes  # The required cases are for all.
    for field, declared in {"dtype": dtypes, "page_size": limits.page_sizes or ()}.items():
        if values := [each for each in declared if each not in evidence.values[field] and _takes(name, field, each)]:
            yield f"no step of {name} was compared at {field.replace('_', ' ')} {listed(values)}"


def _takes(name: str, field: str, value: Any) -> bool:
    """Says whether the contract lets a component have this value. A token allocator has only page size 1, say."""
    if field not in COMPONENTS[name].config_type.__struct_fields__:
        return False
    configs = (case.scenario(0).config for case in all_cases() if case.id.startswith(f"{name}/"))
    return with_value(next(configs), field, value) is not None
