"""The run's side: one backend, in a process that is replaced whenever it ends."""

import tempfile
from contextlib import suppress
from dataclasses import replace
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


class DeadDeviceError(Exception):
    """A backend that loaded once does not load again."""


class Worker:
    """`seconds` limits each scenario, and the loading of the backend. Without it, the backend runs in this process."""

    def __init__(self, choice: Choice, seconds: float | None) -> None:
        """Raises BackendUnavailableError, also if loading the backend crashes or hangs."""
        self.choice, self.seconds = choice, seconds
        self._folder = tempfile.TemporaryDirectory(prefix="kvconform-")
        self._journal = Path(self._folder.name, "journal")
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
        self._journal.write_bytes(b"")
        try:
            outcome = self._ask(vars(scenario) | {"component": scenario.component.name})
        except BrokenRuleError as ended:
            alive = self._process is not None and self._process.is_alive()
            outcome = Outcome(0, 0, {}, set(), Failure(ended.rule, ended.difference, False), device_works=alive)
        if not outcome.device_works:
            self._stop()
        if outcome.failure is None:
            return outcome, made
        made.failure = outcome.failure
        for call, made.steps_played in read_journal(self._journal):
            made.calls.append(call)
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
        self._folder.cleanup()
        if self.seconds is None:
            close_simulation()

    def _ask(self, fields: dict[str, Any]) -> Outcome:
        if self._process is None and self._candidate is None:
            try:
                self._start()
            except BackendUnavailableError as error:
                cause = f"backend {self.choice.name} does not start again on {self.facts.device}: {error}"
                raise DeadDeviceError(f"the device is dead: {cause}") from error
        if self._candidate is not None:
            return self._candidate.attempt(fields)
        assert self._process is not None
        assert self.seconds is not None
        outcome: Outcome = self._process.ask(cloudpickle.dumps(fields), self.seconds)
        return outcome

    def _start(self) -> Facts:
        if self.seconds is None:
            self._candidate = Candidate(self.choice, self._journal)
            return self._candidate.facts()
        try:
            self._process = Process(serve, self.choice, self._journal, log=Path(self._folder.name, "log"))
            facts: Facts = self._process.answer(self.seconds)
        except BrokenRuleError as ended:
            self._stop()
            due, seen, where = ended.difference.due, ended.difference.seen, ended.difference.where
            raise BackendUnavailableError(f"loading it gave {seen}, not {due}, at {where}") from None
        except BackendUnavailableError:
            self._stop()
            raise
        return facts

    def _stop(self) -> None:
        if self._process is not None:
            self._process.close()
        self._process = self._candidate = None
