"""Scenarios, their steps, and the cases that name them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from random import Random
from typing import Any, Literal, Protocol, TypeVar, get_args

import msgspec

from kvconform.contract import Backend
from kvconform.contract.profiles import options_of
from kvconform.engine.component import Component, Operation, State
from kvconform.engine.context import IndexForm
from kvconform.engine.errors import UnsupportedError
from kvconform.engine.values import Value

T = TypeVar("T")

Level = Literal["smoke", "standard", "deep"]
LEVELS: tuple[Level, ...] = get_args(Level)

Order = Literal["exact", "any"]


class Session(Protocol):
    """A run in progress, as a step sees it. Results and observations are the reference's."""

    config: Any
    state: State

    def perform(self, call: "Call") -> Value: ...

    def call(self, operation: Operation, name: str | None = None) -> Value: ...

    def memory(self, kind: type[T]) -> T:
        """This run's one instance of `kind`, where steps note what they hold."""


class Step(Protocol):
    def play(self, session: Session) -> None: ...


class Move(msgspec.Struct, frozen=True):
    """A step in a caller's terms ("free request 3 from token 8"), which works out its own concrete calls.

    The shrinker deletes moves, deletes items of their lists, lowers their numbers and resets fields to their
    defaults. So a move must cope with any of that, if only by doing nothing.
    """

    def play(self, session: Session) -> None:
        raise NotImplementedError


@dataclass(frozen=True)
class Call:
    """A concrete step, with what a story or a trace says that it must give."""

    operation: Operation
    returns: Value = msgspec.UNSET
    state: Mapping[str, Value] = field(default_factory=dict)
    name: str | None = None
    illegal: bool = False
    line: int | None = None
    gives_up_inputs: bool = False
    """The caller neither reads nor rewrites this call's tensors afterwards, so the call may change or keep them."""
    meets: tuple[str, ...] = ()
    """The ids of the known defects whose condition this call meets."""

    def play(self, session: Session) -> None:
        session.perform(self)

    def unchecked(self) -> "Call":
        return Call(self.operation, name=self.name, illegal=self.illegal, gives_up_inputs=self.gives_up_inputs)


class Steering(Protocol):
    """Sees each call before it is made, and keeps a run clear of known defects."""

    def steer(self, call: Call, session: Session, earlier: Sequence[Call]) -> tuple[Call | None, list[str]]:
        """Gives the call to make in its place, or None for no call, and the ids of the defects that this avoids."""


@dataclass(frozen=True)
class Scenario:
    component: Component
    config: Any
    steps: Sequence[Step]
    fill: int | None = None
    indices: IndexForm = field(default_factory=IndexForm)
    order: Order = "exact"
    """In any order the candidate runs alone: steps get its results, and only the invariants judge them."""
    steering: Steering | None = None

    def in_any_order(self) -> "Scenario":
        """Raises UnsupportedError if its steps are tied to the reference's order."""
        if self.order == "any" or not self.component.shows_free_order:
            return self
        if any(isinstance(step, Call) for step in self.steps):
            raise UnsupportedError("its steps name the slots of the reference's order")
        return replace(self, order="any")

    def unsupported(self, backend: Backend) -> str | None:
        if self.indices.stride != 1 and not backend.strided_indices:
            return f"backend {backend.name} does not support strided indices"
        return backend.unsupported(self.config)

    def lacks(self, backend: Backend, operation: Operation) -> str | None:
        """Says why the backend does not take this call, or gives None if it does."""
        for op in (operation.op, operation.calls_op):
            if (self.component.name, op) in backend.left_out:
                return f"backend {backend.name} leaves out {op} of {self.component.name}"
        if -1 not in backend.padding_slots and operation.pads_with(-1):
            return f"backend {backend.name} does not take slot -1 as padding"
        for argument in msgspec.structs.astuple(operation):
            if isinstance(dtype := getattr(argument, "dtype", argument), str) and backend.refuses_rows(dtype):
                return f"backend {backend.name} does not support dtype {dtype}"
        for name, value in () if backend.follows_later_options else operation.needs.items():
            if options_of(backend.profile)[name] != value:
                return f"{operation.op} needs a profile whose {name} is {value}"
        if not backend.namespaces and any(getattr(operation, name, None) for name in ("extra_key", "cache_salt")):
            return f"backend {backend.name} has no namespaces"
        return None


@dataclass(frozen=True)
class Plan:
    """The scenarios that one case runs on one backend. The case passes if all of them do."""

    scenarios: Sequence[Scenario]
    searched: Mapping[str, int] = field(default_factory=dict)
    """What a search covers: its `states`, `pairs` of calls and `histories`, and the `depth` of those."""
    fitted: Sequence[str] = ()
    """How the case was changed to fit the backend's limits."""


@dataclass(frozen=True)
class Case:
    """The id is the same in every release and on every machine. The seed changes only a case's random draws."""

    id: str
    level: Level
    build: Callable[[Random], Scenario]
    """Gives its scenario for a backend with no limits, or the first if it has several."""
    fit: Callable[[Random, Backend], Plan] | None = None
    """Gives its scenarios, from the reference with a backend's limits. Without it, every backend gets the same."""
    is_huge: bool = False
    """Its pools take about 9 GiB, so a machine runs one such case at a time."""

    def scenario(self, seed: int) -> Scenario:
        return self.build(Random(f"{seed} {self.id}"))
