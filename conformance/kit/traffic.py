"""Cases whose steps are drawn from a seed."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from random import Random
from typing import Any

from kvconform.conformance.kit.fitting import fitted
from kvconform.conformance.kit.pairs import Choices, Row, covering_rows, first_row, options_of, within_limits
from kvconform.contract import Backend
from kvconform.engine.component import Component, Operation
from kvconform.engine.context import IndexForm
from kvconform.engine.errors import UnsupportedError
from kvconform.engine.scenario import Case, Level, Move, Plan, Scenario, Session

SLOT_16 = 1 << 16
"""The first slot that 16 bits cannot hold."""
_HUGE = "offsets-past-32-bits"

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


def past_16_bits(length: int, name: str = "", level: Level = "standard", /, **fields: Any) -> dict[str, Variant]:
    """A large variant whose fields make it use slots from `SLOT_16` on."""
    return {f"past-16-bits{name and '-'}{name}": Variant(level, length, **fields)}


def past_32_bits(length: int, name: str = "", /, **fields: Any) -> dict[str, Variant]:
    """A large variant whose fields give it a buffer of over 4 GiB. Its int32 slots overflow as byte offsets."""
    return {f"{_HUGE}{name and '-'}{name}": Variant("deep", length, IndexForm("int32"), **fields)}


class Options:
    """Asks for a scenario of this length for every legal pair of option values.

    Each flag and each literal of the config is an option. `choices` add other arguments of the draw, such as page
    sizes. `fixed` has the arguments that are no options.
    """

    def __init__(self, length: int, fixed: Mapping[str, Any] | None = None, **choices: tuple[Any, ...]) -> None:
        self.length, self.fixed = length, dict(fixed or {})
        self.choices: Choices = choices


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
    options: Options | None = None
    large: Mapping[str, Variant] = field(default_factory=dict)
    """Variants at the sizes of production, where a narrow integer overflows."""

    def cases(self) -> Iterator[Case]:
        for kind, variants in ((self.kind, {**self.variants, **self._index_forms()}), ("large", self.large)):
            for name, variant in variants.items():
                build, fit = partial(self._build, variant), partial(self._fit, variant)
                yield Case(f"{self.component.name}/{kind}/{name}", variant.level, build, fit, name.startswith(_HUGE))
        if options := self.options:
            levels: dict[str, tuple[Level, int]] = {"pairs": ("standard", 1), "pairs-long": ("deep", 6)}
            for name, (level, times) in levels.items():
                first = options.fixed | first_row(options_of(self.component.config_type, options.choices))
                build = partial(self._build, Variant(level, options.length * times, **first))
                yield Case(f"{self.component.name}/options/{name}", level, build, partial(self._pairs, options, times))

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

    def _build(self, variant: Variant, random: Random, **fields: Any) -> Scenario:
        drawn = self.draw(self.component, random, variant.length, **variant.fields | fields)
        return replace(drawn, indices=variant.indices)

    def _fit(self, variant: Variant, random: Random, target: Backend) -> Plan:
        scenario, notes = fitted(partial(self._build, variant, random), variant.fields, target)
        return Plan([scenario], fitted=notes)

    def _pairs(self, options: Options, times: int, random: Random, target: Backend) -> Plan:
        def is_legal(row: Row) -> bool:
            try:
                return not target.unsupported(self.draw(self.component, Random(0), 0, **options.fixed | row).config)
            except ValueError:
                return False

        singly = target.mode == "interpreted" and times == 1  # The interpreter gets the pairs at the deep level.
        choices = within_limits(options_of(self.component.config_type, options.choices), target)
        rows = list(covering_rows(choices, is_legal, together=1 if singly else 2))
        if not rows:
            raise UnsupportedError(f"backend {target.name} supports no config of {self.component.name}")
        drawn = [self.draw(self.component, random, options.length * times, **options.fixed | row) for row in rows]
        return Plan(
            drawn, fitted=["each option's values run, but not each pair, as the backend is interpreted"] * singly
        )
