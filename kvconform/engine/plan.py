"""The scenarios that one case runs on one backend."""

from contextlib import suppress
from dataclasses import dataclass, replace
from random import Random

from kvconform.contract import Backend
from kvconform.contract.profiles import DEFAULT_PROFILE, with_profile
from kvconform.engine.component import Operation
from kvconform.engine.errors import BadInputError, UnsupportedError
from kvconform.engine.runner import run
from kvconform.engine.scenario import Call, Case, Move, Order, Plan, Scenario, Session, Step, T
from kvconform.engine.values import Value


def plan(case: Case, seed: int, target: Backend, order: Order = "exact") -> Plan:
    """Fits a case to `target`, which is the reference with the candidate's profile and limits.

    Raises UnsupportedError if the case cannot run in that order.
    """
    random = Random(f"{seed} {case.id}")
    made = case.fit(random, target) if case.fit else Plan([case.build(random)])
    scenarios = made.scenarios if made.searched else [_without_lacking(each, target) for each in made.scenarios]
    dropped = sum(len(each.steps) for each in made.scenarios) - sum(len(each.steps) for each in scenarios)
    notes = [f"{dropped} steps are left out, as the backend lacks their calls"] if dropped else []
    if not made.searched and (refitted := [_without_numbers(each, target) for each in scenarios]) and any(refitted):
        notes.append(f"the numbers of a story are those of {DEFAULT_PROFILE}, so the reference alone says what is due")
        if cut := sum(len(old.steps) - len(new.steps) for old, new in zip(scenarios, refitted, strict=True) if new):
            notes.append(f"{cut} steps are left out, as they follow a call that the profile makes illegal")
        scenarios = [new or old for old, new in zip(scenarios, refitted, strict=True)]
    if order == "any":
        scenarios = [each.in_any_order() for each in scenarios]
    return Plan(scenarios, made.searched, [*made.fitted, *notes])


def _without_numbers(scenario: Scenario, target: Backend) -> Scenario | None:
    """Gives a story's calls alone, as far as they are legal, if its numbers do not hold under the target's profile."""
    is_as_written = with_profile(scenario.config, target.profile) == with_profile(scenario.config, DEFAULT_PROFILE)
    if is_as_written or scenario.unsupported(target) or not any(isinstance(step, Call) for step in scenario.steps):
        return None
    with suppress(BadInputError):
        if run(scenario, target, None).failure is None:
            return None
    steps, played = [step.unchecked() if isinstance(step, Call) else step for step in scenario.steps], [0]
    with suppress(BadInputError):
        if run(replace(scenario, steps=steps), target, None, lambda _, count: played.append(count)).failure is None:
            return replace(scenario, steps=steps)
    if played[-1] <= 1:
        raise UnsupportedError(f"its first call is illegal under profile {target.profile}")
    return replace(scenario, steps=steps[: played[-1] - 1])


def _without_lacking(scenario: Scenario, target: Backend) -> Scenario:
    """Drops each move that makes a call which `target` lacks. A story's steps depend on each other, so they stay."""
    has_limits = not target.namespaces or any(name == scenario.component.name for name, _ in target.left_out)
    if not has_limits or scenario.unsupported(target) or any(isinstance(step, Call) for step in scenario.steps):
        return scenario
    while True:  # Without one move, a later one may choose other calls.
        trials = [Trial(step, scenario, target) for step in scenario.steps]
        try:
            run(replace(scenario, steps=trials), target, None)
        except BadInputError:  # A move that stopped halfway can make a later call illegal.
            if not any(trial.lacking for trial in trials):
                raise
        kept = [trial.step for trial in trials if not (trial.lacking and isinstance(trial.step, Move))]
        if len(kept) == len(trials):
            return scenario
        if not kept:
            raise UnsupportedError(trials[0].lacking)
        scenario = replace(scenario, steps=kept)


@dataclass
class Trial:
    """A step that stops at the first call which `target` lacks, and notes why."""

    step: Step
    scenario: Scenario
    target: Backend
    lacking: str | None = None
    num_calls: int = 0

    def play(self, session: Session) -> None:
        try:
            self.step.play(_LimitedSession(session, self))
        except UnsupportedError as error:
            self.lacking = str(error)


class _LimitedSession:
    def __init__(self, session: Session, trial: Trial) -> None:
        self._session, self._trial = session, trial
        self.config, self.state = session.config, session.state

    def perform(self, call: Call) -> Value:
        if reason := self._trial.scenario.lacks(self._trial.target, call.operation):
            raise UnsupportedError(reason)
        self._trial.num_calls += 1
        result = self._session.perform(call)
        self.state = self._session.state
        return result

    def call(self, operation: Operation, name: str | None = None) -> Value:
        return self.perform(Call(operation, name=name))

    def memory(self, kind: type[T]) -> T:
        return self._session.memory(kind)
