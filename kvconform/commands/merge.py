"""`kvconform merge`: one report from those of a split run."""

import argparse
import sys

from kvconform.engine.errors import BadInputError
from kvconform.verdict import summary
from kvconform.verdict.files import write_report
from kvconform.verdict.judge import judge
from kvconform.verdict.merge import merge
from kvconform.verdict.model import read_report


def main(options: argparse.Namespace) -> int:
    first, *others = [path / "report.json" if path.is_dir() else path for path in options.reports]
    try:
        report = read_report(path := first)
        for path in others:
            merge(report, read_report(path))
        judge(report)
        write_report(options.report, report)
    except (BadInputError, OSError) as error:
        print(error.in_file(path) if isinstance(error, BadInputError) else f"kvconform: {error}", file=sys.stderr)
        return 2
    print(summary.title(report), *summary.lines(report), f"report: {options.report / 'report.html'}", sep="\n")
    return int(report.failed())
