"""Cases whose steps are written out: stories, illegal calls, edges and sweeps."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec

from kvconform.contract.configs import Config
from kvconform.engine.component import Component, Operation
from kvconform.engine.context import IndexForm
from kvconform.engine.scenario import Call, Case, Level, Scenario, Step


def step(operation: Operation, returns: Any = msgspec.UNSET, name: str | None = None, **state: Any) -> Call:
    """A call of a story, with the result and the observations that are due. Later steps know its object as `name`."""
    return Call(operation, returns, state, name)


@dataclass(frozen=True)
class Examples:
    """Makes cases of one component that share a config, and the steps before and after their own.

    The keyword arguments of each method replace fields of the shared config.
    """

    component: Component
    config: Config | Mapping[str, Any] = field(default_factory=dict)
    opening: Sequence[Step] = ()
    closing: Sequence[Step] = ()
    fill: int | None = None
    indices: IndexForm = field(default_factory=IndexForm)

    def but(self, **changes: Any) -> "Examples":
        return replace(self, **changes)

    def story(self, name: str, *steps: Step, level: Level = "smoke", **fields: Any) -> Case:
        """A story has literal numbers, which bind the reference too."""
        return self.case(f"story/{name}", level, steps, **fields)

    def sweep(self, name: str, *steps: Step, level: Level = "standard", **fields: Any) -> Case:
        """A sweep tries every point of a small space, or the sizes around a kernel's block edges."""
        return self.case(f"sweep/{name}", level, steps, **fields)

    def edge(self, name: str, *operations: Operation, **fields: Any) -> Case:
        """An edge case makes legal calls that a check could refuse by mistake."""
        return self.case(f"edge/{name}", "standard", [*map(Call, operations)], **fields)

    def illegal(self, name: str, *steps: Operation | Step, **fields: Any) -> Case:
        """With `debug` on, each bare operation among the steps must be refused and change nothing."""
        marked = [Call(each, illegal=True) if isinstance(each, Operation) else each for each in steps]
        return self.case(f"illegal/{name}", "standard", marked, debug=True, **fields)

    def each_illegal(self, steps_by_name: Mapping[str, Sequence[Operation | Step]]) -> Iterator[Case]:
        return (self.illegal(name, *steps) for name, steps in steps_by_name.items())

    def case(self, name: str, level: Level, steps: Sequence[Step], **fields: Any) -> Case:
        shared = msgspec.structs.asdict(self.config) if isinstance(self.config, Config) else self.config
        config = self.component.config_type(**{**shared, **fields})
        scenario = Scenario(self.component, config, [*self.opening, *steps, *self.closing], self.fill, self.indices)
        return Case(f"{self.component.name}/{name}", level, lambda _: scenario)
