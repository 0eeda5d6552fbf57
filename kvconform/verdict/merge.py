"""One report from those of a split run."""

import msgspec

from kvconform.engine.errors import BadInputError
from kvconform.verdict.model import BackendReport, Report, Result
from kvconform.verdict.words import listed
from kvconform.worker.facts import Facts


def merge(into: Report, part: Report) -> None:
    """The caller judges the result. Raises BadInputError, and changes nothing, if they are not of one run."""
    for name, ours in _settings(into).items():
        if (theirs := _settings(part)[name]) != ours:
            raise BadInputError(f"it is of another run: its {name} is {_brief(theirs)}, not {_brief(ours)}")
    if repeated := set(into.shards) & set(part.shards):
        raise BadInputError("shard {}/{} is there twice".format(*min(repeated)))
    backends = [_joined(*pair) for pair in zip(into.backends, part.backends, strict=True)]
    into.backends, into.shards = backends, sorted(into.shards + part.shards)
    into.stopped = into.stopped or part.stopped
    into.date = min(filter(None, [into.date, part.date]), default="")
    into.commands += part.commands


def missing_shards(report: Report) -> list[str]:
    """Gives the problem of a joined report that lacks parts, if it does."""
    present, total = {part for part, _ in report.shards}, max((parts for _, parts in report.shards), default=0)
    first = next(part for part in range(1, len(present) + 2) if part not in present)
    others = total - len(present) - 1
    return [f"shard {first}/{total} is missing{f', and {others} more' * (others > 0)}"] if first <= total else []


def _joined(ours: BackendReport, theirs: BackendReport) -> BackendReport:
    base, other = (ours, theirs) if ours.facts else (theirs, ours)
    facts = base.facts
    if facts and other.facts:
        if any(result.interpreted for result in (*base.results, *other.results)):
            facts, other_facts = facts.as_interpreted(), other.facts.as_interpreted()
        else:
            other_facts = other.facts
        for name, value in _identity(facts).items():
            if (seen := _identity(other_facts)[name]) != value:
                raise BadInputError(f"backend {ours.name} ran with the {name} {_brief(seen)}, not {_brief(value)}")
        facts = msgspec.structs.replace(
            facts,
            device_name=_either(facts.device_name, other_facts.device_name),
            driver=_either(facts.driver, other_facts.driver),
            warnings=list(dict.fromkeys(facts.warnings + other_facts.warnings)),
        )
    results = [max(pair, key=Result.gravity) for pair in zip(base.results, other.results, strict=True)]
    error, must_run = ours.error or theirs.error, ours.must_run or theirs.must_run
    return msgspec.structs.replace(base, facts=facts, results=results, error=error, must_run=must_run)


def _either(ours: str, theirs: str) -> str:
    """The parts may have run on machines that differ."""
    return ours if theirs in ours else listed([ours, theirs])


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


def _identity(facts: Facts) -> dict[str, object]:
    return {
        "mode": facts.mode,
        "device": facts.device.partition(":")[0],
        "profile": facts.profile,
        "components": sorted(facts.components),
        "limits": facts.limits,
        "classes": facts.implementations,
        "versions": facts.versions,
        "port": facts.port,
    }


def _brief(value: object) -> str:
    return text if len(text := str(value)) < 100 else f"{text[:100]}..."
