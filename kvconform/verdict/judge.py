"""What a run may claim."""

from collections.abc import Iterator

from kvconform.conformance.catalog import all_cases
from kvconform.verdict.model import FAILURES, BackendReport, Report, Verdict
from kvconform.verdict.waivers import Waiver


def judge(report: Report) -> None:
    """Fills in each backend's verdict and the run's problems."""
    for backend in report.backends:
        backend.verdict, backend.reasons = _verdict(report, backend)
    report.problems = list(_problems(report))


def _verdict(report: Report, backend: BackendReport) -> tuple[Verdict, list[str]]:
    if backend.facts is None:
        return "fails" if backend.must_run else "incomplete", [f"it did not load: {backend.error}"]
    outcomes = backend.outcomes()
    if failures := sum(outcomes[outcome] for outcome in FAILURES):
        return "fails", [f"{failures} of its cases failed"]

    gaps, limits = [], []
    missing = sum(result.required and result.outcome == "not run" for result in backend.results)
    if missing := missing + backend.required_above_level:
        gaps.append(f"{missing} cases that profile {backend.facts.profile} requires did not run")
    if not outcomes["passed"]:
        gaps.append("no case passed")
    if backend.facts.mode != "hardware":
        limits.append(f"the run was {backend.facts.mode}, and says nothing of hardware")
    if report.order == "any":
        limits.append("pages may come in any order, so only the safety rules and the content were checked")
    waived = [f"{outcomes['waived']} failed cases are waived"] * bool(outcomes["waived"])
    return "incomplete" if gaps else "passes" if limits or waived else "conforms", gaps + limits + waived


def _problems(report: Report) -> Iterator[str]:
    if report.stopped:
        yield report.stopped
    tried = [backend for backend in report.backends if backend.outcomes()["not run"] < len(backend.results)]
    idle = [backend for backend in tried if not backend.steps()]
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
    if not covered or any(each.outcome == "not run" for each in covered):
        return None
    if any(each.outcome == "waived" and waiver.waives(each.case, each.broken_rule, each.message) for each in covered):
        return None
    if all(each.outcome == "unsupported" for each in covered):
        return f"{waiver} matches nothing: its cases are unsupported"
    if any(each.outcome != "passed" and each.broken_rule for each in covered) and waiver.case:
        return f"{waiver} matches nothing: its cases fail on other rules"
    return f"{waiver} covers only passing cases"
