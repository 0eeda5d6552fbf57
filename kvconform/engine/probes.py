"""Holds a backend to the promises that no result shows."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from kvconform.contract import Backend, rules
from kvconform.contract.configs import Config
from kvconform.devices import Counts, counting, simulation
from kvconform.engine.errors import EXPECTED, BrokenRuleError, Difference
from kvconform.engine.launches import Launches

_SUITE = ("kvconform.engine.", "kvconform.conformance.")
"""These modules upload a call's arguments and read its result. That is not the backend's doing."""


class Probes:
    """Watches the calls to one instance of a component."""

    def __init__(self, backend: Backend, config: Config, device_counts: Counter[str]) -> None:
        """On a simulated device, the waits, launches and uploads of each call are added to `device_counts`."""
        self._backend, self._device_counts = backend, device_counts
        self._simulated = simulation(backend.device) is not None
        self.launches = Launches()
        debug = getattr(config, "debug", False)  # Its checks read tensors.
        self._waitless = () if debug or backend.device.type == "cpu" else backend.never_waits.get(config.component, ())

    @contextmanager
    def calling(self, op: str) -> Iterator[None]:
        counts, launched_before = Counts(), self.launches.counts.total()
        with ExitStack() as stack:
            if self._simulated or op in self._waitless:
                counts = stack.enter_context(counting(self._backend.device))
            if self._backend.watched_kernels:
                stack.enter_context(self.launches.watching())
            yield
        own = {kind: [one for one in made if not one.module.startswith(_SUITE)] for kind, made in vars(counts).items()}
        if self._simulated:
            self._device_counts.update({kind: len(made) for kind, made in own.items()})
        if op in self._waitless:
            EXPECTED.get(set()).add(rules.NO_WAIT.id)
            if waits := own["waits"]:
                raise BrokenRuleError(rules.NO_WAIT, Difference(waits[0].where, "no wait", waits[0].what))
        if self.launches.counts.total() > launched_before:
            self._check_kernels()

    def _check_kernels(self) -> None:
        held_to = EXPECTED.get(set())
        held_to.update([rules.IN_BOUNDS.id, rules.FEW_VARIANTS.id])
        if self.launches.ran_both_ways:
            held_to.add(rules.ANY_ORDER.id)
        for name, count in self.launches.most_constants().items():
            if count > rules.MAX_VARIANTS:
                due, seen = f"at most {rules.MAX_VARIANTS} sets of constants", str(count)
                raise BrokenRuleError(rules.FEW_VARIANTS, Difference(name, due, seen))
