"""A report as JSON, JUnit XML and an HTML page."""

import re
from collections import Counter, defaultdict
from pathlib import Path
from xml.etree import ElementTree

import jinja2
import msgspec

from kvconform.engine.jsonl import write_whole
from kvconform.engine.report import describe_backend
from kvconform.verdict import summary
from kvconform.verdict.model import FAILURES, OUTCOMES, BackendReport, Report

_JUNIT_TAGS = {"failed": "failure", "crashed": "error", "timed out": "error"}
_NOT_TEXT = re.compile("[^\t\n\r -\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")
"""What XML cannot hold."""


def write_report(folder: Path, report: Report) -> None:
    texts = {"junit.xml": _junit(report), "report.html": _page(report)}
    write_whole(folder / "report.json", msgspec.json.encode(report))
    for name, text in texts.items():
        write_whole(folder / name, _NOT_TEXT.sub("\ufffd", text).encode())


def _junit(report: Report) -> str:
    root = ElementTree.Element("testsuites", name=summary.title(report))
    for backend in report.backends:
        name = describe_backend(backend.facts) if backend.facts else backend.name
        suite = ElementTree.SubElement(root, "testsuite", name=name)
        ElementTree.SubElement(
            ElementTree.SubElement(suite, "properties"), "property", name="verdict", value=backend.verdict
        )
        for result in backend.results:
            case = ElementTree.SubElement(suite, "testcase", classname=name, name=result.case, time=str(result.seconds))
            if result.outcome != "passed":
                message = ": ".join(filter(None, [result.outcome, result.broken_rule]))
                ElementTree.SubElement(
                    case, _JUNIT_TAGS.get(result.outcome, "skipped"), message=message
                ).text = result.message
        if backend.facts is None and backend.must_run:
            ElementTree.SubElement(
                ElementTree.SubElement(suite, "testcase", name="load"), "error", message=backend.error or ""
            )
    if report.problems:
        suite = ElementTree.SubElement(root, "testsuite", name="run")
        for problem in report.problems:
            ElementTree.SubElement(ElementTree.SubElement(suite, "testcase", name=problem), "error", message=problem)
    for suite in root:
        for count, tag in {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}.items():
            suite.set(count, str(sum(1 for _ in suite.iter(tag))))
    return ElementTree.tostring(root, encoding="unicode")


def _page(report: Report) -> str:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    return environment.get_template("page.html").render(
        report=report,
        title=summary.title(report),
        outcomes=OUTCOMES,
        failures=FAILURES,
        matrix=_matrix,
        coverage=_coverage,
    )


def _matrix(backend: BackendReport) -> dict[str, Counter[str]]:
    matrix: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for result in backend.results:
        matrix[result.case.partition("/")[0]][result.outcome] += 1
    return dict(sorted(matrix.items()))


def _coverage(backend: BackendReport) -> tuple[Counter[str], Counter[str | None]]:
    """For each rule, the cases that passed under it and those that broke it."""
    kept = Counter(rule for result in backend.results if result.outcome == "passed" for rule in result.rules)
    return kept, Counter(result.broken_rule for result in backend.results)
