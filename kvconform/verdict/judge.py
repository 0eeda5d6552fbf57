"""What a run may claim."""

from collections.abc import Iterator

from kvconform.conformance.catalog import all_cases
from kvconform.contract import rules
from kvconform.verdict.evidence import missing_evidence
from kvconform.verdict.model import FAILURES, BackendReport, Report, Result, Verdict
from kvconform.verdict.scope import scope, withheld_steps
from kvconform.verdict.waivers import Waiver
from kvconform.verdict.words import counted


def judge(report: Report, require: Verdict | None = None) -> None:
    """Fills in each backend's verdict and the run's problems. A verdict below `require` is one of those."""
    for backend in report.backends:
        if backend.facts and any(result.interpreted for result in backend.results):
            backend.facts = backend.facts.as_interpreted()
        backend.verdict, backend.reasons = _verdict(report, backend)
        backend.scope = scope(backend, backend.facts) if backend.facts else ""
    report.problems = list(_problems(report))
    if require:
        judged = [each for each in report.backends if each.must_run or each.facts] or report.backends
        short = [each for each in judged if each.verdict not in ("conforms", require)]
        report.problems += [f"--require {require} is not met: {each.name} got {each.verdict}" for each in short]


def _verdict(report: Report, backend: BackendReport) -> tuple[Verdict, list[str]]:
    failed = [result for result in backend.results if result.outcome in FAILURES]
    unloaded = [f"it did not load{' in one part of the run' * bool(backend.facts)}: {backend.error}"]
    faults = unloaded * bool(backend.error and backend.must_run)
    if wrong := sum(result.broken_rule not in rules.OF_COST for result in failed):
        faults.append(f"{wrong} of its cases failed")
    if costly := len(failed) - wrong:
        faults.append(f"{counted(costly, 'case')} broke a rule of cost that it promised to keep")
    if faults:
        return "fails", faults
    if backend.facts is None:
        return "incomplete", unloaded if backend.error else ["the run did not get to it"]

    outcomes, gaps, limits = backend.outcomes(), [], []
    missing = sum(result.required and result.outcome == "not run" for result in backend.results)
    if missing := missing + backend.required_above_level:
        gaps.append(f"{missing} cases that profile {backend.facts.profile} requires did not run")
    elif report.stopped:
        gaps.append("the run stopped early")
    if not outcomes["passed"]:
        gaps.append("no case passed")
    gaps += missing_evidence(backend, backend.facts)
    if backend.facts.mode != "hardware":
        limits.append(f"the run was {backend.facts.mode}, and says nothing of hardware")
    if report.order == "any":
        limits.append("pages may come in any order, so only the safety rules and the content were checked")
    if outcomes["waived"]:
        steps = f", which kept {counted(withheld_steps(backend), 'step')} from being compared" * bool(
            backend.facts.port
        )
        limits.append(f"{outcomes['waived']} failed cases are waived{steps}")
    return "incomplete" if gaps else "passes" if limits else "conforms", gaps + limits


def _problems(report: Report) -> Iterator[str]:
    if report.stopped:
        yield report.stopped
    tried = [backend for backend in report.backends if backend.outcomes()["not run"] < len(backend.results)]
    idle = [backend for backend in tried if not backend.steps() and backend.verdict != "fails"]
    whole = not report.shards or len(report.shards) == report.shards[0][1]
    for backend in idle:
        if len(idle) == len(tried) or (backend.must_run and whole):
            yield f"nothing was compared on {backend.name}"
    if report.waivers:
        ids = [*(case.id for case in all_cases()), *(result.case for result in report.backends[0].results)]
        yield from filter(None, (waiver.problem(ids) or _idle_waiver(report, waiver) for waiver in report.waivers))


def _idle_waiver(report: Report, waiver: Waiver) -> str | None:
    """It is judged once every case of the level that it covers has run."""
    covered = [
        each for backend in report.backends if backend.facts for each in backend.results if waiver.covers(each.case)
    ]
    if not covered or any(each.outcome == "not run" or _works(waiver, each) for each in covered):
        return None
    if all(each.outcome == "unsupported" for each in covered):
        return f"{waiver} matches nothing: its cases are unsupported"
    if waiver.rule is None and (ended := {each.broken_rule for each in covered} & set(rules.OF_THE_PROCESS)):
        return (
            f"{waiver} matches nothing: it covers a crash or a hang only if it names the rule, {min(map(str, ended))}"
        )
    if any(each.outcome != "passed" and each.broken_rule for each in covered) and waiver.case:
        return f"{waiver} matches nothing: its cases fail on other rules"
    return f"{waiver} covers only passing cases"


def _works(waiver: Waiver, result: Result) -> bool:
    if result.withheld and waiver in result.withheld.waivers:
        return True
    if result.outcome == "waived" and waiver.waives(result.case, result.broken_rule, result.message):
        return True
    return any(waiver.rule in (None, cost.rule) for cost in result.costs)
