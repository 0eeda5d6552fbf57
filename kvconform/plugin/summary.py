"""Gathers the results of a pytest run into a report, which decides whether the run passes."""

import datetime
from collections.abc import Generator
from functools import cached_property
from pathlib import Path

import msgspec
import pytest

from kvconform import __version__
from kvconform.conformance.catalog import RULES
from kvconform.contract import rules
from kvconform.contract.profiles import DEFAULT_PROFILE
from kvconform.plugin.suite import Suite
from kvconform.verdict import summary
from kvconform.verdict.files import command_line, write_report
from kvconform.verdict.judge import judge
from kvconform.verdict.model import FAILURES, FORMAT, BackendReport, Report, Result
from kvconform.verdict.required import required_cases

_LETTERS = {"unsupported": "u", "waived": "w", "crashed": "C", "timed out": "T", "not run": "-"}
_UNFINISHED = "the run had not ended when this report was written: it was killed, or is still going"
_EARLY_ENDS = {
    pytest.ExitCode.INTERRUPTED: "the run was interrupted",
    pytest.ExitCode.INTERNAL_ERROR: "the run ended on an internal error",
}


def item_id(backend: str, case: str) -> str:
    return f"{backend}-{case}"


class Summary:
    def __init__(self, suite: Suite, config: pytest.Config) -> None:
        self._suite, self._options, self._config = suite, suite.options, config
        self._named = bool(suite.options.backend or suite.options.impl)
        self._date = f"{datetime.datetime.now(datetime.timezone.utc):%Y-%m-%d %H:%M} UTC"
        self._results: dict[tuple[str, str], Result] = {}
        self._printed: dict[tuple[str, str], str] = {}
        self._warnings: dict[str, list[str]] = {}
        self._failing: set[str] = set()
        self._report: Report | None = None
        self._write_error: str | None = None

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self) -> None:
        self._write_unfinished()
        if (self._named or self._options.device or self._options.profile) and not self._suite.load():
            self._conclude(None)
            raise pytest.UsageError(*(f"backend {name}: {why}" for name, why in self._suite.unavailable.items()))
        if self._suite.waives_upstream and not any(each.facts.sglang_release for each in self._suite.load().values()):
            raise pytest.UsageError(
                "--waivers upstream needs --backend sglang; for a file of that name, use ./upstream"
            )
        terminal = self._config.pluginmanager.get_plugin("terminalreporter")
        for name in self._suite.workers:
            self._warnings[name] = self._suite.lacking_members(name)
            if terminal and self._warnings[name]:
                terminal.write_line("\n".join(f"warning: {name}: {each}" for each in self._warnings[name]), yellow=True)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if (found := self._result_in(report)) is None:
            return
        backend, result = found
        key = backend, result.case
        if key not in self._results or result.gravity() >= self._results[key].gravity():  # A rerun undoes no failure.
            self._results[key] = result
        if result.outcome in FAILURES:
            self._printed[key] = report.capstdout + report.capstderr
            if backend not in self._failing:
                self._failing.add(backend)
                self._write_unfinished()

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report: pytest.TestReport) -> tuple[str, str, str] | None:
        outcome = report.kvconform[1]["outcome"] if hasattr(report, "kvconform") and report.when == "call" else None
        if outcome in _LETTERS:
            return "xfailed" if outcome == "waived" else report.outcome, _LETTERS[outcome], outcome.upper()
        return None

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: pytest.ExitCode) -> None:
        if not (self._results or self._options.report or self._options.require):
            return
        # Under pytest -n, the end that -x asks for counts as an interruption too.
        stopped = None if 0 < (self._options.maxfail or 0) <= session.testsfailed else _EARLY_ENDS.get(exitstatus)
        if not stopped:
            self._suite.load()  # Under pytest -n, this process may not have loaded the backends yet.
        if self._conclude(stopped).failed():
            session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> Generator[None, None, None]:
        """Shows the failures of cases by cause, where pytest would show each one."""
        stats, failed = terminalreporter.stats, terminalreporter.stats.get("failed", [])
        if failed and self._report is not None:
            stats["failed"] = [each for each in failed if not hasattr(each, "kvconform")]
        try:
            yield
        finally:
            if failed:
                stats["failed"] = failed
        if self._report is None:
            return
        if failures := list(summary.failure_lines(self._report, self._printed)):
            terminalreporter.section("failures, by cause", red=True)
            terminalreporter.write_line("\n".join(failures).rstrip())
        terminalreporter.section(summary.title(self._report))
        for line in summary.lines(self._report):
            terminalreporter.write_line(line, red=line.startswith("FAILED"))
        if self._options.report and not self._write_error:
            terminalreporter.write_line(f"report: {self._options.report / 'report.html'}")

    def _result_in(self, report: pytest.TestReport) -> tuple[str, Result] | None:
        """A case that fails with no result of its own has ended its process, or met an error outside the runner."""
        if hasattr(report, "kvconform"):
            return msgspec.convert(report.kvconform, tuple[str, Result])
        if report.outcome in ("passed", "skipped") or not (
            key := self._items.get(report.nodeid.partition("[")[2][:-1])
        ):
            return None
        if report.when in ("setup", "call", "teardown"):
            error = "the suite itself raised an error"
            return key[0], Result(key[1], "failed", message=f"{error}\n{report.longreprtext}", cause=error)
        rule = rules.NO_CRASH
        message = f"rule     {rule.id}: {rule.text}\ncase     {key[1]}\nseen     a crash of pytest's worker process"
        hint = "\nWithout --in-process, a crash also names its step and leaves a trace." * self._options.in_process
        return key[0], Result(key[1], "crashed", broken_rule=rule.id, message=message + hint)

    @cached_property
    def _items(self) -> dict[str, tuple[str, str]]:
        """The backend and the case of each item, by its id as pytest escapes it."""
        keys = [(choice.name, case.id) for choice in self._suite.choices for case in self._suite.cases]
        return {item_id(*key).encode("unicode_escape").decode(): key for key in keys}

    def _write_unfinished(self) -> None:
        """A run that is killed leaves this report behind."""
        if self._options.report:
            self._conclude(_UNFINISHED)

    def _conclude(self, stopped: str | None) -> Report:
        options = self._options
        self._report = report = Report(
            *(FORMAT, __version__, options.level, options.seed, options.order),
            backends=[self._backend_report(choice.name) for choice in self._suite.choices],
            rules={name: rule.text for name, rule in RULES.items()},
            waivers=self._suite.waivers,
            shards=[options.shard] if options.shard else [],
            stopped=next((each.message for each in self._results.values() if each.outcome == "not run"), stopped),
            problems=[],
            date=self._date,
            commands=[self._command()],
        )
        judge(report, options.require)
        self._write_error = None
        if options.report:
            try:
                write_report(options.report, report, [options.failures] if options.failures else [])
            except OSError as error:
                self._write_error = f"the report cannot be written to {options.report}: {error.strerror}"
                report.problems.append(self._write_error)
        return report

    def _command(self) -> str:
        """`kvconform run` starts pytest with a folder and settings of its own, which the user did not type."""
        words = [str(word) for word in self._config.invocation_params.args]
        if words[:1] == [str(Path(__file__).parents[1] / "conformance")] and "kvconform.plugin" in words:
            return command_line(["kvconform", "run", *words[words.index("kvconform.plugin") + 1 :]])
        return command_line(["pytest", *words])

    def _backend_report(self, name: str) -> BackendReport:
        facts = worker.facts if (worker := self._suite.workers.get(name)) else None
        results = [self._results.get((name, case.id)) or Result(case.id, "not run") for case in self._suite.cases]
        required = required_cases(facts.profile if facts else DEFAULT_PROFILE)
        if facts is not None:
            facts = msgspec.structs.replace(facts, warnings=facts.warnings + self._warnings.get(name, []))
            required = {case for case in required if case.partition("/")[0] in facts.components}
        for result in results:
            result.required = result.case in required
        above = len(required) - sum(result.required for result in results)
        return BackendReport(
            name, facts, results, above, self._named, self._suite.unavailable.get(name), "incomplete", []
        )
