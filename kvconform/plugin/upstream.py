"""The known defects of the SGLang that a backend runs: which are still there, and which one a failure is."""

from collections.abc import Callable
from functools import cache

from kvconform.conformance.catalog import all_cases
from kvconform.conformance.upstream import DEFECTS, Steering, component_of
from kvconform.conformance.upstream.defect import Defect
from kvconform.engine.errors import UnsupportedError
from kvconform.engine.plan import plan
from kvconform.engine.runner import Run
from kvconform.engine.scenario import Scenario
from kvconform.verdict.waivers import Waiver
from kvconform.worker.facts import Facts


class Upstream:
    def __init__(self, facts: Facts, attempt: Callable[[Scenario], Run], waives: bool) -> None:
        """Without `waives`, failures only get a label, and no case steers."""
        self._facts, self._attempt, self.waives = facts, attempt, waives
        device = facts.device.removeprefix("sim-").partition(":")[0]
        self._of_release = [
            defect
            for defect in (DEFECTS.values() if facts.sglang_release else ())
            if defect.is_in(facts.sglang_release) and defect.device in (None, device)
        ]
        self._shows = cache(self._try)

    def steering(self, case: str) -> Steering | None:
        """Gives what marks a case's calls and steers them. The minimal case of a known defect does not steer."""
        component = case.partition("/")[0]
        if not (known := tuple(each.id for each in self._of_release if each.concerns(component))):
            return None
        steers = self.waives and not self.shown_by(case)
        return Steering(known, frozenset(name for name in known if steers and self._is_in(name, component)))

    def cause_of(self, failed: Run) -> Defect | None:
        """Gives the defect whose rule the run broke, at or after a call that meets its condition."""
        component = failed.scenario.component.name
        return next(
            (each for each in self._of_release if _fits(each, failed) and self._is_in(each.id, component)), None
        )

    def shown_by(self, case: str) -> Defect | None:
        """Gives the defect of this release whose minimal case this is. If the case passes, the defect is fixed."""
        return next((each for each in self._of_release if case.endswith(f"/defect/{each.id}")), None)

    def _is_in(self, name: str, component: str) -> bool:
        """A port's class can fix a defect in one component, and leave it in SGLang's classes for the others."""
        replaced = self._facts.port.classes if self._facts.port else []
        shows = self._shows(name)
        if shows is None or (not shows and component_of(name) in replaced):
            return component not in replaced
        return shows

    def _try(self, name: str) -> bool | None:
        """Says whether a defect's minimal case fails as the defect would, or gives None if it cannot run here."""
        case = next(each for each in all_cases() if each.id == f"{component_of(name)}/defect/{name}")
        known = tuple(each.id for each in self._of_release if each.concerns(component_of(name)))
        try:
            (scenario,) = plan(case, 0, self._facts.target()).scenarios
            steering = Steering(known)
            return _fits(DEFECTS[name], self._attempt(steering.applied_to(scenario)))
        except UnsupportedError:
            return None


def _fits(defect: Defect, run: Run) -> bool:
    if run.failure is None or run.failure.in_reference or run.failure.rule.id not in defect.rules:
        return False
    return any(defect.id in call.meets for call in run.calls[0 if defect.shows_later else -1 :])


def waiver_of(defect: Defect, case: str) -> Waiver:
    return Waiver(f"a known defect of {defect.owner}'s, {defect.id}: {defect.summary}", case, link=defect.link)
