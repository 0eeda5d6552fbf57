"""The worker's side: the one place where a candidate is imported and run."""

import pickle
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from kvconform.conformance.catalog import COMPONENTS
from kvconform.contract import BackendUnavailableError
from kvconform.engine.errors import UnsupportedError
from kvconform.engine.launches import interpreter_has_run, quicken_interpreter
from kvconform.engine.probes import BrokenCost
from kvconform.engine.runner import Failure, run
from kvconform.engine.scenario import Call, Scenario
from kvconform.engine.values import is_exact
from kvconform.reference.backend import REFERENCE
from kvconform.worker.choice import Choice
from kvconform.worker.facts import Facts, facts_of
from kvconform.worker.members import lacking_members


@dataclass(frozen=True)
class Outcome:
    steps: int
    inexact_steps: int
    launches: dict[str, int]
    rules: set[str]
    failure: Failure | None
    device_works: bool = True
    device_counts: dict[str, int] = field(default_factory=dict)
    operations: dict[str, int] = field(default_factory=dict)
    costs: list[BrokenCost] = field(default_factory=list)
    interpreted: bool = False
    """A kernel ran in Triton's interpreter."""
    lacks: list[str] = field(default_factory=list)
    """The members of the contract's interface that the component lacks, if the scenario was an `Inspection`."""
    avoided: dict[str, int] = field(default_factory=dict)


class Candidate:
    def __init__(self, choice: Choice, journal: Path) -> None:
        self._choice, self._backend, self._journal = choice, choice.load(), journal
        self.forkable = self._backend.forkable
        if not self._device_works():
            raise BackendUnavailableError(f"device {self._backend.device} does not answer")

    def facts(self) -> Facts:
        return facts_of(self._backend, self._choice.name)

    def attempt(self, fields: dict[str, Any]) -> Outcome:
        """`fields` are a scenario's, with the component given by name."""
        inspects = fields.pop("inspects", False)
        scenario = Scenario(COMPONENTS[fields.pop("component")], **fields)
        if reason := scenario.unsupported(self._backend):
            raise UnsupportedError(reason)
        if inspects:
            return Outcome(0, 0, {}, set(), None, lacks=lacking_members(self._backend, scenario.config))
        launched_before, ends = self._launches(), [0]
        quicken_interpreter()
        interpreter_has_run()
        with self._journal.open("wb", buffering=0) as journal:

            def witness(call: Call, steps_played: int) -> None:
                ends.append(ends[-1] + journal.write(pickle.dumps((call, steps_played))))

            done = run(scenario, REFERENCE, self._backend, witness)
            if done.failure is not None:  # A run goes on past a broken rule of cost, but its record ends there.
                journal.truncate(ends[len(done.calls)])
        return Outcome(
            len(done.calls),
            sum(not is_exact(call.returns) for call in done.calls),
            dict(self._launches() - launched_before),
            done.rules,
            done.failure,
            done.failure is None or self._device_works(),
            dict(done.device_counts),
            dict(done.operations),
            done.costs,
            interpreter_has_run(),
            avoided=dict(done.avoided),
        )

    def _launches(self) -> Counter[str]:
        return Counter({**self._backend.launches(), **self._backend.own_kernels})

    def _device_works(self) -> bool:
        """After some faults, every later call of a process on that device fails."""
        try:
            return int(torch.ones(2, device=self._backend.device).sum()) == 2
        except RuntimeError:
            return False


def read_journal(path: Path) -> Iterator[tuple[Call, int]]:
    with path.open("rb") as journal, suppress(EOFError, pickle.UnpicklingError):
        while True:
            yield pickle.load(journal)
