"""Holds a backend to the promises that no result shows."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path

from kvconform.contract import Backend, rules
from kvconform.contract.configs import Config
from kvconform.engine.errors import EXPECTED, BrokenRuleError, Difference
from kvconform.engine.launches import Launches
from kvconform.engine.waits import Waits

_SUITE = tuple(str(Path(__file__).parent.with_name(folder)) for folder in ("engine", "conformance"))
_INTERPRETER = str(Path("triton", "runtime", "interpreter.py"))
"""In Triton 3.2 it copies each argument to the host."""


class Probes:
    """For one instance of a component, from its construction on."""

    def __init__(self, backend: Backend, config: Config) -> None:
        self._backend = backend
        self.waits, self.launches = Waits(backend.device), Launches()
        debug = getattr(config, "debug", False)  # Its checks read tensors.
        no_device = backend.device.type == "cpu" and backend.mode == "hardware"
        self._waitless = () if debug or no_device else backend.never_waits.get(config.component, ())

    def building(self) -> AbstractContextManager[object]:
        return self.waits if self._waitless else nullcontext()

    @contextmanager
    def calling(self, op: str) -> Iterator[None]:
        self.waits.seen.clear()
        launched_before = self.launches.counts.total()
        with ExitStack() as stack:
            if op in self._waitless:
                stack.enter_context(self.waits)
            if self._backend.watched_kernels:
                stack.enter_context(self.launches.watching())
            yield
        if op in self._waitless:
            self._check_waits()
        if self.launches.counts.total() > launched_before:
            self._check_kernels()

    def _check_waits(self) -> None:
        EXPECTED.get(set()).add(rules.NO_WAIT.id)
        for name, frame in self.waits.seen:
            if not frame.filename.startswith(_SUITE) and not frame.filename.endswith(_INTERPRETER):
                where = f"{Path(frame.filename).name}:{frame.lineno}, in {frame.name}"
                raise BrokenRuleError(rules.NO_WAIT, Difference(where, "no wait", f"`{name}` of a device tensor"))

    def _check_kernels(self) -> None:
        held_to = EXPECTED.get(set())
        held_to.update([rules.IN_BOUNDS.id, rules.FEW_VARIANTS.id])
        if self.launches.ran_both_ways:
            held_to.add(rules.ANY_ORDER.id)
        for name, count in self.launches.most_constants().items():
            if count > rules.MAX_VARIANTS:
                due, seen = f"at most {rules.MAX_VARIANTS} sets of constants", str(count)
                raise BrokenRuleError(rules.FEW_VARIANTS, Difference(name, due, seen))
