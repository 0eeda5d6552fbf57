"""Holds a backend to the promises that no result shows."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from kvconform.contract import Backend, rules
from kvconform.contract.backend import Unpromised
from kvconform.contract.configs import Config
from kvconform.contract.rules import Rule
from kvconform.devices import Counts, counting, simulation
from kvconform.engine.errors import EXPECTED, Difference
from kvconform.engine.launches import Launches

_SUITE = ("kvconform.engine.", "kvconform.conformance.")
"""These modules upload a call's arguments and read its result. That is not the backend's doing."""


class BrokenCost(NamedTuple):
    """A rule of cost that a call broke. The run goes on, as the results may still be right."""

    rule: Rule
    operation: str
    difference: Difference
    promised: bool
    """The backend itself made this promise, so it fails on it."""
    num_calls: int = 0
    """How many calls the run had made by then. The runner fills it in."""


class Probes:
    """Watches the calls to one instance of a component."""

    def __init__(self, backend: Backend, config: Config, device_counts: Counter[str], costs: list[BrokenCost]) -> None:
        """On a simulated device, the waits, launches and uploads of each call are added to `device_counts`.

        `costs` gets the first break of each rule of cost by each operation.
        """
        self._backend, self._device_counts, self._costs = backend, device_counts, costs
        self._simulated = simulation(backend.device) is not None
        self.launches = Launches()
        debug = getattr(config, "debug", False)  # Its checks read tensors.
        self._waitless = () if debug or backend.device.type == "cpu" else backend.never_waits.get(config.component, ())

    @contextmanager
    def calling(self, op: str) -> Iterator[None]:
        counts: Counts | None = None
        launched_before = self.launches.counts.total()
        with ExitStack() as stack:
            if self._simulated or op in self._waitless:
                counts = stack.enter_context(counting(self._backend.device))
            if self._backend.watched_kernels:
                stack.enter_context(self.launches.watching())
            yield
        if counts is not None:
            self._check_counts(op, counts)
        if self.launches.counts.total() > launched_before:
            self._check_kernels(op)

    def _check_counts(self, op: str, counts: Counts) -> None:
        own = {kind: [one for one in made if not one.module.startswith(_SUITE)] for kind, made in vars(counts).items()}
        if self._simulated:
            self._device_counts.update({kind: len(made) for kind, made in own.items()})
        if op in self._waitless:
            EXPECTED.get(set()).add(rules.NO_WAIT.id)
            if waits := own["waits"]:
                found = Difference(waits[0].where, "no wait", waits[0].what)
                self._note(BrokenCost(rules.NO_WAIT, op, found, not isinstance(self._waitless, Unpromised)))

    def _check_kernels(self, op: str) -> None:
        held_to = EXPECTED.get(set())
        held_to.update([rules.IN_BOUNDS.id, rules.FEW_VARIANTS.id])
        if self.launches.ran_both_ways:
            held_to.add(rules.ANY_ORDER.id)
        for name, count in self.launches.most_constants().items():
            if count > rules.MAX_VARIANTS and not any(each.difference.where == name for each in self._costs):
                found = Difference(name, f"at most {rules.MAX_VARIANTS} sets of constants", str(count))
                self._note(BrokenCost(rules.FEW_VARIANTS, op, found, self._backend.watched_kernels != "unpromised"))

    def _note(self, cost: BrokenCost) -> None:
        if not any((each.rule, each.operation) == (cost.rule, cost.operation) for each in self._costs):
            self._costs.append(cost)
