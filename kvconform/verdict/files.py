"""A report as JSON, JUnit XML and an HTML page."""

import re
import shlex
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import jinja2
import msgspec

from kvconform.engine.jsonl import write_whole
from kvconform.engine.report import describe_backend, saved_trace, with_trace_at, without_paths
from kvconform.verdict import summary
from kvconform.verdict.evidence import by_component
from kvconform.verdict.folder import TRACES
from kvconform.verdict.groups import groups
from kvconform.verdict.model import FAILURES, OUTCOMES, BackendReport, Report
from kvconform.verdict.scope import not_tested
from kvconform.verdict.words import counted

_JUNIT_TAGS = {"failed": "failure", "crashed": "error", "timed out": "error"}
_NOT_TEXT = re.compile("[^\t\n\r -\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")
"""What XML cannot hold."""


def command_line(words: Sequence[str]) -> str:
    """Gives a command for a report. An argument that is an absolute path is cut down to its last name."""
    parts = (re.fullmatch(r"(--[\w-]+=)?(/.*)", word, re.DOTALL) or word for word in words)
    return shlex.join(each if isinstance(each, str) else f"{each[1] or ''}.../{Path(each[2]).name}" for each in parts)


def write_report(folder: Path, report: Report, trace_folders: Sequence[Path] = ()) -> None:
    """The folder can be sent: it names no absolute path, and gets a copy of each trace from `trace_folders`."""
    report = msgspec.convert(_portable(msgspec.to_builtins(report), folder, trace_folders), Report)
    texts = {"junit.xml": _junit(report), "report.html": _page(report)}
    write_whole(folder / "report.json", msgspec.json.encode(report))
    for name, text in texts.items():
        write_whole(folder / name, _NOT_TEXT.sub("\ufffd", text).encode())


def _portable(value: Any, folder: Path, trace_folders: Sequence[Path]) -> Any:
    if isinstance(value, dict):
        return {key: _portable(part, folder, trace_folders) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [_portable(part, folder, trace_folders) for part in value]
    if not isinstance(value, str) or "/" not in value:
        return value
    if trace := saved_trace(value):
        copy = folder / TRACES / trace.path.name
        # A report may come from anywhere, so the path in it is never opened.
        sources = [each / copy.name for each in trace_folders if each.resolve() != copy.parent.resolve()]
        if source := next((each for each in sources if each.is_file() and not each.is_symlink()), None):
            write_whole(copy, source.read_bytes())
        value = with_trace_at(value, TRACES / copy.name)
    return without_paths(value)


def _junit(report: Report) -> str:
    root = ElementTree.Element("testsuites", name=summary.title(report))
    for backend in report.backends:
        name = describe_backend(backend.facts) if backend.facts else backend.name
        suite = ElementTree.SubElement(root, "testsuite", name=name)
        properties = ElementTree.SubElement(suite, "properties")
        for key, value in {"verdict": backend.verdict, "scope": backend.scope}.items():
            ElementTree.SubElement(properties, "property", name=key, value=value)
        for result in backend.results:
            case = ElementTree.SubElement(suite, "testcase", classname=name, name=result.case, time=str(result.seconds))
            if result.outcome != "passed":
                message = ": ".join(filter(None, [result.outcome, result.broken_rule]))
                ElementTree.SubElement(
                    case, _JUNIT_TAGS.get(result.outcome, "skipped"), message=message
                ).text = result.message
        if backend.error and backend.must_run:
            ElementTree.SubElement(
                ElementTree.SubElement(suite, "testcase", name="load"), "error", message=backend.error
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
        rule_counts=_rule_counts,
        groups=groups,
        not_tested=not_tested,
        coverage=summary.coverage,
        cost_lines=summary.cost_lines,
        counted=counted,
    )


def _matrix(backend: BackendReport) -> dict[str, Counter[str]]:
    """The outcomes of each component that the backend declares."""
    results, declared = by_component(backend), backend.facts.components if backend.facts else []
    return {name: Counter(result.outcome for result in results.get(name, [])) for name in sorted(declared)}


def _rule_counts(backend: BackendReport) -> tuple[Counter[str], Counter[str | None]]:
    """For each rule, the cases that passed under it and those that broke it."""
    kept = Counter(rule for result in backend.results if result.outcome == "passed" for rule in result.rules)
    return kept, Counter(result.broken_rule for result in backend.results)
