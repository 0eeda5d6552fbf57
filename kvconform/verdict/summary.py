"""A report in a few lines."""

from collections import Counter
from collections.abc import Iterator

from kvconform.engine.report import describe_backend
from kvconform.verdict.model import OUTCOMES, BackendReport, Report

_ALWAYS_SHOWN = ("passed", "failed", "unsupported", "not run")


def title(report: Report) -> str:
    shards = "".join(f", shard {k}/{n}" for k, n in report.shards)
    return f"kvconform: level {report.level}, seed {report.seed}{', any order' * (report.order == 'any')}{shards}"


def lines(report: Report) -> Iterator[str]:
    for backend in report.backends:
        yield from _backend_lines(backend)
    for problem in report.problems:
        yield f"FAILED: {problem}"


def _backend_lines(backend: BackendReport) -> Iterator[str]:
    if backend.facts is None:
        yield f"{backend.name}: {len(backend.results)} not run: {backend.error}"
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
        yield "  the simulated device counted " + ", ".join(f"{n} {kind}" for kind, n in counts_of_device.items())
    if launches:
        yield f"  {launches.total()} kernels launched: " + ", ".join(f"{k} {n}" for k, n in sorted(launches.items()))
    if inexact := sum(result.inexact_steps for result in backend.results):
        yield f"  {inexact} of the steps have a result held to a bound, not bit for bit"
    yield from (f"  {component}: {cls}" for component, cls in backend.facts.implementations.items())
    yield from (f"  warning: {warning}" for warning in backend.facts.warnings)
    reasons = "; ".join(backend.reasons) or f"profile {backend.facts.profile}, on {backend.facts.device}"
    yield f"  verdict: {backend.verdict} ({reasons})"
