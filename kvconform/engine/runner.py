"""The one runner: a scenario on the reference and on a candidate, in lockstep, up to the first difference."""

import re
import traceback
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar, cast

import msgspec
import torch

from kvconform.contract import Backend, IllegalCallError, rules
from kvconform.contract.profiles import with_profile
from kvconform.contract.rules import Rule
from kvconform.devices.simulated import on_host
from kvconform.engine.component import Operation, State
from kvconform.engine.context import Context
from kvconform.engine.errors import EXPECTED, BadInputError, BrokenRuleError, Difference, UnsupportedError
from kvconform.engine.probes import BrokenCost, Probes
from kvconform.engine.scenario import Call, Scenario
from kvconform.engine.values import Value, difference, to_host, within

T = TypeVar("T")

_EVERY_CALL = {rules.COMPLETES.id, rules.SIGNATURE.id, rules.INPUTS_UNCHANGED.id, *rules.OF_THE_PROCESS}
_CALLERS = ("kvconform.conformance.", "kvconform.adapters.")
"""The packages whose code calls a candidate. No port can have a module in them, wherever its files lie."""
_WRONG_ARGUMENTS = re.compile(r"[\w.<>]+\(\) (missing \d+ required|takes |got an unexpected|got multiple)")


@dataclass(frozen=True)
class Failure:
    """It showed at the last call of its run."""

    rule: Rule
    difference: Difference
    in_reference: bool
    """The reference differs from a story or a trace, so no candidate is to blame."""


@dataclass
class Run:
    scenario: Scenario
    calls: list[Call] = field(default_factory=list)
    """Those made, with the reference's results. The last one of a failed run has its observations too."""
    steps_played: int = 0
    failure: Failure | None = None
    rules: set[str] = field(default_factory=set)
    """The ids of those that its steps were held to."""
    device_counts: Counter[str] = field(default_factory=Counter)
    """The candidate's waits, launches and uploads, if its device is simulated."""
    operations: Counter[str] = field(default_factory=Counter)
    """How many calls of each operation reached the candidate."""
    avoided: Counter[str] = field(default_factory=Counter)
    """For each known defect, how many calls were changed or left out to avoid it."""
    costs: list[BrokenCost] = field(default_factory=list)
    """The rules of cost that the candidate broke. One that it promised is the failure, if there is no other."""


Witness = Callable[[Call, int], None]
"""Is told of each call before it is made, and of the number of steps played. That outlasts a crash."""


def run(scenario: Scenario, reference: Backend, candidate: Backend | None, witness: Witness | None = None) -> Run:
    """Without a candidate, only the reference is held against what the steps expect.

    Raises BadInputError if the scenario is illegal. The reference makes each call first, so that call never
    reaches the candidate. Raises UnsupportedError at a call that the candidate leaves out.
    """
    outcome = Run(replace(scenario, config=with_profile(scenario.config, (candidate or reference).profile)))
    session = _Session(outcome, reference, candidate, witness)
    EXPECTED.set(outcome.rules)
    try:
        for step in scenario.steps:
            outcome.steps_played += 1
            step.play(session)
        session.check_earlier_results()
        session.check_promised_costs()
    except BrokenRuleError as broken:
        outcome.failure = Failure(broken.rule, broken.difference, isinstance(broken, _RecordDiffersError))
        outcome.calls[-1] = replace(outcome.calls[-1], state=session.state)
    return outcome


def with_results(failed: Run, reference: Backend, every_state: bool = False) -> Run:
    """Makes the calls of a run again on `reference`, for their results and the observations after the last or each."""
    if failed.scenario.order == "any":
        return failed
    session = _Session(again := Run(replace(failed.scenario, steering=None)), reference, None, None)
    for call in failed.calls:
        session.perform(call)
        if every_state:
            again.calls[-1] = replace(again.calls[-1], state=session.state)
    return replace(failed, calls=[*again.calls[:-1], replace(again.calls[-1], state=session.state)])


class _RecordDiffersError(BrokenRuleError):
    pass


class _Side:
    """One implementation of the scenario's component."""

    def __init__(self, outcome: Run, backend: Backend) -> None:
        scenario = outcome.scenario
        self._scenario, self._backend = scenario, backend
        self._probes = Probes(backend, scenario.config, outcome.device_counts, outcome.costs)
        self.subject = scenario.component.build(backend, scenario.config)
        self.context = Context(scenario.config, backend.device, scenario.indices)
        if scenario.fill is not None:
            scenario.component.fill(self.subject, scenario.config, scenario.fill)
        self.state = self._observe()

    def _observe(self) -> State:
        state = self._scenario.component.observe(self.subject, self._scenario.config, self._backend)
        return state if self._backend.device.type == "cpu" else to_host(state)

    def perform(self, call: Call) -> Value:
        """Gives the result, or the IllegalCallError of a call that owes one."""
        self.context.name = call.name
        try:
            with self._probes.calling(call.operation.op):
                result = call.operation.run(self.subject, self.context)
        except IllegalCallError as error:
            if not call.illegal:
                raise
            result = error
        torch.get_device_module(self._backend.device).synchronize(self._backend.device)  # A fault shows at its step.
        if call.gives_up_inputs:
            self.context.forget_inputs()
        if changed := self.context.changed_input():
            raise BrokenRuleError(rules.INPUTS_UNCHANGED, changed)
        self.context.reuse_inputs()
        self.state = self._observe()
        return result


class _Session:
    def __init__(self, outcome: Run, reference: Backend, candidate: Backend | None, witness: Witness | None) -> None:
        self._outcome, self._scenario, self._calls = outcome, outcome.scenario, outcome.calls
        self._witness = witness
        self._pads_with_zero = 0 in (candidate or reference).padding_slots
        self.config = self._scenario.config
        with on_host() if reference.device.type == "cpu" else nullcontext():
            self._reference = _Side(outcome, reference)
        self.state = self._reference.state
        self._backend = candidate
        self._candidate: _Side | None = None
        self._invariants = self._scenario.component.invariants(self.config)
        self._results: list[tuple[int, Value, Value]] = []
        self._latest_result: Value = None
        self._at_first_cost: tuple[BrokenCost, int, State] | None = None
        """The first broken promise of cost, with the number of steps and the observations at that time."""
        self._memory: dict[type, Any] = {}

    def memory(self, kind: type[T]) -> T:
        if kind not in self._memory:
            self._memory[kind] = kind()
        return cast(T, self._memory[kind])

    def call(self, operation: Operation, name: str | None = None) -> Value:
        return self.perform(Call(operation, name=name))

    def perform(self, call: Call) -> Value:
        if call.illegal and call.operation.pads_with(-1):  # A trace of the first release, which refused that slot.
            return None
        if not (self._pads_with_zero or call.illegal):
            call = replace(call, operation=call.operation.padded_with_minus_one())
        if self._scenario.steering is not None and not call.illegal:
            steered, avoided = self._scenario.steering.steer(call, self, self._calls)
            self._outcome.avoided.update(avoided)
            if steered is None:
                return None
            call = steered
        self._calls.append(replace(call.unchecked(), line=call.line, meets=call.meets))
        if self._witness is not None:
            self._witness(self._calls[-1], self._outcome.steps_played)
        if self._backend is not None and (reason := self._scenario.lacks(self._backend, call.operation)):
            raise UnsupportedError(reason)
        if self._scenario.order == "any":
            return self._perform_alone(call)
        try:
            with on_host():
                due = self._perform_on_reference(call)
        except (BadInputError, msgspec.ValidationError) as error:
            raise BadInputError(f"{call.operation.op}: {error}", call.line) from error
        except IllegalCallError as error:
            raise BadInputError(f"illegal call of {call.operation.op}: {error}", call.line) from error
        # Only with `debug` on does an optimized implementation owe an error.
        if self._backend is not None and (not call.illegal or getattr(self.config, "debug", False)):
            self._perform_on_candidate(self._backend, call, due)
        return due

    def _perform_on_reference(self, call: Call) -> Value:
        before = self.state
        due = self._reference.perform(call)
        self.state = self._reference.state
        if call.operation.returns and not call.illegal:
            self._calls[-1] = replace(self._calls[-1], returns=due)
        if unknown := call.state.keys() - self.state.keys():
            raise BadInputError(f"unknown observation {min(unknown)!r}; there are {', '.join(self.state)}")
        try:
            if call.illegal:
                _check_refusal(due, before, self.state)
            elif call.returns is not msgspec.UNSET and (found := difference(call.returns, due)):
                raise BrokenRuleError(self._blame(call, "result", found.index), within("result", found))
            self._compare_state(call, call.state, self.state, _is_refusal(call, due))
        except BrokenRuleError as broken:
            raise _RecordDiffersError(broken.rule, broken.difference) from None
        return due

    def _call_candidate(self, backend: Backend, call: Call) -> tuple[Value, State, State]:
        """Gives the result, and the observations before and after. All are on the CPU, as invariants expect."""
        self._outcome.rules |= _EVERY_CALL
        self._outcome.operations[call.operation.op] += 1
        try:
            # Built here, so that a constructor that raises fails a step and leaves a trace to replay.
            self._candidate = self._candidate or _Side(self._outcome, backend)
            before = self._candidate.state
            self._latest_result = self._candidate.perform(call)
            return to_host(self._latest_result), before, self._candidate.state
        except (BrokenRuleError, UnsupportedError):
            raise
        except Exception as error:
            raise raised(error) from error
        finally:
            self._place_costs()

    def _place_costs(self) -> None:
        costs = self._outcome.costs
        if costs and not costs[-1].num_calls:
            costs[:] = [cost._replace(num_calls=cost.num_calls or len(self._calls)) for cost in costs]
            if self._at_first_cost is None and (promised := [cost for cost in costs if cost.promised]):
                self._at_first_cost = promised[0], self._outcome.steps_played, self.state

    def _perform_alone(self, call: Call) -> Value:
        if self._backend is None:
            return None
        seen, before, self.state = self._call_candidate(self._backend, call)
        try:
            self._check_invariants(call, seen, before, self.state)
        except (AttributeError, LookupError, TypeError, ValueError) as error:  # No comparison has vetted `seen`.
            raise BrokenRuleError(call.operation.rule, Difference("result", "a usable one", repr(error))) from error
        return seen

    def _perform_on_candidate(self, backend: Backend, call: Call, due: Value) -> None:
        seen, before, after = self._call_candidate(backend, call)
        if call.illegal:
            self._outcome.rules.add(rules.ILLEGAL_REFUSED.id)
            _check_refusal(seen, before, after)
            return
        held_to = [self._blame(call, name, ()) for name in ("result", *after)]
        held_to += [rules.RESULTS_LAST, *self._scenario.component.rules_of(self.config, call.operation)]
        self._outcome.rules.update(rule.id for rule in held_to)
        with on_host():
            if found := difference(due, seen, backend.index_dtype):
                raise BrokenRuleError(self._blame(call, "result", found.index), within("result", found))
            self._compare_state(call, {name: self.state[name] for name in after}, after, _is_refusal(call, due))
        self._check_invariants(call, seen, before, after)
        self._results.append((len(self._calls), due, self._latest_result))

    def _check_invariants(self, call: Call, seen: Value, before: State, after: State) -> None:
        try:
            self._invariants.check(call.operation, call.name, seen, before, after)
        except BrokenRuleError as broken:
            if _is_refusal(call, seen):
                broken.difference = _after_refusal(broken.difference)
            raise

    def check_earlier_results(self) -> None:
        if self._backend is not None:
            for number, due, seen in self._results:
                if found := difference(due, seen, self._backend.index_dtype):
                    raise BrokenRuleError(rules.RESULTS_LAST, within(f"result of step {number}", found))

    def check_promised_costs(self) -> None:
        """Once all results have matched, it takes the run back to the call that first broke a promise of cost."""
        if self._at_first_cost is not None:
            cost, self._outcome.steps_played, self.state = self._at_first_cost
            del self._calls[cost.num_calls :]
            raise BrokenRuleError(cost.rule, cost.difference)

    def _compare_state(self, call: Call, due: State, seen: State, refused: bool) -> None:
        for name in due:
            if found := difference(due[name], seen[name]):
                found = within(name, found)
                raise BrokenRuleError(self._blame(call, name, found.index), _after_refusal(found) if refused else found)

    def _blame(self, call: Call, name: str, index: tuple[int, ...]) -> Rule:
        return self._scenario.component.blame(self.config, call.operation, name, index)


def _is_refusal(call: Call, result: Value) -> bool:
    return call.operation.returns and result is None


def _after_refusal(found: Difference) -> Difference:
    return replace(found, where=f"{found.where}, after the call was refused")


def _check_refusal(result: Value, before: State, after: State) -> None:
    if not isinstance(result, IllegalCallError):
        raise BrokenRuleError(rules.ILLEGAL_REFUSED, Difference("the call", "IllegalCallError", "no error"))
    if found := difference(before, after):
        raise BrokenRuleError(rules.ILLEGAL_REFUSED, _after_refusal(found))


def raised(error: Exception) -> BrokenRuleError:
    frame, line = list(traceback.walk_tb(error.__traceback__))[-1]
    message = " ".join(str(error).split())[:300]
    if str(frame.f_globals.get("__name__")).startswith(_CALLERS):  # The call never reached the candidate.
        if isinstance(error, TypeError) and _WRONG_ARGUMENTS.match(message):
            return BrokenRuleError(
                rules.SIGNATURE, Difference(message.partition("(")[0], "SGLang's signature", message)
            )
        if isinstance(error, AttributeError) and error.name:
            method = f"{type(error.obj).__name__}.{error.name}"
            return BrokenRuleError(rules.SIGNATURE, Difference(method, "a member of that name", message))
    where = f"{Path(frame.f_code.co_filename).name}:{line}, in {frame.f_code.co_name}"
    return BrokenRuleError(rules.COMPLETES, Difference(where, "no error", f"{type(error).__name__}: {message}"))
