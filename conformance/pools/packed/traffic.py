"""Seeded calls on pools that start out full of a pattern, and sweeps of the two quantizers."""

from collections.abc import Callable, Iterator
from functools import partial
from random import Random
from typing import Any

from kvconform.conformance.pools.packed import layout, moves
from kvconform.conformance.pools.packed.components import BY_NAME, DSA, KEYS
from kvconform.contract.configs import DtypeName
from kvconform.contract.pools.dsa import DsaConfig, HiSparseDsaConfig
from kvconform.contract.pools.dsv4 import Dsv4Config, Dsv4IndexConfig, Dsv4KvConfig, HiSparseC4Config
from kvconform.engine.context import IndexForm
from kvconform.engine.scenario import Case, Level, Move, Scenario

PACKED: dict[str, Any] = {"dtype": "float8_e4m3fn", "kv_lora_rank": 512, "qk_rope_head_dim": 64, "packed": True}
_PLAIN: dict[str, Any] = {"dtype": "bfloat16", "kv_lora_rank": 32, "qk_rope_head_dim": 8}
_LAYERS: dict[str, Any] = {"layer_num": 3, "start_layer": 2}
_DSV4: dict[str, Any] = {"swa_size": 48, "c4_size": 64, "c4_state_pool_size": 17, "c128_state_pool_size": 256}
_SMALL: dict[str, Any] = _DSV4 | {"swa_page_size": 16, "c128_size": 4, "state_dtype": "bfloat16"}

CONFIGS: dict[str, list[Any]] = {
    "usual": [
        DsaConfig(**PACKED, **_LAYERS, size=128, skip_topk_layers=(False, True, False)),
        HiSparseDsaConfig(**_PLAIN, **_LAYERS, size=128, host_to_device_ratio=3),
        Dsv4IndexConfig(size=192, page_size=64, layer_num=2),
        Dsv4KvConfig(size=128, page_size=64, layer_num=2),
        HiSparseC4Config(size=48, page_size=16, layer_num=2),
        Dsv4Config(**_SMALL, compression_ratios=(4, 0, 128, 4), start_layer=3),
    ],
    "other-rows": [
        DsaConfig(**_PLAIN, **_LAYERS, size=192, skip_topk_layers=(True, False, False)),
        HiSparseDsaConfig(**PACKED, layer_num=2, size=64),
        Dsv4KvConfig(size=256, page_size=256, layer_num=2, scale_floor=1e-8),
        Dsv4Config(**_SMALL, compression_ratios=(4, 0, 4), enable_hisparse=True, speculative=True),
    ],
    "small-pages": [
        DsaConfig(dtype="float8_e4m3fn", kv_lora_rank=16, qk_rope_head_dim=4, layer_num=2, size=40, page_size=1),
        Dsv4KvConfig(size=40, page_size=2, layer_num=2),
        Dsv4Config(**_DSV4, page_size=128, swa_page_size=16, c128_size=3, compression_ratios=(128,), speculative=True),
    ],
}


def draw_moves(random: Random, config: Any, rounds: int, strided: bool = False) -> list[Move]:
    """Each round has one move of every kind that the pool takes."""

    def slots() -> list[int]:
        return [*random.sample(range(1, 400), random.choice([0, 1, 4, 9, 19])), *random.choice([[], [0], [0, 1, 0]])]

    def pairs(count: int) -> list[tuple[int, int]]:
        return [(random.randrange(400), random.choice([0, *[random.randrange(999)] * 5])) for _ in range(count)]

    def where() -> tuple[int, int]:
        return random.randrange(6), random.randrange(1000)

    def coin() -> bool:
        return random.random() < 0.5

    def dtype() -> DtypeName:
        return random.choice(["bfloat16", "bfloat16", "float16", "float32"])

    def store_keys(part: Any, fused: bool) -> Move:
        return moves.StoreKeys([*slots(), 5], part, *where(), dtype() if fused else None, strided)

    def rotation() -> list[tuple[int, int]]:
        chosen = [*slots(), 70, 71]
        return list(zip(chosen, chosen[1:] + chosen[:1], strict=True))

    parts, operations = layout.layer_ids(config), BY_NAME[config.component].operations
    kinds: list[Callable[[], Move]] = [
        partial(store_keys, part, fused) for part in parts if part not in ("kv", "index") for fused in (False, True)
    ]
    by_operation: dict[str, Callable[[], Move]] = {
        "set_mla_kv_buffer": lambda: moves.StoreRows([*slots(), 5], *where(), dtype(), coin(), strided),
        "set_index_k_scale_buffer": lambda: moves.StoreIndex([*slots(), 5], *where(), coin(), strided),
        "get_index_k_scale_buffer": lambda: moves.ReadIndex(
            [(random.choice([0, 1, 63, 64, 65, 100]), random.randrange(9)) for _ in range(3)], random.randrange(6), True
        ),
        "move_kv_cache": lambda: moves.Shift(rotation()),
        "transfer_values_on_device": lambda: moves.Shift(rotation(), rows_only=True),
        "clear_c128_req_state": lambda: moves.ClearRing(random.randrange(9)),
        "set_mapping": lambda: moves.Remap(pairs(20)),
        "register_mapping": lambda: moves.Translate([*slots(), 3, 7]),
    }
    kinds += [kind for name, kind in by_operation.items() if name in operations]
    if type(config) is DsaConfig:
        kinds.append(lambda: moves.Retract(random.choice([1, 64, 70]), random.randrange(9), 1))
    drawn = [kind() for _ in range(rounds) for kind in random.sample(kinds, len(kinds))]
    opening = [moves.Attach(256), moves.Remap(pairs(400))] if "register_mapping" in operations else []
    return [*opening, *drawn, *([moves.Inspect()] if "get_state_buf_infos" in operations else [])]


def _scenario(config: Any, rounds: int, form: IndexForm, strided: bool, random: Random) -> Scenario:
    steps = draw_moves(random, config, rounds, strided)
    return Scenario(BY_NAME[config.component], config, steps, random.randrange(1000), form)


def _sweeps() -> Iterator[Case]:
    """A scale steps up between mantissas 0x60 and 0x61, as 448 is 1.75 times a power of two."""
    edges = [exponent << 7 | mantissa for exponent in range(255) for mantissa in (0, 0x60, 0x61)]
    every = list(range(255 << 7))
    sweeps: dict[str, tuple[Level, list[int]]] = {"scale-edges": ("standard", edges), "every-peak": ("deep", every)}
    for name, (level, peaks) in sweeps.items():
        size, steps = 64 * (len(peaks) // 256 + 1), [moves.StorePeaks(peaks)]
        yield Case.fixed(f"sweep/{name}", level, Scenario(DSA, DsaConfig(**PACKED, size=size, layer_num=1), steps, 0))
        for floor in (1e-4, 1e-8):
            config = Dsv4KvConfig(size=size, page_size=64, layer_num=1, scale_floor=floor)
            yield Case.fixed(f"sweep/{name}-floor{floor}", level, Scenario(KEYS, config, steps, 0))


def cases() -> Iterator[Case]:
    plain = IndexForm()
    variants: list[tuple[str, str, Level, int, IndexForm, bool]] = [
        ("usual", "usual", "standard", 1, IndexForm(slot_dtype="int32"), False),
        ("other-rows", "other-rows", "standard", 1, plain, False),
        ("small-pages", "small-pages", "standard", 1, plain, False),
        ("strided", "usual", "standard", 1, IndexForm(stride=3), True),
        *((f"{group}-long", group, "deep", 12, plain, False) for group in CONFIGS),
    ]
    for name, group, level, rounds, form, strided in variants:
        for config in CONFIGS[group]:
            build = partial(_scenario, config, rounds, form, strided)
            yield Case(f"{config.component}/traffic/{name}", level, build)
    yield from _sweeps()
