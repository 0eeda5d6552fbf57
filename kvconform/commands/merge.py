"""`kvconform merge`: one report from those of a split run."""

import argparse
import sys

from kvconform.engine.errors import BadInputError
from kvconform.verdict import summary
from kvconform.verdict.files import write_report
from kvconform.verdict.folder import TRACES, clear_folder
from kvconform.verdict.judge import judge
from kvconform.verdict.merge import merge, missing_shards
from kvconform.verdict.model import read_report, report_file


def main(options: argparse.Namespace) -> int:
    first, *others = files = [report_file(path) for path in options.reports]
    try:
        if options.report.resolve() not in [file.parent.resolve() for file in files]:
            clear_folder(options.report)
        report = read_report(path := first)
        for path in others:
            merge(report, read_report(path))
        judge(report, getattr(options, "require", None))
        report.problems += missing_shards(report)
        write_report(options.report, report, [file.parent / TRACES for file in files])
    except (BadInputError, OSError) as error:
        print(error.in_file(path) if isinstance(error, BadInputError) else f"kvconform: {error}", file=sys.stderr)
        return 2
    print(*summary.failure_lines(report), summary.title(report), *summary.lines(report), sep="\n")
    print(f"report: {options.report / 'report.html'}")
    return int(report.failed())
