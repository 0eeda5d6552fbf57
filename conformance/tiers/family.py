"""The tiered cache: which of its stories run when, its illegal calls, and the configs of its traffic."""

from collections.abc import Iterator
from functools import partial
from random import Random
from typing import Any

from kvconform.conformance.caches import operations as base
from kvconform.conformance.kit import Bounds, Do, Examples, Family, Options, Search, Traffic, Variant, past_16_bits
from kvconform.conformance.pools.host.layout import STORED_AXES
from kvconform.conformance.tiers import host_stories, live, storage_stories, traffic
from kvconform.conformance.tiers import operations as op
from kvconform.conformance.tiers.components import TieredComponent
from kvconform.conformance.tiers.story_steps import A, B, evict, match, poll, put, run, with_storage
from kvconform.conformance.tiers.traffic import FIRST_RULES, small_config
from kvconform.contract.tiers.configs import OPTIONS, POLICIES
from kvconform.engine.component import Component, Operation
from kvconform.engine.scenario import Call, Case, Level, Scenario, Step

TIERED = TieredComponent([*op.ALL, *live.ALL])

_SMOKE = {
    "a-prefix-goes-to-storage-and-back",
    "a-load-in-flight-keeps-its-host-pages",
    "a-getter-waits-for-its-own-layer",
    "a-rank-with-less-room-decides",
    "a-partial-acknowledgement-splits-the-node",
}
_ASCEND_MHA: dict[str, Any] = {"layout": "page_first_direct"}
_ASCEND_MLA: dict[str, Any] = {"layout": "page_first_kv_split", "kv_lora_rank": 12, "qk_rope_head_dim": 4}
_ON_ASCEND: list[tuple[str, Level, dict[str, Any]]] = [
    ("a-prefix-goes-to-the-host-and-back", "smoke", _ASCEND_MLA),
    ("a-prefix-goes-to-storage-and-back", "smoke", _ASCEND_MHA),
    ("a-host-only-node-takes-an-inserts-slots", "standard", _ASCEND_MHA),
    ("a-lock-takes-the-device-part", "standard", _ASCEND_MHA),
    ("write-back-spares-the-next-victims-copy", "standard", _ASCEND_MLA),
    ("a-page-is-lost-after-the-lookup", "standard", _ASCEND_MHA),
    ("best-effort-keeps-what-is-completed", "standard", _ASCEND_MHA),
]
"""Stories that are told again in one of the two host layouts that SGLang has on Ascend."""
_MLA: dict[str, Any] = {"kv_lora_rank": 12, "qk_rope_head_dim": 4, "dtype": "float8_e4m3fn"}
_short, _long = partial(Variant, "standard", 90, page_size=4), partial(Variant, "deep", 300, page_size=4)
_VARIANTS = {
    "write-through": _short(layout="page_first", v_head_dim=4, head_num=2, start_layer=3),
    "selective": _short(
        page_size=1, write_policy="write_through_selective", prefetch_policy="best_effort", eviction_policy="lfu"
    ),
    "write-back": _short(
        write_policy="write_back", prefetch_policy="wait_complete", eviction_policy="priority", **_MLA
    ),
    "write-back-small-host": _short(page_size=2, host_blocks=7, write_policy="write_back", is_eagle=True, layer_num=1),
    "first-release": _short(host_blocks=24, **FIRST_RULES, separate_namespaces=True, layer_num=1),
    "no-storage": _long(
        page_size=16, host_blocks=8, storage=False, layout="page_head", need_sort=True, dtype="float32"
    ),
    "split-mla": _long(page_size=64, layout="page_first_kv_split", layer_num=3, **_MLA),
    "page-first-direct": _long(layout="page_first_direct", dtype="bfloat16"),
    **{f"any-config-{number}": Variant("deep", 300, any_config=True) for number in range(16)},
}
_THREADS = {
    "write-through": Variant("standard", 100, page_size=4, prefetch_policy="wait_complete"),
    "write-back": Variant("deep", 1000, page_size=4, write_policy="write_back", layer_num=4),
    "best-effort": Variant("deep", 1000, page_size=1, prefetch_policy="best_effort"),
    "first-release": Variant("deep", 1000, page_size=4, host_blocks=24, **FIRST_RULES),
}
_RANKS = {
    "two-processes": Variant("standard", 60, page_size=4, layer_num=1),
    "write-back": Variant("deep", 400, page_size=4, write_policy="write_back"),
    "first-release": Variant("deep", 400, page_size=4, host_blocks=24, **FIRST_RULES),
}


def _stories() -> Iterator[Case]:
    stories = host_stories.STORIES | storage_stories.STORIES | storage_stories.FIRST_RELEASE
    for name, (config, calls) in stories.items():
        yield Examples(TIERED, config).story(name, *calls, level="smoke" if name in _SMOKE else "standard")
    for name, level, fields in _ON_ASCEND:
        config, calls = stories[name]
        yield Examples(TIERED, config, fill=0).story(f"{name}-{fields['layout']}", *calls, level=level, **fields)
    yield from _failures()
    yield Examples(TIERED, small_config()).case("ranks/skipped-collective", "standard", [Do(live.SkipCollective())])


def _failures() -> Iterator[Case]:
    """A load has a job for each of its two layers. Its entry must not be judged by the last one alone."""
    examples, on_host = Examples(TIERED, with_storage()), [*put(A, 4), poll(), poll(), evict(12, 12), match(A, [], 12)]
    for layer in (0, 1):
        failed = Call(op.FailJob("loads", layer), {"getter": True, "poll": True})
        steps = [*on_host, Call(op.Hold(["loads"])), Call(op.LoadBack("n"), run(4, 12)), failed]
        yield examples.story(f"a-load-fails-in-layer-{layer}", *steps, level="standard")
    steps = [Call(op.Hold(["writes"])), *put(A, 4), Call(op.FailJob("writes"), {"poll": True})]
    yield examples.story("a-write-fails", *steps, level="standard")


def _live(
    kind: type[live.Stress | live.TwoRanks], component: Component, random: Random, length: int, **fields: Any
) -> Scenario:
    return Scenario(component, small_config(**fields), [Do(kind(random.getrandbits(32), length))])


def _illegal() -> Iterator[Case]:
    on_host = [*put(A, 4), poll(), poll(), evict(12, 12), match(A, [], 12)]
    wrong: dict[str, list[Operation | Step]] = {
        "negative-amount": [op.EvictHost(-1), op.Evict(-1)],
        "evicted-node": [Call(op.EvictHost(12)), op.LoadBack("n"), op.Prefetch("r", "n", B)],
        "anchor-of-another-namespace": [op.Prefetch("r", "n", B, extra_key="b")],
        "token-with-no-digest": [
            Call(base.Alloc(4)),
            *(op.Insert([1, 2, 3, -1], run(4, 4)), op.Prefetch("r", "n", [*B, 1, 2, 3, 2**32])),
        ],
    }
    return Examples(TIERED, with_storage(), on_host).each_illegal(wrong)


_USUAL = Variant("standard", 30, page_size=4, layout="page_first_direct", layer_num=1)
_OPTIONS = Options(
    10, {"layer_num": 1}, page_size=(1, 4), layout=(*STORED_AXES,), kv_lora_rank=(None, 12), **POLICIES | OPTIONS
)
FAMILY = Family(
    [TIERED],
    [_stories, _illegal],
    [
        Traffic(TIERED, traffic.draw, _VARIANTS, _USUAL, options=_OPTIONS),
        Traffic(TIERED, traffic.draw_large, {}, large=past_16_bits(0, page_size=256)),
        Traffic(TIERED, partial(_live, live.Stress), _THREADS, kind="threads"),
        Traffic(TIERED, partial(_live, live.TwoRanks), _RANKS, kind="ranks"),
    ],
    [
        Search(
            TIERED,
            traffic.space,
            Bounds(2, 1),
            Bounds(3, 4),
            {
                policy.replace("_", "-"): {"page_size": 4, "write_policy": policy}
                for policy in ("write_through", "write_back")
            },
        )
    ],
)
