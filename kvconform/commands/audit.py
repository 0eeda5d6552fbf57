"""`kvconform audit`: the findings of a watch, or the pages that a recording leaves held."""

import argparse
import sys
from pathlib import Path
from typing import TypeVar

import msgspec

from kvconform.engine.errors import BadInputError
from kvconform.engine.jsonl import parse, read_text
from kvconform.watch.findings import FINDING_FILES, FORMAT, STATUS_FILE, Finding, Status, printable
from kvconform.watch.rules import RULES

T = TypeVar("T")
NONE, SOME, BAD_INPUT = 0, 1, 2


class _Version(msgspec.Struct):
    format: str


def main(options: argparse.Namespace) -> int:
    path: Path = options.path
    try:
        return _audit_watch(path) if path.is_dir() else _audit_recording(path)
    except BadInputError as error:
        print(error.in_file(path), file=sys.stderr)
        return BAD_INPUT


def _audit_watch(parent: Path) -> int:
    """A damaged file hides no finding in another."""
    problems: list[str] = []

    def read(pattern: str, kind: type[T]) -> dict[Path, T]:
        found = {}
        for path in sorted([*parent.glob(pattern), *parent.glob(f"*/{pattern}")]):
            try:
                if (version := parse(None, text := read_text(path), _Version).format) != FORMAT:
                    raise BadInputError(f"unknown format {version!r}; this release reads {FORMAT}")
                found[path] = parse(None, text, kind)
            except BadInputError as error:
                problems.append(error.in_file(path))
        return found

    findings, statuses = read(FINDING_FILES, Finding), read(STATUS_FILE, Status)
    for path, finding in sorted(findings.items(), key=lambda item: item[1].time):
        print(*finding.lines(), sep="\n")
        if finding.rule in RULES:
            print(f"  rule: {RULES[finding.rule].text}")
        print(
            f"  trace: {printable(str(path.parent / finding.trace))}" if finding.trace else f"  file: {path}",
            end="\n\n",
        )
    for path, status in statuses.items():
        print(*_summary(path.parent.name, status, sum(each.parent == path.parent for each in findings)), sep="\n")
        if status.stopped:
            problems.append(f"{path.parent}: the watch stopped after step {status.steps}: {printable(status.stopped)}")
    has_findings = bool(findings) or any(status.findings for status in statuses.values())
    if not (has_findings or problems or any(status.steps for status in statuses.values())):
        cause = (
            "the server has run no batch" if statuses else "no server has run with KVCONFORM_WATCH set to this folder"
        )
        problems.append(f"{parent}: nothing was watched: {cause}")
    for problem in problems:
        print(problem, file=sys.stderr)
    return SOME if has_findings else BAD_INPUT if problems else NONE


def _summary(name: str, status: Status, num_files: int) -> list[str]:
    count = max(status.findings, num_files)
    lines = [
        f"{printable(name)}: {printable(status.about)}",
        f"  {count or 'no'} finding{'s' * (count != 1)} in {status.steps:,} steps; checked {status.rows:,} rows, "
        f"{status.pages:,} pages and {status.locks:,} locks, and {status.compared_calls:,} calls against the reference",
    ]
    if count > num_files:
        lines.append(f"  {count - num_files:,} of the findings were counted and not kept")
    if status.beam_steps:
        lines.append(f"  {status.beam_steps:,} steps had a beam search, and were not checked for leaked pages")
    return lines


def _audit_recording(path: Path) -> int:
    from kvconform.recording.held import audit

    lines, is_clean = audit(path)
    print(*lines, sep="\n")
    return NONE if is_clean else SOME
