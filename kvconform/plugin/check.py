"""One case on one backend: its scenarios, the evidence that they give, and the account of a failure."""

import argparse
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

import msgspec

from kvconform.conformance.upstream import Steering
from kvconform.contract import rules
from kvconform.engine.errors import BadInputError, UnsupportedError
from kvconform.engine.plan import plan
from kvconform.engine.report import FAILURES_FOLDER, describe_failure, save_failure
from kvconform.engine.runner import Failure, Run
from kvconform.engine.scenario import Case, Plan, Scenario
from kvconform.plugin.memory import room_for
from kvconform.plugin.upstream import Upstream, waiver_of
from kvconform.plugin.withheld import add_rest
from kvconform.verdict.folder import TRACES
from kvconform.verdict.model import Result, Withheld
from kvconform.verdict.remainder import remainder
from kvconform.verdict.results import describe, result_of, total
from kvconform.verdict.waivers import Waiver
from kvconform.worker.candidate import Outcome
from kvconform.worker.worker import Worker

INTERPRETED_TIME_FACTOR = 10
"""A kernel with an instance per request takes the interpreter minutes for the largest batches."""
FIRST_SHRINK_SECONDS = 30
LATER_SHRINK_SECONDS = 1
MOST_SHRUNK = 5
"""One bug fails many cases. So only this many causes get the time for a minimal example, and only this many cases of
each cause are shrunk at all."""


class _Tally:
    """The outcomes of one case's scenarios, and what waivers kept from being compared."""

    def __init__(self, result: Result) -> None:
        self.result, self.withheld = result, Withheld()
        self._parts: list[Result] = []

    def add(self, outcome: Outcome, scenario: Scenario) -> None:
        self._parts.append(result_of(self.result.case, scenario, outcome))

    def total(self) -> Result:
        return msgspec.structs.replace(
            total(self.result, self._parts), withheld=self.withheld if self.withheld != Withheld() else None
        )


class Checker:
    """Runs cases on one backend."""

    def __init__(
        self, worker: Worker, options: argparse.Namespace, waivers: Sequence[Waiver], waives_upstream: bool
    ) -> None:
        self._worker, self._options, self._waivers = worker, options, waivers
        self.facts = worker.facts
        self._target = worker.facts.target()
        self._upstream = Upstream(self.facts, lambda scenario: worker.attempt(scenario)[1], waives_upstream)
        self._causes: Counter[str] = Counter()
        self._usual_seconds = worker.seconds
        if self.facts.mode == "interpreted" or self.facts.is_simulated():
            self._allow_more_time()

    def check(self, case: Case, on_failure: Callable[[Result], None]) -> Result:
        """A failure goes to `on_failure` before it is shrunk, since a signal may end the run in that time."""
        started, seed, order = time.monotonic(), self._options.seed, self._options.order
        if (component := case.id.partition("/")[0]) not in self.facts.components:
            return Result(case.id, "unsupported", message=f"backend {self.facts.name} does not support {component}")
        try:
            planned = plan(case, seed, self._target, order)
            tally = _Tally(Result(case.id, "passed", searched=dict(planned.searched), fitted=list(planned.fitted)))
            with room_for(case):
                failed, waiver = self._run(planned, tally)
        except UnsupportedError as error:
            tally = _Tally(Result(case.id, "unsupported", message=str(error)))
            failed, waiver = self._run_remainder(case, tally)
        result = tally.total()
        result.seconds = round(time.monotonic() - started, 3)
        if failed is not None:
            self._describe(result, failed, waiver)
            on_failure(result)
            self._explain(result, failed, waiver)
        elif result.outcome == "passed" and not result.steps:
            if result.fitted:
                return Result(case.id, "unsupported", message=f"backend {self.facts.name} lacks all calls of the case")
            result.outcome, result.message = "failed", f"{case.id} compared nothing"
        elif result.outcome == "passed" and (fixed := self._upstream.shown_by(case.id)):
            result.defect = fixed.id
        return result

    def _run(self, planned: Plan, tally: _Tally) -> tuple[Run | None, Waiver | None]:
        """Gives the gravest failure. It goes on after a waived one or a cost, as another may hide behind those."""
        waived: tuple[Run | None, Waiver | None] = None, None
        costly: Run | None = None
        refused: Counter[str] = Counter()
        steering, notes = self._upstream.steering(tally.result.case), tally.result.fitted
        for number, scenario in enumerate(planned.scenarios):
            try:
                outcome, made = self._attempt(scenario, steering)
            except UnsupportedError as error:  # Some limits show only when the backend builds a component.
                if not (costly or waived[0]) and (planned.searched or refused.total() == len(planned.scenarios) - 1):
                    raise
                refused[str(error)] += 1
                continue
            tally.add(outcome, scenario)
            notes += [note for name in outcome.avoided if (note := f"calls steer around {name}") not in notes]
            if outcome.interpreted and self.facts.mode != "interpreted":
                self.facts = self.facts.as_interpreted()
                self._allow_more_time()
            if made.failure is None:
                continue
            rule = made.failure.rule.id
            if (waiver := self._waiver_of(made, tally.result.case)) is None:
                if rule not in rules.OF_COST:
                    return made, None
                costly = costly or made
                continue
            waived = waived if waived[0] else (made, waiver)
            costly = costly or self._cost_behind(made, outcome, tally.result.case)
            tally.withheld.waivers = list(dict.fromkeys([*tally.withheld.waivers, waiver]))
            if rule not in rules.OF_COST:
                add_rest(tally.withheld, made.scenario, self._target, made.calls)
            if rule in rules.OF_THE_PROCESS:  # Each further one could cost a new process, or the time limit.
                tally.add(_before_the_end(made), scenario)
                for rest in planned.scenarios[number + 1 :]:
                    add_rest(tally.withheld, rest, self._target)
                break
        tally.result.fitted += [f"{count} scenarios are left out: {reason}" for reason, count in refused.items()]
        return (costly, None) if costly else waived

    def _attempt(self, scenario: Scenario, steering: Steering | None) -> tuple[Outcome, Run]:
        """A story whose numbers or later calls need what the steering takes from it runs into that defect."""
        if steering is None:
            return self._worker.attempt(scenario)
        *stricter, last = steering.and_milder()
        for each in stricter:
            with suppress(BadInputError):
                outcome, made = self._worker.attempt(each.applied_to(scenario))
                if outcome.steps and not (made.failure and made.failure.in_reference):
                    return outcome, made
        return self._worker.attempt(last.applied_to(scenario))

    def _run_remainder(self, case: Case, tally: _Tally) -> tuple[Run | None, Waiver | None]:
        """Runs what is left of an unsupported case. The case stays unsupported unless that fails."""
        if case.fit or not (left := remainder(case.scenario(self._options.seed), self._target)):
            return None, None
        try:
            left = left.in_any_order() if self._options.order == "any" else left
        except UnsupportedError:
            return None, None
        try:
            found = self._run(Plan([left]), tally)
        except UnsupportedError:  # Its declaration has all these calls, and yet the backend refused one.
            # That is how the adapter declares the limits of SGLang's own methods. The report lists its reasons.
            if self.facts.port and self.facts.port.other_code == "kvconform":
                add_rest(tally.withheld, left, self._target)
            return None, None
        tally.result.fitted.append("an unsupported case ran those of its calls that fit")
        return found

    def _waiver_of(self, failed: Run, case: str) -> Waiver | None:
        assert failed.failure is not None
        if self._upstream.waives and (defect := self._upstream.cause_of(failed)):
            return waiver_of(defect, case)
        message = "\n".join(self._lines(failed, case)) if self._waivers else ""
        return next((each for each in self._waivers if each.waives(case, failed.failure.rule.id, message)), None)

    def _cost_behind(self, waived: Run, outcome: Outcome, case: str) -> Run | None:
        """Gives a broken promise of cost that came before the waived failure, unless that is waived too."""
        for cost in outcome.costs:
            calls, failure = waived.calls[: cost.num_calls], Failure(cost.rule, cost.difference, False)
            if cost.promised and not self._waiver_of(earlier := replace(waived, calls=calls, failure=failure), case):
                return earlier
        return None

    def _explain(self, result: Result, failed: Run, waiver: Waiver | None) -> None:
        assert failed.failure is not None
        small = self._worker.shrink(failed, 0 if waiver else self._shrink_seconds(result.cause))
        self._describe(result, small, waiver, len(failed.calls) if len(small.calls) < len(failed.calls) else None)
        if not (waiver or failed.failure.in_reference):
            options, choice = self._options, self._worker.choice
            folder = options.failures or (options.report / TRACES if options.report else FAILURES_FOLDER)
            limit = ["--time-limit", f"{options.time_limit:g}"] if options.time_limit else []
            name = f"{choice.name}-{result.case}-seed{options.seed}"
            lines = save_failure(small, folder, name, self.facts, choice.options() + limit)
            result.message = "\n".join([result.message, *lines])

    def _describe(self, result: Result, failed: Run, waiver: Waiver | None, shrunk_from: int | None = None) -> None:
        assert failed.failure is not None
        lines = self._lines(failed, f"{result.case}, seed {self._options.seed}", shrunk_from)
        if defect := self._upstream.cause_of(failed):
            result.defect = defect.id
        describe(result, failed.failure, [f"waived   {waiver.reason}", *lines] if waiver else lines)
        if waiver:
            result.outcome = "waived"

    def _lines(self, failed: Run, case: str, shrunk_from: int | None = None) -> list[str]:
        lines = describe_failure(failed, case, self.facts, shrunk_from)
        if defect := self._upstream.cause_of(failed):
            lines.append(f"known    a defect of {defect.owner}'s own: {defect.summary} See {defect.link}")
        return lines

    def _shrink_seconds(self, key: str) -> float:
        self._causes[key] += 1
        if self._causes[key] == 1 and len(self._causes) <= MOST_SHRUNK:
            return FIRST_SHRINK_SECONDS
        return LATER_SHRINK_SECONDS if self._causes[key] <= MOST_SHRUNK else 0

    def _allow_more_time(self) -> None:
        if self._usual_seconds and not self._options.time_limit:
            self._worker.seconds = self._usual_seconds * INTERPRETED_TIME_FACTOR


def _before_the_end(made: Run) -> Outcome:
    """A process that ends sends no outcome, but its journal has the calls that were compared up to then."""
    held_to = {*rules.OF_THE_PROCESS, *(call.operation.rule.id for call in made.calls)}
    return Outcome(0, 0, {}, held_to, None, operations=Counter(call.operation.op for call in made.calls))
