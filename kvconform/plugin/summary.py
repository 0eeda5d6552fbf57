"""Gathers the results of a pytest run into a report, which decides whether the run passes."""

import msgspec
import pytest

from kvconform import __version__
from kvconform.conformance.catalog import RULES
from kvconform.contract.profiles import DEFAULT_PROFILE
from kvconform.plugin.suite import Suite
from kvconform.verdict import summary
from kvconform.verdict.files import write_report
from kvconform.verdict.judge import judge
from kvconform.verdict.model import FORMAT, BackendReport, Report, Result
from kvconform.verdict.required import required_cases

_LETTERS = {"unsupported": "u", "waived": "w", "crashed": "C", "timed out": "T", "not run": "-"}


class Summary:
    def __init__(self, suite: Suite) -> None:
        self._suite, self._options = suite, suite.options
        self._named = bool(suite.options.backend or suite.options.impl)
        self._results: dict[tuple[str, str], Result] = {}
        self._report: Report | None = None

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self) -> None:
        if (self._named or self._options.device or self._options.profile) and not self._suite.workers:
            self._conclude()
            raise pytest.UsageError(*(f"backend {name}: {why}" for name, why in self._suite.unavailable.items()))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if hasattr(report, "kvconform"):
            backend, result = msgspec.convert(report.kvconform, tuple[str, Result])
            self._results[backend, result.case] = result

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report: pytest.TestReport) -> tuple[str, str, str] | None:
        if hasattr(report, "kvconform") and (outcome := report.kvconform[1]["outcome"]) in _LETTERS:
            return "xfailed" if outcome == "waived" else report.outcome, _LETTERS[outcome], outcome.upper()
        return None

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if (self._results or self._options.report) and self._conclude().failed():
            session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self._report is not None:
            terminalreporter.section(summary.title(self._report))
            for line in summary.lines(self._report):
                terminalreporter.write_line(line, red=line.startswith("FAILED"))
            if self._options.report:
                terminalreporter.write_line(f"report: {self._options.report / 'report.html'}")

    def _conclude(self) -> Report:
        options = self._options
        self._report = report = Report(
            *(FORMAT, __version__, options.level, options.seed, options.order),
            backends=[self._backend_report(choice.name) for choice in self._suite.choices],
            rules={name: rule.text for name, rule in RULES.items()},
            waivers=self._suite.waivers,
            shards=[options.shard] if options.shard else [],
            stopped=next((each.message for each in self._results.values() if each.outcome == "not run"), None),
        )
        judge(report)
        if options.report:
            write_report(options.report, report)
        return report

    def _backend_report(self, name: str) -> BackendReport:
        facts = worker.facts if (worker := self._suite.workers.get(name)) else None
        results = [self._results.get((name, case.id)) or Result(case.id, "not run") for case in self._suite.cases]
        required = required_cases(facts.profile if facts else DEFAULT_PROFILE)
        if facts is not None:
            required = {case for case in required if case.partition("/")[0] in facts.components}
        for result in results:
            result.required = result.case in required
        above = len(required) - sum(result.required for result in results)
        return BackendReport(name, facts, results, above, self._named, self._suite.unavailable.get(name))
