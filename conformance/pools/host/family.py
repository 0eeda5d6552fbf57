"""The host pools. As a tiered cache does, their traffic backs up, swaps pages, loads layer by layer, and frees."""

from collections.abc import Callable, Iterator
from functools import partial
from random import Random
from typing import Any, get_args

from kvconform.conformance.kit import Do, Examples, Family, Options, Traffic, Variant, past_16_bits, past_32_bits
from kvconform.conformance.pools import moves as pool_moves
from kvconform.conformance.pools.host import layout, stories
from kvconform.conformance.pools.host import operations as op
from kvconform.conformance.pools.host.components import HOST_MHA, HOST_MLA
from kvconform.contract.configs import DTYPE_NAMES
from kvconform.contract.pools.host import MhaLayout, MlaLayout
from kvconform.engine.component import Component
from kvconform.engine.context import IndexForm
from kvconform.engine.scenario import Call, Case, Move, Scenario, Session
from kvconform.engine.tensors import TensorRecord, pattern


class _Held(list[list[int]]):
    """The host slots of each node that is backed up."""


def _device_slots(config: Any, pages: list[int]) -> list[int]:
    """Page numbers wrap around, and repeats are left out."""
    distinct = dict.fromkeys(page % (config.size // config.page_size) + 1 for page in pages)
    return [page * config.page_size + offset for page in distinct for offset in range(config.page_size)]


class Offload(Move, frozen=True):
    pages: list[int]

    def play(self, session: Session) -> None:
        device = _device_slots(session.config, self.pages)
        if (host := session.call(op.Alloc(len(device)))) is not None:
            session.call(op.Backup(host.tensor.tolist(), device))
            session.memory(_Held).append(host.tensor.tolist())


class Reload(Move, frozen=True):
    node: int
    last_page: int

    def play(self, session: Session) -> None:
        if held := session.memory(_Held):
            config, host = session.config, held[self.node % len(held)]
            device = _device_slots(config, [self.last_page - at for at in range(len(host) // config.page_size)])
            for layer in range(config.layer_num):
                session.call(op.Load(host, device, layer))


class Release(Move, frozen=True):
    node: int

    def play(self, session: Session) -> None:
        if held := session.memory(_Held):
            session.call(op.Free(held.pop(self.node % len(held))))


class Swap(Move, frozen=True):
    """Takes one page out as storage would, and puts another in."""

    source: int
    target: int

    def play(self, session: Session) -> None:
        page_size, size = session.config.page_size, layout.num_slots(session.config)
        page = session.call(op.GetPage(self.source * page_size % size)).tensor
        fetched = pattern(f"page {self.source}", page.dtype, (len(page),))
        session.call(op.SetPage(self.target * page_size % size, TensorRecord.of(fetched)))


class Scatter(Move, frozen=True):
    """Single slots in any order, as sparse attention moves them. Device slot 0 is padding in the load."""

    pairs: list[tuple[int, int]]
    layer: int = 0

    def play(self, session: Session) -> None:
        config = session.config
        size, device_size = layout.num_slots(config), config.size + config.page_size
        to_host = {host % size: device % (device_size - 1) + 1 for host, device in self.pairs}
        session.call(op.Backup(list(to_host), list(to_host.values())))
        to_device = {device % device_size: (host + 1) % size for host, device in self.pairs}
        session.call(op.Load(list(to_device.values()), list(to_device), self.layer % config.layer_num))


class Drain(Move, frozen=True):
    """Shows the order of the free slots."""

    def play(self, session: Session) -> None:
        session.call(op.Alloc(session.state["available_size"]))
        session.call(op.Alloc(session.config.page_size))


def _config(component: Component, random: Random, page_size: int, **fields: Any) -> Any:
    drawn: dict[str, Any] = {
        "size": page_size * random.randint(4, 7),
        "page_size": page_size,
        "layer_num": random.randint(2, 3),
        "start_layer": random.choice([0, 5]),
        "host_to_device_ratio": random.choice([1.0, 1.3, 2.0]),
    }
    first, second = random.choice([3, 8, 24, 80]), random.choice([1, 8, 20])
    if component is HOST_MLA:
        drawn |= {"kv_lora_rank": first, "qk_rope_head_dim": second}
    else:
        drawn |= {"head_num": random.randint(2, 3), "head_dim": first}
    return component.config_type(**drawn | fields)


def _draw(component: Component, random: Random, rounds: int, **fields: Any) -> Scenario:
    def number() -> int:
        return random.randrange(1000)

    def offload() -> Move:
        return Offload([number() for _ in range(random.choice([1, 2, 3, 5]))])

    kinds: list[Callable[[], Move]] = [
        *(offload, offload),
        *(lambda: Reload(number(), number()), lambda: Release(number()), lambda: Swap(number(), number())),
    ]
    drawn = [make() for _ in range(rounds) for make in random.sample(kinds, len(kinds))]
    return Scenario(component, _config(component, random, **fields), [offload(), *drawn, Drain()], number())


def _at_the_end(component: Component, random: Random, _: int, size: int, host_size: int, **fields: Any) -> Scenario:
    """Only the last pages of the host are free, and the last pages of the device move to them and back."""
    config = _config(component, random, size=size, host_size=host_size, **fields)
    steps = [Do(op.Alloc(host_size - 4 * config.page_size)), Offload([-1, -3]), Swap(-3, -1), Reload(0, -2), Release(0)]
    return Scenario(component, config, [*steps, Offload([-2, -4, -1]), Reload(0, -1), Drain()], fill=0)


def _large(component: Component, layouts: tuple[str, ...]) -> dict[str, Variant]:
    """A huge pool on each side in turn keeps the memory of a run under 10 GiB."""
    wide, rest = ("kv_lora_rank", {"qk_rope_head_dim": 2}) if component is HOST_MLA else ("head_dim", {"head_num": 1})
    made: dict[str, Variant] = {}
    for order in layouts:
        fields: dict[str, Any] = {"page_size": 16, "dtype": "bfloat16", "layer_num": 1, "layout": order, **rest}
        made |= past_16_bits(0, order, size=pool_moves.LARGE, host_size=pool_moves.LARGE, **fields | {wide: 2})
        fields |= {wide: 2048} | ({"v_head_dim": 2} if component is HOST_MHA else {})
        made |= past_32_bits(0, f"{order}-host", size=1024, host_size=pool_moves.HUGE, **fields)
        made |= past_32_bits(0, f"{order}-device", size=pool_moves.HUGE, host_size=1024, **fields)
    return made


def _single_slots(component: Component, random: Random, length: int, **fields: Any) -> Scenario:
    pairs = [(-1, 0), (0, -1), *((random.randrange(99), random.randrange(99)) for _ in range(length))]
    return Scenario(component, _config(component, random, **fields), [Scatter(pairs, 1)], fill=0)


def _sweeps() -> Iterator[Case]:
    """Sizes around a kernel's tile edges, and K and V of different widths."""
    common = {"dtype": "bfloat16", "layer_num": 2, "layout": "page_first"}
    mha, mla = Examples(HOST_MHA, common, fill=0), Examples(HOST_MLA, common, fill=0)
    counts = (0, 1, 2, 127, 128, 129, 257)
    steps = [each for count in counts for each in (Offload([*range(count)]), Reload(0, 7), Release(0))]
    yield mha.sweep("batch-sizes", *steps, size=272, page_size=1, head_num=2, head_dim=9, host_to_device_ratio=1)
    steps = [Offload([1, 0]), Reload(0, 0)]
    yield mha.sweep("narrower-v", *steps, size=4, page_size=2, head_num=5, head_dim=205, v_head_dim=128)
    yield mla.sweep("model-rows", *steps, level="deep", size=128, page_size=64, kv_lora_rank=512, qk_rope_head_dim=64)
    split = mla.but(config=common | {"layout": "page_first_kv_split", "page_size": 4})
    for latent, rope in ((6, 2), (5, 3)):  # The whole row is a number of 8-byte words, and its parts are not.
        yield split.sweep(f"parts-of-{latent}-and-{rope}", *steps, size=12, kv_lora_rank=latent, qk_rope_head_dim=rope)
    # This case has Ascend's MLA layout and no flat page, which SGLang does not have for it.
    moves = [Offload([4, 0, 2]), Offload([1, 5]), Reload(0, 3), Release(0), Offload([3, 2]), Reload(0, 1), Reload(1, 5)]
    loads = [Call(op.Load([8, 9, 10, 11, 0, 1, 2, 3], [*range(4, 12)], layer)) for layer in (1, 0, 2)]
    shape: dict[str, Any] = {"size": 24, "layer_num": 3, "start_layer": 5, "kv_lora_rank": 8, "qk_rope_head_dim": 4}
    name = "page_first_kv_split-transfers"
    yield split.sweep(name, *loads, *moves, Drain(), level="smoke", host_to_device_ratio=1, **shape)


def _traffic(component: Component, layouts: tuple[str, ...]) -> Iterator[Traffic]:
    variants, single = {}, {}
    for order in layouts:
        variant = partial(Variant, layout=order)
        variants[f"{order}-bfloat16-page4"] = variant("smoke", 1, dtype="bfloat16", page_size=4)
        variants[f"{order}-float8_e4m3fn-page1"] = variant("standard", 3, dtype="float8_e4m3fn", page_size=1)
        strided = IndexForm("int32", stride=2)
        variants[f"{order}-strided-int32-slots"] = variant("standard", 1, strided, dtype="float32", page_size=16)
        for dtype, page_size in zip(DTYPE_NAMES, (1, 2, 16, 64, 4), strict=True):
            variants[f"{order}-{dtype}-page{page_size}-long"] = variant("deep", 12, dtype=dtype, page_size=page_size)
        if order in ("layer_first", "page_first", "page_head"):  # SGLang moves the others by whole pages only.
            single[f"{order}-single-slots"] = variant("standard", 11, dtype="float16", page_size=4)
    yield Traffic(
        component, _draw, variants, variants["page_first_direct-bfloat16-page4"], options=Options(1, page_size=(1, 4))
    )
    yield Traffic(component, _at_the_end, {}, large=_large(component, layouts))
    yield Traffic(component, _single_slots, single, kind="sweep")


FAMILY = Family(
    [HOST_MHA, HOST_MLA],
    [stories.cases, stories.illegal, _sweeps],
    [*_traffic(HOST_MHA, get_args(MhaLayout)), *_traffic(HOST_MLA, get_args(MlaLayout))],
)
