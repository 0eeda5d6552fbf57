"""This family's part of the catalog."""

from collections.abc import Iterator
from functools import partial
from random import Random
from typing import Any

import msgspec

from kvconform.conformance.caches import operations as base
from kvconform.conformance.tiers import host_stories, live, storage_stories, traffic
from kvconform.conformance.tiers import operations as op
from kvconform.conformance.tiers.components import TieredComponent
from kvconform.conformance.tiers.moves import Do
from kvconform.conformance.tiers.story_steps import A, B, evict, match, poll, put, run, with_storage
from kvconform.conformance.tiers.traffic import FIRST_RULES, small_config
from kvconform.contract.tiers.configs import TieredConfig
from kvconform.engine.component import Operation
from kvconform.engine.scenario import Call, Case, Level, Scenario

TIERED = TieredComponent([*op.ALL, *live.ALL])
COMPONENTS = [TIERED]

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
_LIVE: dict[str, tuple[Level, type[live.Stress | live.TwoRanks], int, TieredConfig]] = {
    "threads/write-through": ("standard", live.Stress, 100, small_config(prefetch_policy="wait_complete")),
    "threads/write-back": ("deep", live.Stress, 1000, small_config(write_policy="write_back", layer_num=4)),
    "threads/best-effort": ("deep", live.Stress, 1000, small_config(1, prefetch_policy="best_effort")),
    "threads/first-release": ("deep", live.Stress, 1000, small_config(host_blocks=24, **FIRST_RULES)),
    "ranks/two-processes": ("standard", live.TwoRanks, 60, small_config(layer_num=1)),
    "ranks/write-back": ("deep", live.TwoRanks, 400, small_config(write_policy="write_back")),
    "ranks/first-release": ("deep", live.TwoRanks, 400, small_config(host_blocks=24, **FIRST_RULES)),
}


def cases() -> Iterator[Case]:
    stories = host_stories.STORIES | storage_stories.STORIES | storage_stories.FIRST_RELEASE
    for name, (config, calls) in stories.items():
        yield Case.fixed(f"story/{name}", "smoke" if name in _SMOKE else "standard", Scenario(TIERED, config, calls))
    for name, level, fields in _ON_ASCEND:
        config, calls = stories[name]
        scenario = Scenario(TIERED, msgspec.structs.replace(config, **fields), calls, fill=0)
        yield Case.fixed(f"story/{name}-{fields['layout']}", level, scenario)
    yield from traffic.cases(TIERED)
    for name, (level, kind, count, config) in _LIVE.items():
        yield Case(f"{TIERED.name}/{name}", level, partial(_live, kind, count, config))
    skipped = Scenario(TIERED, small_config(), [Do(live.SkipCollective())])
    yield Case.fixed("ranks/skipped-collective", "standard", skipped)
    yield from _illegal()


def _live(kind: type[live.Stress | live.TwoRanks], count: int, config: TieredConfig, random: Random) -> Scenario:
    return Scenario(TIERED, config, [Do(kind(random.getrandbits(32), count))])


def _illegal() -> Iterator[Case]:
    on_host = [*put(A, 4), poll(), poll(), evict(12, 12), match(A, [], 12)]
    wrong: dict[str, tuple[list[Call], list[Operation]]] = {
        "negative-amount": (on_host, [op.EvictHost(-1), op.Evict(-1)]),
        "evicted-node": ([*on_host, Call(op.EvictHost(12))], [op.LoadBack("n"), op.Prefetch("r", "n", B)]),
        "anchor-of-another-namespace": (on_host, [op.Prefetch("r", "n", B, extra_key="b")]),
        "token-with-no-digest": (
            [*on_host, Call(base.Alloc(4))],
            [op.Insert([1, 2, 3, -1], run(4, 4)), op.Prefetch("r", "n", [*B, 1, 2, 3, 2**32])],
        ),
    }
    for name, (before, operations) in wrong.items():
        calls = [*before, *(Call(operation, illegal=True) for operation in operations)]
        yield Case.fixed(f"illegal/{name}", "standard", Scenario(TIERED, with_storage(debug=True), calls))
