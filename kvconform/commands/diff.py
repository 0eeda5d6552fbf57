"""`kvconform diff`: what newly fails, what newly passes, and what is no longer compared."""

import argparse
import sys
from collections.abc import Iterator

from kvconform.engine.errors import BadInputError
from kvconform.engine.report import describe_backend
from kvconform.verdict.diff import Changes, diff
from kvconform.verdict.model import BackendReport, read_report, report_file
from kvconform.verdict.summary import MOST_EXAMPLES, MOST_LINES
from kvconform.verdict.words import counted, listed


def main(options: argparse.Namespace) -> int:
    try:
        old, new = read_report(path := report_file(options.old)), read_report(path := report_file(options.new))
    except BadInputError as error:
        print(error.in_file(path), file=sys.stderr)
        return 2
    if old.seed != new.seed:
        print(f"The seeds are {old.seed} and {new.seed}, so generated cases of one id made other calls.")
    found = list(diff(old, new))
    for changes in found:
        print(*_lines(changes), sep="\n")
    if stopped := new.stopped and not old.stopped:
        print(f"The new run stopped early: {new.stopped}")
    return int(bool(stopped) or any(changes.is_worse() for changes in found))


def _lines(changes: Changes) -> Iterator[str]:
    yield f"old: {_describe(changes.old)}"
    yield f"new: {_describe(changes.new)}"
    if changes.load_error:
        yield f"it no longer loads: {changes.load_error}"
    yield f"newly failing: {counted(sum(len(group.results) for group in changes.failing), 'case')}"
    for number, group in enumerate(changes.failing):
        yield f"  {group.title()}"
        yield f"    {listed((result.case for result in group.results), MOST_EXAMPLES)}"
        if number < MOST_EXAMPLES:
            yield from (f"    {line}" for line in group.example.message.splitlines())
    yield f"newly passing: {counted(len(changes.passing), 'case')}"
    if changes.passing:
        yield f"  {listed((result.case for result in changes.passing), MOST_LINES)}"
    yield f"coverage lost:{' none' * (not changes.lost)}"
    yield from (f"  {line}" for line in changes.lost)


def _describe(backend: BackendReport | None) -> str:
    if backend is None:
        return "the report does not have this backend"
    if (facts := backend.facts) is None:
        return f"{backend.name}: {backend.verdict}"
    about = [facts.port.version, f"driver {facts.driver or 'unknown'}"] if facts.port else []
    return f"{', '.join([describe_backend(facts), *about])}: {backend.verdict}"
