"""One report from those of a split run."""

import msgspec

from kvconform.engine.errors import BadInputError
from kvconform.verdict.model import FAILURES, BackendReport, Report, Result


def merge(into: Report, part: Report) -> None:
    """The caller judges the result. Raises BadInputError, and changes nothing, if they are not of one run."""
    for name, ours in _settings(into).items():
        if (theirs := _settings(part)[name]) != ours:
            raise BadInputError(f"it is of another run: its {name} is {_brief(theirs)}, not {_brief(ours)}")
    if repeated := set(into.shards) & set(part.shards):
        raise BadInputError("shard {}/{} is there twice".format(*min(repeated)))
    for ours, theirs in zip(into.backends, part.backends, strict=True):
        if ours.facts and theirs.facts and _identity(ours) != _identity(theirs):
            raise BadInputError(f"backend {ours.name} ran as {_identity(theirs)}, not as {_identity(ours)}")

    into.shards = sorted(into.shards + part.shards)
    into.stopped = into.stopped or part.stopped
    for at, (ours, theirs) in enumerate(zip(into.backends, part.backends, strict=True)):
        base = ours if ours.facts else theirs
        results = [
            max(pair, key=_weight) for pair in zip(base.results, (theirs if ours.facts else ours).results, strict=True)
        ]
        into.backends[at] = msgspec.structs.replace(base, results=results)


def _settings(report: Report) -> dict[str, object]:
    return {
        "kvconform version": report.kvconform,
        "level": report.level,
        "seed": report.seed,
        "order": report.order,
        "number of shards": report.shards[0][1] if report.shards else None,
        "list of backends": [backend.name for backend in report.backends],
        "list of waivers": report.waivers,
        "list of cases": [[result.case for result in backend.results] for backend in report.backends],
    }


def _brief(value: object) -> str:
    return text if len(text := str(value)) < 100 else f"{text[:100]}..."


def _identity(backend: BackendReport) -> object:
    facts = backend.facts
    return facts and (facts.mode, facts.device.partition(":")[0], facts.profile, facts.implementations, facts.versions)


def _weight(result: Result) -> tuple[bool, bool]:
    """If two runs made the same case, a failure counts."""
    return result.outcome in (*FAILURES, "waived"), result.outcome != "not run"
