"""A report in a few lines."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping

from kvconform.engine.report import describe_backend
from kvconform.verdict.groups import costs, groups
from kvconform.verdict.model import FAILURES, OUTCOMES, BackendReport, Report
from kvconform.verdict.scope import withheld_steps
from kvconform.verdict.words import counted, listed

_ALWAYS_SHOWN = ("passed", "failed", "unsupported", "not run")
_SEARCHED = {"states": "state", "pairs": "pair", "histories": "history"}
_NUMBER = re.compile(r"^\d+")
MOST_EXAMPLES = 5
MOST_LINES = 20
"""Of a list that can be long, such as the causes of failures. A report's page has them all."""


def title(report: Report) -> str:
    shards = "".join(f", shard {k}/{n}" for k, n in report.shards)
    return f"kvconform: level {report.level}, seed {report.seed}{', any order' * (report.order == 'any')}{shards}"


def lines(report: Report) -> Iterator[str]:
    for backend in report.backends:
        yield from _backend_lines(backend)
    for problem in report.problems:
        yield f"FAILED: {problem}"


def failure_lines(report: Report, printed: Mapping[tuple[str, str], str] | None = None) -> Iterator[str]:
    """Gives each cause with its count and its example. `printed` has what a backend wrote to the terminal in a case."""
    for backend in report.backends:
        found = groups(backend, FAILURES)
        for number, group in enumerate(found[:MOST_LINES]):
            yield f"{backend.name}: {'cost, not a wrong result: ' * group.is_of_cost}{group.title()}"
            if number < MOST_EXAMPLES:
                yield from group.example.message.splitlines()
                output = (printed or {}).get((backend.name, group.example.case), "")
                yield from (f"printed  {line}" for line in output.splitlines()[:MOST_LINES])
                yield ""
        if rest := found[MOST_LINES:]:
            yield f"{backend.name}: {sum(len(each.results) for each in rest)} more cases failed, of {len(rest)} causes"


def coverage(backend: BackendReport) -> Iterator[str]:
    """Says what the searches covered, and how cases were fitted to the backend's limits."""
    if searches := [result.searched for result in backend.results if result.searched and result.outcome == "passed"]:
        sums = [counted(sum(each.get(key, 0) for each in searches), noun) for key, noun in _SEARCHED.items()]
        depths = sorted(each.get("depth", 0) for each in searches)
        depth = f"{depths[0]} to {depths[-1]}" if depths[0] < depths[-1] else depths[0]
        yield f"{len(searches)} search{'es' * (len(searches) > 1)} covered {listed(sums)}, to a depth of {depth}"
    if fitted := [result.fitted for result in backend.results if result.fitted]:
        notes = Counter(_NUMBER.sub("some", note) for each in fitted for note in dict.fromkeys(each))
        counts = [f"{note} ({count})" for note, count in notes.most_common()]
        more = [f"{len(counts) - MOST_EXAMPLES} other changes"] * (len(counts) > MOST_EXAMPLES)
        yield f"cases fitted to the backend's limits, {len(fitted)} in all: {'; '.join(counts[:MOST_EXAMPLES] + more)}"


def defect_lines(backend: BackendReport) -> Iterator[str]:
    """Says which known defects of the SGLang release the run met, and which are gone."""
    for outcomes, words in (
        (FAILURES, "known defects of SGLang's own failed cases here, which --waivers upstream would waive"),
        (("waived",), "known defects that are waived"),
        (("passed",), "known defects of this release that are fixed here"),
    ):
        if names := sorted({each.defect for each in backend.results if each.defect and each.outcome in outcomes}):
            yield f"{words}: {', '.join(names)}"


def cost_lines(backend: BackendReport) -> Iterator[str]:
    for cost, count in costs(backend):
        promise = (
            "the backend promised this" if cost.promised else "the backend did not promise this, so it is no failure"
        )
        yield f"{cost}, in {counted(count, 'case')}; {promise}"


def _backend_lines(backend: BackendReport) -> Iterator[str]:
    if backend.facts is None:
        yield f"{backend.name}: {len(backend.results)} not run: {backend.error or backend.reasons[0]}"
        return
    outcomes = backend.outcomes()
    counts = ", ".join(f"{outcomes[each]} {each}" for each in OUTCOMES if outcomes[each] or each in _ALWAYS_SHOWN)
    yield f"{describe_backend(backend.facts)}: {counts}; {backend.steps()} steps compared"
    launches: Counter[str] = Counter()
    counts_of_device: Counter[str] = Counter()
    for result in backend.results:
        launches.update(result.launches)
        counts_of_device.update(result.device_counts)
    if counts_of_device:
        yield "  the simulated device counted " + ", ".join(
            f"{counts_of_device[kind]} {kind}" for kind in ("waits", "launches", "uploads")
        )
    if launches:
        yield f"  {launches.total()} kernels launched: " + ", ".join(f"{k} {n}" for k, n in sorted(launches.items()))
    if inexact := sum(result.inexact_steps for result in backend.results):
        yield f"  {inexact} of the steps have a result held to a bound, not bit for bit"
    yield from (f"  {line}" for line in coverage(backend))
    if backend.verdict == "fails" and (steps := withheld_steps(backend)):
        yield f"  waivers kept {counted(steps, 'step')} from being compared"
    yield from (f"  {component}: {cls}" for component, cls in backend.facts.implementations.items())
    yield from (f"  {note}" for note in (*backend.facts.notes, *defect_lines(backend)))
    yield from (f"  warning: {warning}" for warning in backend.facts.warnings)
    yield from (f"  cost: {line}" for line in list(cost_lines(backend))[:MOST_LINES])
    yield f"  verdict: {backend.verdict} ({backend.scope}){': ' * bool(backend.reasons)}{'; '.join(backend.reasons)}"
