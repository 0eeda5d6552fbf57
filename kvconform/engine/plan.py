"""The scenarios that one case runs on one backend."""

from dataclasses import dataclass, replace
from random import Random

from kvconform.contract import Backend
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
    if order == "any":
        scenarios = [each.in_any_order() for each in scenarios]
    return Plan(scenarios, made.searched, [*made.fitted, *notes])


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
