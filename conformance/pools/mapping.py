"""For pools that translate slots: a mapping that the caller owns and changes in place, as an allocator does."""

from typing import Annotated, Any
from weakref import WeakKeyDictionary

import msgspec
import torch
from torch import Tensor

from kvconform.conformance.pools import rules
from kvconform.engine.component import Int, Operation
from kvconform.engine.context import Context
from kvconform.engine.errors import BadInputError
from kvconform.engine.scenario import Move, Session
from kvconform.engine.values import Indices, Mapping, Value

MAX_ENTRIES = 1 << 24
_OWNED: WeakKeyDictionary[Context, Tensor] = WeakKeyDictionary()


class Register(Operation, frozen=True):
    """Of `size` zeros, and then the -1."""

    op, rule = "register_mapping", rules.TRANSLATE
    size: Annotated[int, msgspec.Meta(ge=1, le=MAX_ENTRIES)]

    def run(self, subject: Any, context: Context) -> None:
        last = context.integers("mapping", [-1])
        _OWNED[context] = torch.cat([last.new_zeros(self.size), last])
        subject.register_mapping(_OWNED[context])


class SetEntries(Operation, frozen=True):
    """Writes `[key, value]` pairs to the caller's tensor. The pool is not told."""

    op, rule = "set_mapping", rules.TRANSLATE
    pairs: list[tuple[Int, Int]]

    def run(self, subject: Any, context: Context) -> None:
        if context not in _OWNED:
            raise BadInputError("no earlier step registered a mapping")
        mapping, entries = _OWNED[context], dict(self.pairs)
        if wrong := [pair for pair in self.pairs if not 1 <= pair[0] < len(mapping) - 1 or pair[1] < 0]:
            raise BadInputError(f"{list(wrong[0])} needs a key from 1 to {len(mapping) - 2} and a value from 0 on")
        mapping[context.integers("keys", list(entries))] = context.integers("values", list(entries.values()))


class Translate(Operation, frozen=True):
    """Calls the method that `op` names."""

    rule, returns = rules.TRANSLATE, True
    loc: list[Int]

    def run(self, subject: Any, context: Context) -> Value:
        # A result may be the argument itself, which the engine overwrites after the call.
        return Indices(getattr(subject, self.op)(context.slots("loc", self.loc)).clone())


def observe(mapping: Tensor | None) -> Value:
    return None if mapping is None else Mapping(mapping.to("cpu", copy=True), "entry {}".format)


class Attach(Move, frozen=True):
    """Registers a mapping for `ratio` times the pool's slots."""

    ratio: int = 1

    def play(self, session: Session) -> None:
        session.call(Register(session.config.size * max(self.ratio, 1) + session.config.page_size))


def entries(session: Session) -> list[int]:
    """Without the -1. There are none before a mapping is registered."""
    mapping = session.state["mapping"]
    return [] if mapping is None else mapping.tensor[:-1].tolist()


def remap(session: Session, pairs: list[tuple[int, int]], num_targets: int) -> None:
    """Both numbers wrap around. Target 0 unmaps, and a target that is in use is taken from its owner."""
    if old := entries(session):
        new = {key: value for key, value in enumerate(old) if value}
        for key, number in pairs:
            target = number % num_targets
            new = {each: 0 if value == target else value for each, value in new.items()}
            new[(key - 1) % (len(old) - 1) + 1] = target
        session.call(SetEntries([(key, value) for key, value in sorted(new.items()) if value != old[key]]))
