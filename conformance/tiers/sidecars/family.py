"""The tiered cache with sidecars: its stories, and the traffic of `cache.tiered` with mishaps for single pools."""

import hashlib
import struct
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from random import Random
from typing import Any

import msgspec

from kvconform.conformance.caches import operations as base
from kvconform.conformance.kit import (
    SLOT_16,
    Bounds,
    Do,
    Examples,
    Family,
    Options,
    Search,
    Space,
    Traffic,
    Variant,
    past_16_bits,
)
from kvconform.conformance.tiers import moves, traffic
from kvconform.conformance.tiers import operations as op
from kvconform.conformance.tiers.sidecars.components import SIDECARS, Retract
from kvconform.conformance.tiers.sizes import only
from kvconform.conformance.tiers.story_steps import done, evict, fetch, match, poll, put, run, with_storage
from kvconform.contract.tiers.configs import POLICIES
from kvconform.contract.tiers.group import KV, PoolSpec
from kvconform.contract.tiers.sidecars import SidecarTieredConfig
from kvconform.engine.component import Component
from kvconform.engine.scenario import Call, Case, Move, Scenario, Session, Step

_draft = partial(PoolSpec, name="draft", indices_from_pool=KV)
_DSA: dict[str, Any] = {"kind": "dsa", "kv_lora_rank": 8}
_FNUZ = "float8_e4m3fnuz"
STACKS: dict[str, dict[str, Any]] = {
    "draft": {"sidecars": (_draft(),)},
    "deeper-draft": {"layer_num": 1, "sidecars": (_draft(kind="mla", dtype="bfloat16", layer_num=2, start_layer=4),)},
    "dsa": _DSA,
    "dsa-with-draft": _DSA | {"sidecars": (_draft(kind="dsa"),)},
    "dsa-skipping-layers": _DSA | {"layer_num": 3, "start_layer": 3, "skip_topk_layers": (False, True, False)},
    "dsa-packed": _DSA | {"packed": True, "dtype": "float8_e4m3fn", "kv_lora_rank": 512, "qk_rope_head_dim": 64},
    "mla-indexed": {"kind": "mla_indexed", "kv_lora_rank": 12, "index_head_dim": 6, "start_layer": 2},
    "mxfp8": {"kind": "scaled_mha", "kv_format": "mxfp8", "dtype": "bfloat16", "head_dim": 32, "layer_num": 1},
    "nvfp4-native": {"kind": "scaled_mha", "kv_format": "nvfp4_native", "dtype": "bfloat16", "head_dim": 64},
    "fp4-mla": {"kind": "scaled_mla", "kv_format": "fp4_mx_block16", "kv_lora_rank": 32, "qk_rope_head_dim": 16},
    "fnuz": _DSA | {"dtype": _FNUZ, "fp8_dtype": _FNUZ, "sidecars": (_draft(dtype="float8_e5m2fnuz"),)},
}
"""The config fields of some models. SGLang has its DSA pool only with pages of 64 slots."""


class _Story:
    """The steps of a story about one prompt of three pages, in pools of eight."""

    def __init__(self, stack: str, page: int = 4, **fields: Any) -> None:
        sizes = {"page_size": page, "size": 8 * page, "host_size": 8 * page, "prefetch_threshold": page}
        config = SidecarTieredConfig(**msgspec.structs.asdict(with_storage(**sizes)) | STACKS[stack] | fields)
        self.tell = partial(Examples(SIDECARS, config, fill=0).story, level="standard")
        self.page, self.tokens, self._num_pools = page, run(1001, 3 * page), len(config.pool_entries())

    def on_the_host(self) -> list[Call]:
        """The prompt is on the host and in the store. The caller takes its device slots, so a load gets others."""
        length, slots = len(self.tokens), run(self.page, len(self.tokens))
        stored = [*put(self.tokens, self.page), poll(), poll(storage_pages=3 * self._num_pools), evict(length, length)]
        return [*stored, Call(base.Alloc(length), slots)]

    def in_the_store(self) -> list[Call]:
        return [*self.on_the_host(), Call(op.EvictHost(3 * self.page), 3 * self.page, {"tree": []})]

    def lose(self, pool: str, number: int, torn: bool = False) -> Call:
        """The store loses one pool's part of the page of this number."""
        digest = b""
        for at in range(0, (number + 1) * self.page, self.page):
            digest = hashlib.sha256(digest + struct.pack(f"<{self.page}I", *self.tokens[at : at + self.page])).digest()
        return Call(op.StorageDrop(digest.hex(), torn, pool))

    def arrive(self, pages: int) -> list[Call]:
        """A prefetch that has been looked up brings so many pages, which leak nothing and load into new slots."""
        length = pages * self.page
        return [poll(), poll(), done(length), poll(host_available_size=8 * self.page - length), *self.load(pages)]

    def load(self, pages: int = 3, pool: str = KV) -> list[Call]:
        slots = run(4 * self.page, length := pages * self.page)
        loaded = [match(self.tokens, [], length), Call(op.LoadBack("n"), slots)]
        return [*loaded, Call(op.ReadKv(slots, pool=pool), self.tokens[:length])]


def _stories() -> Iterator[Case]:
    levels: dict[str, Any] = {"draft": "smoke"}
    levels |= dict.fromkeys(("dsa-with-draft", "dsa-skipping-layers", "mxfp8"), "standard")
    for stack in STACKS:
        story = _Story(stack, 64 if stack.startswith("dsa") else 4)
        steps = [*story.in_the_store(), *fetch(story.tokens), *story.arrive(3)]
        yield story.tell(f"{stack}-goes-to-storage-and-back", *steps, level=levels.get(stack, "deep"))

    story = _Story("draft", 8, layer_num=1)
    steps = [*story.in_the_store(), story.lose("draft", 2), *fetch(story.tokens), *story.arrive(2)]
    yield story.tell("a-hit-ends-where-the-draft-is-missing", *steps)
    steps = [*story.in_the_store(), story.lose("draft", 0), *fetch(story.tokens), poll(), done(0, tree=[])]
    yield story.tell("pages-stored-without-their-draft-are-no-hit", *steps)
    story = _Story("dsa", 64, layer_num=1)
    steps = [*story.in_the_store(), *fetch(story.tokens), story.lose("indexer", 1), *story.arrive(1)]
    yield story.tell("index-keys-are-lost-after-the-lookup", *steps)
    steps = [*story.in_the_store(), story.lose("indexer", 2, torn=True), *fetch(story.tokens), *story.arrive(2)]
    yield story.tell("torn-index-keys-are-a-miss", *steps, level="deep")

    for stack, pool in (("deeper-draft", "draft"), ("dsa", "indexer")):
        story = _Story(stack)
        steps = [*story.on_the_host(), Call(op.Hold(["loads"])), *story.load(pool=pool)]
        yield story.tell(f"the-{pool}s-getter-waits-for-its-load", *steps)

    story, tokens = _Story("draft", host_size=8), run(101, 9)
    steps = [Call(base.Alloc(24), run(4, 24)), Call(Retract(tokens[:6], run(4, 6), run(16, 6)), tokens[:6])]
    steps += [Call(Retract(tokens, run(4, 9), run(16, 9)), None, {"host_available_size": 8})]
    yield story.tell("a-retracted-request-keeps-its-draft", *steps)
    yield _Story("dsa", host_size=8, layer_num=1).tell("a-retracted-request-keeps-its-index-keys", *steps)


class RetractOne(Move, frozen=True):
    """Takes two rows of so many tokens, if there is room, and moves a request from one to the other."""

    length: int

    def play(self, session: Session) -> None:
        length, page = max(self.length, 1), session.config.page_size
        whole = length + -length % page
        if (taken := session.call(base.Alloc(2 * whole))) is not None:
            slots = taken.tensor.tolist()
            session.call(Retract(run(length, length), slots[:length], slots[whole : whole + length]))
            session.call(base.Free(slots))


def _fields(stack: str, **fields: Any) -> dict[str, Any]:
    return {"config_type": SidecarTieredConfig, **fields, **STACKS[stack]}


def _draw(component: Component, random: Random, length: int, stack: str, **fields: Any) -> Scenario:
    config = traffic.small_config(**_fields(stack, **fields))
    prompts, pools = traffic.Prompts(random, config), [entry.name for entry in config.pool_entries()]
    weights = prompts.calls() | prompts.mishaps() | {moves.Restart: 0.1}
    weights[lambda: moves.LosePage(random.randrange(99), random.random() < 0.3, random.choice(pools))] = 3
    if config.page_size < 64:  # SGLang, which needs that size for DSA, retracts no DSA stack to the host.
        weights[lambda: RetractOne(random.randint(1, 2 * config.page_size + 1))] = 2
    drawn: list[Step] = [
        msgspec.structs.replace(move, pool=random.choice(pools)) if isinstance(move, moves.Serve) else move
        for move in prompts.draw(weights, length)
    ]
    if length < 10:  # A short scenario has no room for chance, so one prompt makes the whole trip.
        path = prompts.prompts[0][0][:3]
        trip = [*[moves.Serve(path)] * 3, Do(op.Evict(config.size)), moves.Drain(), moves.Fetch(path, polls=3)]
        return Scenario(component, config, [*trip, moves.Serve(path, layers_read=9), *drawn], random.getrandbits(16))
    return Scenario(component, config, [*prompts.opening(), *drawn, moves.Drain()], random.getrandbits(16))


def _draw_large(component: Component, random: Random, length: int, page_size: int, on_host: bool = False) -> Scenario:
    """The caller takes the device's low slots. With `on_host`, a locked prompt takes those of both tiers."""
    fields: dict[str, Any] = _fields("mla-indexed") | {"kv_lora_rank": 2, "qk_rope_head_dim": 1, "index_head_dim": 1}
    if on_host:
        return traffic.draw_large(component, random, length, page_size, **fields)
    sizes: dict[str, Any] = {"size": SLOT_16 + 4 * max(page_size, 4), "storage": False, "layer_num": 1}
    config, serve = traffic.small_config(**fields | sizes, page_size=page_size), moves.Serve([0, 1, 2], layers_read=1)
    return Scenario(component, config, [Do(base.Alloc(SLOT_16)), serve, Do(op.CheckEvents()), Do(op.Evict(1)), serve])


def _space(component: Component, lossy: bool = False, **fields: Any) -> Space:
    """One prompt starts in storage alone. Jobs end at once, as the search of `cache.tiered` covers their races."""
    space, path = traffic.space(component, **_fields("draft", **fields)), [0, 0, 0]
    steps = [moves.Restart(), moves.Serve(path), moves.Fetch(path, polls=2)]
    steps += [moves.LosePage(0, pool="draft"), Do(op.Evict(1)), Do(op.EvictHost(1))] if lossy else []
    stored = [moves.Serve(path), *map(Do, (op.CheckEvents(), op.CheckEvents(), op.Evict(1), op.EvictHost(1)))]
    return replace(space, steps=steps, opening=stored, closing=())


_long = partial(Variant, "deep", 200)
_VARIANTS = {
    "draft": Variant("standard", 9, stack="draft", page_size=4, layer_num=1),
    **{f"{stack}-long": _long(stack=stack, page_size=4) for stack in STACKS},
    "dsa-pages-of-64": _long(stack="dsa-with-draft", page_size=64, write_policy="write_back"),
    "draft-single-slots": _long(stack="draft", page_size=1, is_eagle=True, prefetch_policy="best_effort"),
    "draft-page-head": _long(stack="deeper-draft", page_size=2, layout="page_head", separate_namespaces=True),
    "first-release": _long(stack="dsa", page_size=4, host_blocks=24, **traffic.FIRST_RULES),
}
_LARGE = past_16_bits(0, page_size=16) | past_16_bits(0, "on-the-host", "deep", page_size=256, on_host=True)
_CHOICES = only(SidecarTieredConfig, write_policy=POLICIES["write_policy"][::2], layout=("page_first_direct",))
FAMILY = Family(
    [SIDECARS],
    [_stories],
    [
        Traffic(
            SIDECARS,
            _draw,
            _VARIANTS,
            options=Options(1, {"stack": "draft", "page_size": 4, "layer_num": 1}, **_CHOICES | {"storage": (True,)}),
        ),
        Traffic(SIDECARS, _draw_large, {}, large=_LARGE),
    ],
    [
        Search(
            SIDECARS,
            _space,
            Bounds(1, 0),
            Bounds(3, 3),
            {"draft": {"page_size": 4}, "lost-pages": {"page_size": 4, "lossy": True}},
        )
    ],
)
