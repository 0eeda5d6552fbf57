"""The block-scaled pools. Their traffic writes, reads, moves and copies rows in a pool that is full of a pattern."""

from collections.abc import Iterator
from random import Random
from typing import Any

from kvconform.conformance.kit import SLOT_16, Family, Options, Traffic, Variant, past_16_bits, past_32_bits
from kvconform.conformance.pools import moves as pool_moves
from kvconform.conformance.pools.scaled import moves, stories, sweeps
from kvconform.conformance.pools.scaled.components import MHA, MLA
from kvconform.engine.component import Component
from kvconform.engine.scenario import Move, Scenario

_GLOBAL_SCALES = (0.25, 0.75, 2.0)


def _draw_round(random: Random, num_slots: int) -> list[Move]:
    """Draws two writes, reads, a move, and a copy to the CPU and back. The second write has NaNs and padding.

    Three slots of the move form a cycle. In a large pool, no read dequantizes a whole layer.
    """
    used = pool_moves.used_slots(num_slots)[1:]

    def slots(*counts: int) -> list[int]:
        return random.sample(used, min(random.choice(counts), len(used)))

    def store(targets: list[int], is_first: bool) -> Move:
        scales = (None, None) if is_first else random.sample(_GLOBAL_SCALES, 2)
        return moves.Store(
            random.sample(targets, len(targets)),
            *(random.randrange(8), random.randrange(1000), scales[0], scales[1], random.random() < 0.5),
            memory=random.choice(["contiguous", "fused"]),
            override=random.random() < 0.3,
            other_form=is_first == form,
            poisoned=not is_first,
        )

    form, moved = random.random() < 0.5, slots(5, 7, 13)
    pairs = [*zip(moved[:3], [*moved[1:3], moved[0]], strict=True), *zip(moved[3::2], moved[4::2], strict=True)]
    return [
        store([*slots(1, 5, 17), used[-1]], True),
        pool_moves.Backup(slots(1, 5, 17)),
        store([*slots(2, 5), 0, 0], False),
        *(moves.Read(slots(2, 5) * 2, random.randrange(8), getter) for getter in range(2 * (num_slots > SLOT_16), 3)),
        pool_moves.Shift(pairs),
        pool_moves.Restore(0, random.choice(used)),
    ]


def _draw(component: Component, random: Random, length: int, page_size: int, **fields: Any) -> Scenario:
    """`length` counts rounds, and 0 stands for one write and one read. Heads have a width that every format takes."""
    drawn: dict[str, Any] = {
        "size": page_size * -(-24 // page_size),
        "layer_num": 2,
        "start_layer": random.choice([0, 5]),
    }
    if component is MLA:
        drawn |= {"kv_lora_rank": random.choice([32, 64]), "qk_rope_head_dim": random.choice([16, 32])}
    else:
        drawn |= {"head_num": random.randint(2, 3), "head_dim": 128 if page_size == 128 else 64}
    config: Any = component.config_type(**drawn | {"page_size": page_size} | fields)
    rounds = (_draw_round(random, config.size + page_size) for _ in range(length))
    steps = [move for each in rounds for move in each]
    if not length:
        steps = [moves.Store([config.size, 0, 1], seed=random.randrange(1000)), moves.Read([config.size])]
    return Scenario(component, config, [*steps, *[moves.Inspect()] * (config.size < SLOT_16)], random.randrange(1000))


_LAYOUTS: dict[str, dict[str, Any]] = {
    "mxfp8-page128": {"kv_format": "mxfp8", "page_size": 128},
    "mxfp8-page4": {"kv_format": "mxfp8", "page_size": 4, "head_dim": 96, "v_head_dim": 64},
    "fp4_mx_block16-page1": {"kv_format": "fp4_mx_block16", "page_size": 1, "dtype": "float16", "head_dim": 96},
    "fp4_e4m3_block16-page64": {"kv_format": "fp4_e4m3_block16", "page_size": 64},
    "nvfp4-page16": {"kv_format": "nvfp4", "page_size": 16},
    "nvfp4_native-page16": {"kv_format": "nvfp4_native", "page_size": 16, "head_dim": 128},
}


def _variants(layouts: dict[str, dict[str, Any]]) -> Iterator[tuple[str, Variant]]:
    for name, fields in layouts.items():
        if fields.get("kv_format") != "nvfp4":  # Its layout is that of fp4_e4m3_block16, and it writes as nvfp4_native.
            yield name, Variant("standard", 1, **fields)
        yield f"{name}-long", Variant("deep", 12, **fields)


_ONE_HEAD: dict[str, Any] = {"layer_num": 1, "head_num": 1, "page_size": 16}
_LARGE: dict[str, Any] = _ONE_HEAD | {"size": pool_moves.LARGE}
_ONE_LAYER: dict[str, Any] = {"layer_num": 1, "page_size": 16, "qk_rope_head_dim": 16}
FAMILY = Family(
    [MHA, MLA],
    [stories.cases, sweeps.cases],
    [
        Traffic(
            MHA,
            _draw,
            dict(_variants(_LAYOUTS)),
            Variant("standard", 1, **_LAYOUTS["mxfp8-page128"], head_num=1),
            options=Options(0, page_size=(4, 128)),
            large=past_16_bits(1, **_LARGE, kv_format="fp4_mx_block16", head_dim=32)
            | past_16_bits(2, "interleaved", "deep", **_LARGE | _LAYOUTS["mxfp8-page128"])
            | past_16_bits(2, "native", "deep", **_LARGE, kv_format="nvfp4_native")
            | past_32_bits(1, **_ONE_HEAD, size=pool_moves.HUGE, kv_format="mxfp8", head_dim=4096, v_head_dim=32),
        ),
        Traffic(
            MLA,
            _draw,
            dict(_variants({"page4": {"page_size": 4}})),
            Variant("standard", 1, page_size=1, dtype="float16"),
            options=Options(0, page_size=(1, 64)),
            large=past_16_bits(1, **_ONE_LAYER, size=pool_moves.LARGE, kv_lora_rank=16)
            | past_32_bits(1, **_ONE_LAYER, size=pool_moves.HUGE, kv_lora_rank=8192),
        ),
    ],
)
