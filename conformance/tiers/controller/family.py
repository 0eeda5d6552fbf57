"""The controller: its stories, its illegal calls, and traffic in which each pool in turn is the one that is short."""

import itertools
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from functools import partial
from random import Random
from typing import Any

import msgspec

from kvconform.conformance.kit import (
    SLOT_16,
    Bounds,
    Examples,
    Family,
    Options,
    Search,
    Space,
    Traffic,
    Variant,
    Weights,
    past_16_bits,
    weighted,
)
from kvconform.conformance.kit.examples import step
from kvconform.conformance.tiers.controller import operations as op
from kvconform.conformance.tiers.controller.components import CONTROLLER
from kvconform.contract.tiers.controller import ControllerConfig
from kvconform.contract.tiers.group import KV, MAMBA, SWA, PoolSpec
from kvconform.engine.component import Component, Operation
from kvconform.engine.context import IndexForm
from kvconform.engine.scenario import Call, Case, Move, Scenario, Session, Step

_STATES = PoolSpec(name=MAMBA, kind="mamba", trailing_pages=1, conv_shapes=((2, 2),), temporal_shape=(2,))
_KV, _WINDOW = PoolSpec(name=KV), PoolSpec(name=SWA, trailing_pages=2)
_DRAFT = PoolSpec(name="draft", indices_from_pool=KV)
_replace = msgspec.structs.replace
STACKS = {
    "window": (_KV, _replace(_WINDOW, layer_num=2), PoolSpec(name="draft_swa", indices_from_pool=SWA)),
    "states": (_KV, _replace(_STATES, layer_num=2, conv_shapes=((2, 2), (3,)))),
    "window-and-states": (_KV, _WINDOW, _STATES),
    "convolutions-only": (_replace(_KV, kind="mla", layer_num=3), _DRAFT, _replace(_STATES, temporal_shape=(0,))),
    "index-keys": (_replace(_KV, kind="dsa", layer_num=2), _replace(_DRAFT, kind="dsa")),
    "side-states": (_KV, _STATES, _replace(_STATES, name="more", indices_from_pool=MAMBA, trailing_pages=None)),
}
"""The pools of some models, without their sizes."""


def _config(stack: str, page_size: int = 2, **fields: Any) -> ControllerConfig:
    """Each pool has 8 pages on each tier, unless a field of its name gives its two numbers."""

    def sized(spec: PoolSpec) -> PoolSpec:
        size, host_size = (
            pages * (1 if spec.kind == "mamba" else page_size) for pages in fields.pop(spec.name, (8, 8))
        )
        return spec if spec.indices_from_pool else _replace(spec, size=size, host_size=host_size)

    pools = tuple(map(sized, STACKS[stack]))
    return ControllerConfig(**{"page_size": page_size, "pools": pools, "layout": "page_first_direct", **fields})


A, B = list(range(101, 109)), list(range(201, 209))
"""Two prompts of four pages."""


def _stored(tokens: list[int], without: tuple[str, ...] = (), **state: Any) -> list[Call]:
    """Takes a prefix to the store, and then overwrites it on both tiers."""
    copied = [step(op.Compute(tokens), True, "d"), step(op.Write("d", [*without]), True, "h")]
    return [*copied, step(op.Store("h"), **state), step(op.Free("d")), step(op.Free("h"))]


def _fetched(tokens: list[int], **ids: list[int]) -> list[Call]:
    """Another prefix has taken the slots that this one had."""
    found = [step(op.Compute(B), True, "b"), step(op.Fetch(tokens), len(tokens) // 2, "h")]
    return [*found, step(op.Load("h"), True, "d"), step(op.Read("d"), ids)]


def _stories() -> Iterator[Case]:
    def story(name: str, stack: str, *steps: Step, level: Any = "standard", **sizes: Any) -> Case:
        return Examples(CONTROLLER, _config(stack, **sizes)).story(name, *steps, level=level)

    both = "window-and-states"
    steps = [*_stored(A, stored={KV: 4, SWA: 2, MAMBA: 1}), *_fetched(A, kv=A, swa=A[4:], mamba=[108])]
    yield story("a-window-and-a-state-go-to-storage-and-back", both, *steps, level="smoke")
    steps = [*_stored(A[:2], stored={KV: 1, SWA: 1, "draft_swa": 1}), step(op.LookUp(A), 1)]
    yield story("a-prefix-is-shorter-than-its-window", "window", *steps, *_fetched(A[:2], kv=A[:2], swa=A[:2]))
    steps = [*_stored(A[:4]), *_stored(A, without=(MAMBA,)), step(op.LookUp(A), 2), step(op.LookUp(A[:2]), 0)]
    yield story("a-hit-ends-at-a-stored-state", "states", *steps, *_fetched(A[:4], kv=A[:4], mamba=[104]))
    steps = [*_stored(A[:4]), *_stored(A), step(op.Drop(A[:6], "draft_swa")), step(op.LookUp(A), 2)]
    yield story(
        "a-gap-in-the-window-shortens-the-hit", "window", *steps, step(op.Drop(A[:2], SWA)), step(op.LookUp(A), 0)
    )
    steps = [*_stored(A[:2]), *_stored(A[:6], without=(SWA,)), *_stored(A, without=(MAMBA,)), step(op.LookUp(A), 1)]
    yield story("a-hit-needs-its-window-and-its-state-at-one-length", both, *steps)
    steps = [*_stored(A), step(op.LookUp(A), 4), step(op.Drop(A, MAMBA, torn=True))]
    free = {KV: 16, SWA: 16, MAMBA: 8}
    yield story("a-state-is-lost-after-the-lookup", both, *steps, step(op.Fetch(A), 0, "h", host_available=free))

    steps = [step(op.Compute(A), True, "d"), step(op.Write("d"), True, "h")]
    room = {KV: 8, SWA: 12, MAMBA: 0}
    refused = step(op.Write("d"), False, "more", host_available=room), step(op.Write("d", [MAMBA]), True, "more")
    yield story("the-host-has-no-room-for-a-state", both, *steps, *refused, mamba=(8, 1))
    refused = step(op.Load("h"), False, "more", device_available=room), step(op.Load("h", [KV, MAMBA]), True, "more")
    alone = step(op.Read("more"), {SWA: A[4:]})
    yield story("the-device-has-no-room-for-a-state", both, *steps, *refused, alone, mamba=(1, 8))
    room = {KV: 8, SWA: 2}
    refused = (
        step(op.Write("d"), False, "h2", host_available=room),
        step(op.Load("h"), False, "d2", device_available=room),
    )
    yield story("neither-tier-has-room-for-a-window", "window", *steps, *refused, swa=(3, 3))


def _illegal() -> Iterator[Case]:
    one, two = ["a" * 64], ["a" * 64, "b" * 64]
    wrong: dict[str, list[Operation | Step]] = {
        "slots": [
            *(op.Misuse(method, {"draft_swa": [2, 3]}) for method in ("write", "load")),
            *(op.Misuse("write", {KV: [2, 3], SWA: slots}) for slots in ([2], [3, 4], [2, 3, 2, 3], [0, 1], [18, 19])),
            *(op.Misuse("load", {KV: [0, 1], SWA: slots}) for slots in ([0], [1, 0], [16, 17], [-2, -1])),
        ],
        "keys": [
            *(op.Misuse("write_storage", {KV: [0, 1]}, keys) for keys in ([], two, ["key"])),
            op.Misuse("write_storage", {KV: [0, 1], SWA: [0, 1, 2, 3]}, one),
            *(op.Misuse("read_storage", {KV: [0, 1, 2, 3], **window}, two) for window in ({}, {SWA: [0, 1]})),
        ],
    }
    return Examples(CONTROLLER, _config("window")).each_illegal(wrong)


@dataclass
class _Holdings:
    names: "itertools.count[int]" = field(default_factory=itertools.count)
    on_device: list[str] = field(default_factory=list)
    on_host: list[str] = field(default_factory=list)

    def new_name(self) -> str:
        return f"p{next(self.names)}"


class _OnPrompt(Move, frozen=True):
    prompt: int
    pages: int

    def tokens(self, session: Session) -> list[int]:
        """All prompts share their first page."""
        page = session.config.page_size
        return [1 + at + (at >= page) * (self.prompt << 20) for at in range(max(self.pages, 1) * page)]


class Compute(_OnPrompt, frozen=True):
    def play(self, session: Session) -> None:
        held = session.memory(_Holdings)
        if session.call(op.Compute(self.tokens(session)), name := held.new_name()):
            held.on_device.append(name)


class Fetch(_OnPrompt, frozen=True):
    """Reads what a lookup has found. With `blindly`, it reads the whole prompt, as if pages had been lost since."""

    blindly: bool = False

    def play(self, session: Session) -> None:
        held, tokens = session.memory(_Holdings), self.tokens(session)
        if not self.blindly:
            tokens = tokens[: (session.call(op.LookUp(tokens)) or 0) * session.config.page_size]
        if tokens and session.call(op.Fetch(tokens), name := held.new_name()):
            held.on_host.append(name)


class Lose(_OnPrompt, frozen=True):
    pool: str = KV
    torn: bool = False

    def play(self, session: Session) -> None:
        session.call(op.Drop(self.tokens(session), self.pool, self.torn))


class _OnHeld(Move, frozen=True):
    which: int = -1
    without: list[str] = []  # noqa: RUF012


class Offload(_OnHeld, frozen=True):
    """Copies a prefix to the host and on to the store. If that worked, it frees the device's copy."""

    def play(self, session: Session) -> None:
        held = session.memory(_Holdings)
        if held.on_device:
            source = held.on_device[self.which % len(held.on_device)]
            if session.call(op.Write(source, [each for each in self.without if each != KV]), name := held.new_name()):
                held.on_host.append(name)
                session.call(op.Store(name))
                session.call(op.Free(source))
                held.on_device.remove(source)


class Reload(_OnHeld, frozen=True):
    """Loads a prefix. Without its KV, nothing more can be done with it, so it is freed again."""

    def play(self, session: Session) -> None:
        held = session.memory(_Holdings)
        if names := held.on_host:
            if not session.call(op.Load(names[self.which % len(names)], self.without), name := held.new_name()):
                return
            if KV in self.without:
                session.call(op.Free(name))
            else:
                held.on_device.append(name)


class Release(Move, frozen=True):
    """Frees the oldest prefix, or every one."""

    on_device: bool = False
    on_host: bool = False
    every: bool = False

    def play(self, session: Session) -> None:
        held = session.memory(_Holdings)
        for names in [held.on_device] * self.on_device + [held.on_host] * self.on_host:
            for _ in names[: None if self.every else 1]:
                session.call(op.Free(names.pop(0)))


_DRAIN = Release(True, True, True)


class Restart(Move, frozen=True):
    def play(self, session: Session) -> None:
        _DRAIN.play(session)
        session.call(op.ClearStorage())


def _draw(component: Component, random: Random, length: int, stack: str, **fields: Any) -> Scenario:
    with_slots = [spec.name for spec in STACKS[stack] if spec.indices_from_pool is None]
    sizes: dict[str, Any] = {
        name: tuple(random.randint(*(6, 12) if name == KV else (2, 5)) for _ in "dh") for name in with_slots
    }
    config = _config(stack, **sizes | fields)
    pools = [entry.name for entry in config.pool_entries()]

    def prompt() -> tuple[int, int]:
        return random.randrange(2), random.randint(1, 4)

    def held() -> tuple[int, list[str]]:
        return random.randrange(4), random.sample(with_slots, random.random() < 0.25)

    weights: Weights = {
        lambda: Compute(*prompt()): 4,
        lambda: Offload(*held()): 4,
        lambda: Reload(*held()): 3,
        lambda: Fetch(*prompt(), blindly=random.random() < 0.3): 4,
        lambda: Lose(*prompt(), random.choice(pools), random.random() < 0.3): 2,
        lambda: Release(on_device=True): 2,
        lambda: Release(on_host=True): 4,
    }
    trip = [Compute(0, 3), Offload(), _DRAIN, Fetch(0, 4), Reload()]
    return Scenario(component, config, [*trip, *weighted(random, weights, length), _DRAIN])


def _draw_large(component: Component, random: Random, length: int, page_size: int) -> Scenario:
    """A long prompt has the KV's low device slots when the next is computed, so that one's lie past those."""
    pages = SLOT_16 // page_size
    config = _config("states", page_size, kv=(pages + 4, 4))
    narrow = _replace(config.pools[0], head_dim=2)
    steps = [Compute(1, pages), Compute(0, 2), Release(on_device=True), Offload(), Reload()]
    return Scenario(component, _replace(config, pools=(narrow, *config.pools[1:])), steps)


def _space(component: Component, **fields: Any) -> Space:
    """Each tier has room for the KV of two prefixes, and for one state."""
    config = _config("window-and-states", kv=(4, 4), swa=(3, 3), mamba=(1, 1), **fields)
    steps = [Restart(), Compute(0, 2), Offload(), Offload(without=[MAMBA]), Reload(), Fetch(0, 2), Lose(0, 1, SWA)]
    return Space(component, config, [*steps, Release(on_host=True)], state=_state, closing=[_DRAIN])


def _state(session: Session) -> Hashable:
    counts = (tuple(sorted(session.state[name].items())) for name in ("device_available", "host_available", "stored"))
    held = session.memory(_Holdings)
    return *counts, len(held.on_device), len(held.on_host)


_long = partial(Variant, "deep", 300)
_VARIANTS = {
    "convolutions-only": Variant("standard", 8, IndexForm("int32"), stack="convolutions-only", page_size=1),
    "side-states": Variant("standard", 0, IndexForm(stride=3), stack="side-states", page_size=2),
    "window-and-states": Variant("standard", 18, stack="window-and-states", page_size=2),
    **{f"{stack}-long": _long(stack=stack, page_size=64 if stack == "index-keys" else 4) for stack in STACKS},
    "page-first-long": _long(stack="window-and-states", page_size=1, layout="page_first"),
}
FAMILY = Family(
    [CONTROLLER],
    [_stories, _illegal],
    [
        Traffic(
            CONTROLLER,
            _draw,
            _VARIANTS,
            options=Options(0, {"stack": "window"}, page_size=(1, 4)),
        ),
        Traffic(CONTROLLER, _draw_large, {}, large=past_16_bits(0, page_size=256)),
    ],
    [Search(CONTROLLER, _space, Bounds(1, 0), Bounds(4, 5), {"one-state": {"page_size": 2}})],
)
