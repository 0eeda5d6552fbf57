"""What a component tells the engine about itself."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Protocol

import msgspec

from kvconform.contract import Backend
from kvconform.contract.configs import Config
from kvconform.contract.rules import Rule
from kvconform.engine.context import Context
from kvconform.engine.values import Value

if TYPE_CHECKING:
    from kvconform.engine.scenario import Call, Level, Step

Int = Annotated[int, msgspec.Meta(ge=-(2**31), le=2**31 - 1)]
"""A slot, length or row in a trace. Each must fit the request table's int32."""

State = Mapping[str, Value]


class Operation(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """One concrete call. Its fields are the `args` of a trace step."""

    op: ClassVar[str]
    rule: ClassVar[Rule]
    returns: ClassVar[bool] = False
    needs: ClassVar[Mapping[str, str]] = {}
    """A port is asked for this call only if its profile has these option values."""
    calls_op: ClassVar[str | None] = None
    """Another operation, whose method this one calls. A backend that leaves that one out lacks this one too."""
    target_fields: ClassVar[tuple[str, ...]] = ()
    """The fields that list slots to write, among which 0 and -1 are padding."""

    def pads_with(self, slot: int) -> bool:
        return any(slot in (getattr(self, name) or ()) for name in self.target_fields)

    def padded_with_minus_one(self) -> "Operation":
        """Gives the same call with -1 in place of each target 0."""
        lists = {name: slots for name in self.target_fields if (slots := getattr(self, name))}
        return msgspec.structs.replace(self, **{name: [slot or -1 for slot in lists[name]] for name in lists})

    def run(self, subject: Any, context: Context) -> Value:
        raise NotImplementedError


class Invariants(Protocol):
    def check(self, operation: Operation, name: str | None, result: Value, before: State, after: State) -> None:
        """Sees each legal step of one run, as the candidate made it. Raises BrokenRuleError."""


class Component(ABC):
    shows_free_order: ClassVar[bool] = False
    """Its results depend on the order in which pages are handed out. In any order, only its invariants are checked."""

    def __init__(self, config_type: type[Config], operations: Sequence[type[Operation]]) -> None:
        self.name = config_type.component
        self.config_type = config_type
        self.operations = {operation.op: operation for operation in operations}
        self.start = self.operations.pop("start", None)
        """Takes a new component to the snapshot in a trace's header."""

    @abstractmethod
    def check_size(self, config: Any) -> None:
        """Raises BadInputError for a config from a file that is too large to run."""

    @abstractmethod
    def fill(self, subject: Any, config: Any, seed: int) -> None:
        """Writes the pattern of `seed` to the buffers, so that a stray write or a missing one shows."""

    @abstractmethod
    def observe(self, subject: Any, config: Any, backend: Backend) -> State:
        """Copies of everything that the contract lets a caller see."""

    @abstractmethod
    def invariants(self, config: Any) -> Invariants: ...

    @abstractmethod
    def blame(self, config: Any, operation: Operation, observation: str, index: tuple[int, ...]) -> Rule:
        """The rule that this operation broke if an observation, or the "result", differs at this index."""

    def build(self, backend: Backend, config: Any) -> Any:
        """The subject that operations run on. A component may give it parts that the scenario controls."""
        return backend.create(config)

    def trace_level(self, number: int) -> "Level":
        """Of its recorded trace of this number, counted from 0 in order of name."""
        return "standard" if number else "smoke"

    def rules_of(self, config: Any, operation: Operation) -> Iterable[Rule]:
        """The rules that `blame` could name for this call, other than those that it names with no index."""
        return ()

    def loosen(self, calls: Sequence["Call"]) -> Sequence["Step"]:
        """Turns the calls of a run into steps that stay legal, as far as can be, when others are deleted."""
        return [call.unchecked() for call in calls]
