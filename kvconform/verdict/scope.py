"""What a verdict is about, and what it says nothing of."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from kvconform.conformance.catalog import COMPONENTS
from kvconform.contract import rules
from kvconform.contract.configs import ALL_DTYPE_NAMES
from kvconform.verdict.evidence import Evidence, by_component
from kvconform.verdict.model import BackendReport, Report
from kvconform.verdict.words import counted, listed
from kvconform.worker.facts import Facts, Limits


def scope(backend: BackendReport, facts: Facts) -> str:
    compared = {result.component for result in backend.results if result.steps or result.broken_rule}
    where = f"{len(compared)} of {len(COMPONENTS)} components, {facts.mode} on {facts.device}, profile {facts.profile}"
    if facts.port is None:
        return where
    launches = Evidence(backend.results).launches
    kernels = [name for name in facts.port.kernels if launches[name]]
    classes = [name for name in facts.port.classes if name in compared]
    own = [f"{counted(len(kernels), 'kernel')} ({listed(kernels, 4)})"] * bool(kernels)
    own += [f"{counted(len(classes), 'class')} (for {listed(classes, 4)})"] * bool(classes)
    if not own and (facts.port.kernels or facts.port.classes):  # A call that ends the process leaves no count.
        return f"{where}; none of the port's code is known to have run"
    if not own:
        return f"{where}; no code was the port's, and all that ran is {facts.port.other_code}'s"
    rest = f", and the rest is {facts.port.other_code}'s" * bool(compared - set(classes))
    return f"{where}; the port's code that ran is {listed(own)}{rest}"


def not_tested(report: Report, backend: BackendReport, facts: Facts) -> Iterator[str]:
    """Gives a sentence for each limit of the run or of the declaration."""
    if facts.mode != "hardware":
        yield f"Real hardware: the run was {facts.mode}."
    elif facts.device == "cpu":
        yield "Any accelerator: the run was on the CPU."
    if report.order == "any":
        yield "The order in which pages are handed out."
    if others := [name for name in COMPONENTS if name not in facts.components]:
        yield f"{counted(len(others), 'component')} that the backend does not declare: {listed(others)}."
    yield from _undeclared(facts)
    declared = [result for result in backend.results if result.component in facts.components]
    if missing := sum(result.outcome == "not run" for result in declared) + backend.required_above_level:
        yield f"{counted(missing, 'case')} of the declared components that did not run."
    if reasons := Counter(result.message for result in declared if result.outcome == "unsupported"):
        counts = [f"{why.removeprefix(f'backend {facts.name} ')} ({count})" for why, count in reasons.most_common()]
        yield f"{counted(reasons.total(), 'unsupported case')} of the declared components: {listed(counts, 6)}."
    yield from _never_called(backend, facts)
    if steps := withheld_steps(backend):
        yield f"{counted(steps, 'step')} after the failures that waivers cover."
    checked = Evidence(backend.results).rules
    if unchecked := [rule.id for rule in (rules.NO_WAIT, rules.ILLEGAL_REFUSED) if rule.id not in checked]:
        yield f"The rule{'s' * (len(unchecked) > 1)} {listed(unchecked)}."
    yield "Speed, and any part of a server outside its KV-cache memory layer."


def withheld_steps(backend: BackendReport) -> int:
    return sum(result.withheld.steps for result in backend.results if result.withheld and result.withheld.waivers)


def _never_called(backend: BackendReport, facts: Facts) -> Iterator[str]:
    """An operation may be illegal within the backend's limits, as a plain `alloc` is on a paged SWA allocator."""
    for name, results in by_component(backend).items():
        outcomes, made = {result.outcome for result in results}, Evidence(results).operations
        if made and name in COMPONENTS and outcomes <= {"passed", "unsupported"}:
            declared = [op for op in COMPONENTS[name].operations if (name, op) not in facts.limits.left_out]
            if idle := [op for op in declared if op not in made]:
                yield f"Operations of {name} that no case made: {listed(idle)}."


def _undeclared(facts: Facts) -> Iterator[str]:
    limits, usual = facts.limits, Limits()
    if dtypes := [name for name in ALL_DTYPE_NAMES if name not in limits.dtypes]:
        yield f"Dtypes that the backend does not declare: {listed(dtypes)}."
    if any(name.startswith("pool.") for name in facts.components):
        for slot in {0, -1} - set(limits.padding_slots):
            yield f"Slot {slot} as padding, which the backend does not declare."
    if formats := [name for name in usual.kv_formats if name not in limits.kv_formats]:
        yield f"Block-scaled formats that the backend does not declare: {listed(formats)}."
    if limits.page_sizes is not None:
        yield f"Page sizes other than {listed(limits.page_sizes) or 'none'}."
    if policies := [name for name in usual.eviction_policies if name not in limits.eviction_policies]:
        yield f"Eviction policies that the backend does not declare: {listed(policies)}."
    flags = {"namespaces": limits.namespaces, "EAGLE keys": limits.eagle_keys, "need_sort": limits.need_sort}
    if lacking := [name for name, is_declared in flags.items() if not is_declared]:
        yield f"Options that the backend does not declare: {listed(lacking)}."
    left_out = defaultdict(list)
    for component, operation in limits.left_out:
        if component in COMPONENTS and operation in COMPONENTS[component].operations:
            left_out[component].append(operation)
    for component in facts.components:
        if operations := left_out[component]:
            yield f"Operations of {component} that the backend leaves out: {listed(operations)}."
