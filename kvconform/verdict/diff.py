"""What has changed from one report to another."""

from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from kvconform.verdict.evidence import Evidence, by_component
from kvconform.verdict.groups import Group, groups
from kvconform.verdict.model import FAILURES, BackendReport, Report, Result
from kvconform.verdict.words import counted, listed

_BROKEN = (*FAILURES, "waived")
_RAN = (*_BROKEN, "passed")


class Changes(NamedTuple):
    """Of one backend."""

    old: BackendReport | None
    new: BackendReport | None
    failing: list[Group]
    passing: list[Result]
    lost: list[str]
    """Sentences on what the old run compared and the new one did not."""
    load_error: str | None

    def is_worse(self) -> bool:
        return bool(self.failing or self.lost or self.load_error)


def diff(old: Report, new: Report) -> Iterator[Changes]:
    """Pairs backends by name. Two reports of one backend each are compared whatever the names, as for a fork."""
    olds, news = ({each.name: each for each in report.backends if each.facts or each.must_run} for report in (old, new))
    if len(olds) == len(news) == 1:
        olds = dict(zip(news, olds.values(), strict=True))
    for name in olds | news:
        before, after = olds.get(name), news.get(name)
        was = {result.case: result for result in before.results} if before else {}
        now = {result.case: result for result in after.results} if after else {}
        failing = [each for each in now.values() if _fails_anew(was.get(each.case), each)]
        lost = list(_lost_cases(was, now))
        if before and after and before.facts and after.facts:
            lost += _lost_evidence(before, after)
            if before.facts.mode == "hardware" != after.facts.mode:
                lost.append(f"the run was on hardware, and is now {after.facts.mode}")
            if (old.order, new.order) == ("exact", "any"):
                lost.append("the order of pages is no longer compared")
        yield Changes(
            before,
            after,
            groups(msgspec.structs.replace(after, results=failing), _BROKEN) if after else [],
            [each for each in was.values() if each.outcome in _BROKEN and _outcome(now, each.case) == "passed"],
            lost,
            after.error if after and after.must_run and not (before and before.error) else None,
        )


def _outcome(results: dict[str, Result], case: str) -> str:
    return results[case].outcome if case in results else "not in the report"


def _fails_anew(was: Result | None, now: Result) -> bool:
    """A waiver does not hide a new failure, and neither does an old failure of the same case on another rule."""
    if now.outcome not in _BROKEN:
        return False
    return was is None or was.gravity() < now.gravity() or was.broken_rule != now.broken_rule


def _lost_cases(was: dict[str, Result], now: dict[str, Result]) -> Iterator[str]:
    for outcome in ("unsupported", "not run", "not in the report"):
        if cases := [case for case, each in was.items() if each.outcome in _RAN and _outcome(now, case) == outcome]:
            yield f"{counted(len(cases), 'case')} that ran before, now {outcome}: {listed(cases, 3)}"


def _lost_evidence(before: BackendReport, after: BackendReport) -> Iterator[str]:
    """A case that is fitted to a narrower declaration still passes, and compares less."""
    if not (before.facts and before.facts.port and after.facts and after.facts.port):
        return
    results = by_component(after)
    for name, earlier in by_component(before).items():
        passing = {each.case for each in results.get(name, []) if each.outcome == "passed"}
        was, now = Evidence(each for each in earlier if each.case in passing), Evidence(results.get(name, []))
        gone = [op for op in was.operations if op not in now.operations]
        gone += [f"{key} {value}" for key, seen in was.values.items() for value in sorted(seen - now.values[key])]
        if gone and before.facts.limits != after.facts.limits:  # Else it is only another seed's draw.
            yield f"{name} is no longer compared with {listed(gone)}"
    ran, runs = Evidence(before.results).launches, Evidence(after.results).launches
    if idle := [name for name in after.facts.port.kernels if ran[name] and not runs[name]]:
        yield f"the port's kernel{'s' * (len(idle) > 1)} {listed(idle)} no longer ran"
