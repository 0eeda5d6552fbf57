"""Cases whose steps are drawn from a seed."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from random import Random
from typing import Any

from kvconform.engine.component import Component, Operation
from kvconform.engine.context import IndexForm
from kvconform.engine.scenario import Case, Level, Move, Scenario, Session

Weights = dict[Callable[[], Move], float]
"""Functions that each draw a move, and how often each is chosen."""


def weighted(random: Random, weights: Weights, count: int) -> list[Move]:
    return [make() for make in random.choices(list(weights), list(weights.values()), k=count)]


class Do(Move, frozen=True):
    """A move that makes one call, which must be legal in every state."""

    operation: Operation

    def play(self, session: Session) -> None:
        session.call(self.operation)


class Variant:
    """One case of some traffic: its level, how many moves or rounds it draws, and the config values that it fixes."""

    def __init__(self, level: Level, length: int, indices: IndexForm | None = None, **fields: Any) -> None:
        self.level, self.length, self.indices, self.fields = level, length, indices or IndexForm(), fields


@dataclass(frozen=True)
class Traffic:
    """The seeded cases of one component."""

    component: Component
    draw: Callable[..., Scenario]
    """Is called as `draw(component, random, length, **fields)`. It draws the config values that `fields` leave open."""
    variants: Mapping[str, Variant]
    usual: Variant | None = None
    """The variant that runs again with int32 slots and with strided indices, unless others have those forms.

    A component whose calls take no index tensors has none.
    """
    kind: str = "traffic"

    def cases(self) -> Iterator[Case]:
        for name, variant in {**self.variants, **self._index_forms()}.items():
            yield Case(f"{self.component.name}/{self.kind}/{name}", variant.level, partial(self._scenario, variant))

    def _index_forms(self) -> dict[str, Variant]:
        if self.usual is None:
            return {}
        present = [variant.indices for variant in self.variants.values() if variant.level != "deep"]
        missing = {}
        if all(form.slot_dtype == "int64" for form in present):
            missing["int32-slots"] = IndexForm(slot_dtype="int32")
        if all(form.stride == 1 for form in present):
            missing["strided-indices"] = IndexForm(stride=3)
        return {
            name: Variant("standard", self.usual.length, form, **self.usual.fields) for name, form in missing.items()
        }

    def _scenario(self, variant: Variant, random: Random) -> Scenario:
        return replace(self.draw(self.component, random, variant.length, **variant.fields), indices=variant.indices)
