"""The run's side: one backend, in a process that is replaced whenever it ends."""

import shutil
import tempfile
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import cloudpickle

from kvconform.contract import BackendUnavailableError, rules
from kvconform.contract.profiles import with_profile
from kvconform.devices import close_simulation
from kvconform.engine.errors import BrokenRuleError
from kvconform.engine.runner import Failure, Run, with_results
from kvconform.engine.scenario import Scenario
from kvconform.engine.shrink import shrink_by
from kvconform.reference.backend import REFERENCE
from kvconform.worker.candidate import Candidate, Outcome, read_journal
from kvconform.worker.choice import Choice
from kvconform.worker.facts import Facts
from kvconform.worker.process import Process
from kvconform.worker.serve import serve

_OWN_SECONDS_PER_STEP = 2e-4
"""The suite unpacks all steps before the first call, and compares all results again after the last."""


class DeadDeviceError(Exception):
    """A backend that loaded once does not load again."""


class Worker:
    """Runs scenarios on one backend. Without `seconds`, it does so in this process and with no time limit.

    The limit is on progress: a backend hangs if that time goes by with no new call, or no new import while it loads.
    """

    def __init__(self, choice: Choice, seconds: float | None) -> None:
        """Raises BackendUnavailableError, also if loading the backend crashes or hangs."""
        self.choice, self.seconds = choice, seconds
        self._journal: Path | None = None
        self._process: Process | None = None
        self._candidate: Candidate | None = None
        try:
            self.facts = self._start()
        except BaseException:
            self.close()
            raise

    def attempt(self, scenario: Scenario) -> tuple[Outcome, Run]:
        """If it failed, the run has the calls that were made, without their results."""
        made = Run(replace(scenario, config=with_profile(scenario.config, self.facts.profile)))
        journal = self._journal or self._restart()
        journal.unlink(missing_ok=True)  # On ext4, emptying it would cost a write to the disk for each scenario.
        try:
            outcome = self._ask(vars(scenario) | {"component": scenario.component.name})
        except BrokenRuleError as ended:
            alive = self._process is not None and self._process.is_alive()
            outcome = Outcome(0, 0, {}, set(), Failure(ended.rule, ended.difference, False), device_works=alive)
        made.failure = outcome.failure
        if outcome.failure is not None and journal.exists():
            for call, made.steps_played in read_journal(journal):
                made.calls.append(call)
        if not outcome.device_works:
            self._stop()
        if outcome.failure is None:
            return outcome, made
        if not made.calls:
            raise DeadDeviceError(f"backend {self.choice.name} ended before a case's first call")
        return replace(outcome, steps=len(made.calls)), made

    def shrink(self, failed: Run, seconds: float) -> Run:
        """Gives a run with the reference's results. A hang is left as it is: each try would take the time limit."""
        small = failed = with_results(failed, REFERENCE)
        if failed.failure is not None and failed.failure.rule != rules.IN_TIME:
            with suppress(DeadDeviceError):  # The next case will say so.
                small = shrink_by(lambda scenario: self.attempt(scenario)[1], failed, seconds)
        return failed if small is failed else with_results(small, REFERENCE)

    def close(self) -> None:
        self._stop()
        if self.seconds is None:
            close_simulation()

    def _ask(self, fields: dict[str, Any]) -> Outcome:
        if self._candidate is not None:
            return self._candidate.attempt(fields)
        assert self._process is not None
        assert self.seconds is not None
        own_seconds = len(fields["steps"]) * _OWN_SECONDS_PER_STEP
        outcome: Outcome = self._process.ask(cloudpickle.dumps(fields), self.seconds, own_seconds)
        return outcome

    def _restart(self) -> Path:
        try:
            self._start()
        except BackendUnavailableError as error:
            self._stop()
            cause = f"backend {self.choice.name} does not start again on {self.facts.device}: {error}"
            raise DeadDeviceError(f"the device is dead: {cause}") from error
        assert self._journal is not None
        return self._journal

    def _start(self) -> Facts:
        self._journal = Path(tempfile.mkdtemp(prefix="kvconform-"), "journal")
        if self.seconds is None:
            self._candidate = Candidate(self.choice, self._journal)
            return self._candidate.facts()
        try:
            self._process = Process(partial(serve, choice=self.choice), self._journal)
            facts: Facts = self._process.answer(self.seconds)
        except BrokenRuleError as ended:
            due, seen, where = ended.difference.due, ended.difference.seen, ended.difference.where
            raise BackendUnavailableError(f"loading it gave {seen}, not {due}, at {where}") from None
        return facts

    def _stop(self) -> None:
        if self._process is not None:
            self._process.close()
        if self._journal is not None:
            shutil.rmtree(self._journal.parent, ignore_errors=True)
        self._process = self._candidate = self._journal = None
