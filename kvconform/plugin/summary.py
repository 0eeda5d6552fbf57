"""What was compared, how each backend ran, and whether that is enough to pass."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

import pytest

from kvconform.engine.report import describe_backend
from kvconform.plugin.suite import Suite


@dataclass
class _Tally:
    outcomes: Counter[str] = field(default_factory=Counter)
    launches: Counter[str] = field(default_factory=Counter)
    steps: int = 0
    inexact_steps: int = 0


class Summary:
    def __init__(self, suite: Suite) -> None:
        self._suite = suite
        self._tallies: defaultdict[str, _Tally] = defaultdict(_Tally)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        counted: dict[str, Any] = dict(report.user_properties)
        if report.when == "call" and "backend" in counted:
            tally = self._tallies[counted["backend"]]
            tally.outcomes[report.outcome] += 1
            tally.steps += counted.get("steps", 0)
            tally.inexact_steps += counted.get("inexact_steps", 0)
            tally.launches.update(counted.get("launches", {}))

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report: pytest.TestReport) -> tuple[str, str, str] | None:
        if report.skipped and "backend" in dict(report.user_properties):
            return "skipped", "u", "UNSUPPORTED"
        return None

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if session.exitstatus == pytest.ExitCode.OK and self._idle_backends():
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if not self._tallies:
            return
        suite, write = self._suite, terminalreporter.write_line
        terminalreporter.section(f"kvconform: level {suite.options.level}, seed {suite.options.seed}")
        for name, backend in suite.backends.items():
            tally = self._tallies.get(name, _Tally())
            passed, failed, unsupported = (tally.outcomes[key] for key in ("passed", "failed", "skipped"))
            not_run = len(suite.cases) - tally.outcomes.total()
            write(
                f"{describe_backend(backend)}: {passed} passed, {failed} failed, {unsupported} unsupported, "
                f"{not_run} not run; {tally.steps} steps compared"
            )
            if tally.inexact_steps:
                write(f"  {tally.inexact_steps} of those steps have a result held to a bound, not bit for bit")
            if tally.launches:
                each = ", ".join(f"{kernel} {count}" for kernel, count in sorted(tally.launches.items()))
                write(f"  {tally.launches.total()} kernels launched: {each}")
        for name, reason in suite.unavailable.items():
            write(f"{name}: {len(suite.cases)} not run: {reason}", yellow=True)
        for name in self._idle_backends():
            write(f"FAILED: nothing was compared on {name}", red=True)

    def _idle_backends(self) -> list[str]:
        """Those that had cases selected, and took none. With no case selected, pytest itself exits with 5."""
        idle = [name for name, tally in self._tallies.items() if tally.steps == 0]
        return idle if self._suite.options.backend or len(idle) == len(self._tallies) else []
