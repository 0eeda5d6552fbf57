"""The pools of DSA and DeepSeek-V4: traffic on pools that are full of a pattern, and sweeps of the two quantizers."""

from collections.abc import Callable, Iterator
from functools import partial
from random import Random
from typing import Any

import msgspec

from kvconform.conformance.kit import Examples, Family, Options, Traffic, Variant, past_16_bits, past_32_bits
from kvconform.conformance.pools.moves import HUGE, LARGE
from kvconform.conformance.pools.packed import illegal, layout, moves, stories
from kvconform.conformance.pools.packed.components import BY_NAME, DSA, DSV4, HISPARSE_DSA, INDEX, KEYS
from kvconform.conformance.pools.packed.stories import PACKED
from kvconform.contract.configs import E4M3_NAMES, DtypeName
from kvconform.contract.pools.dsa import DsaConfig, HiSparseDsaConfig
from kvconform.contract.pools.dsv4 import Dsv4Config, Dsv4IndexConfig, Dsv4KvConfig, HiSparseC4Config
from kvconform.engine.component import Component
from kvconform.engine.context import IndexForm
from kvconform.engine.scenario import Case, Level, Move, Scenario

_PLAIN: dict[str, Any] = {"dtype": "bfloat16", "kv_lora_rank": 32, "qk_rope_head_dim": 8, "packed": False}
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


def draw_moves(random: Random, config: Any, rounds: int, strided: bool = False, at_the_end: bool = False) -> list[Move]:
    """Each round has one move of every kind that the pool takes. Negative numbers wrap around to the pool's end."""
    numbers, peers, pages = (
        (range(-200, 0), range(-199, 0), range(-2, 0)) if at_the_end else (range(400), range(999), range(9))
    )
    five, pair = ([-5], [-70, -71]) if at_the_end else ([5], [70, 71])

    def slots() -> list[int]:
        return [*random.sample(numbers[1:], random.choice([0, 1, 4, 9, 19])), *random.choice([[], [0], [0, 1, 0]])]

    def pairs(count: int) -> list[tuple[int, int]]:
        return [(random.choice(numbers), random.choice([0, *[random.choice(peers)] * 5])) for _ in range(count)]

    def where() -> tuple[int, int]:
        return random.randrange(6), random.randrange(1000)

    def coin() -> bool:
        return random.random() < 0.5

    def dtype() -> DtypeName:
        return random.choice(["bfloat16", "bfloat16", "float16", "float32"])

    def store_keys(part: Any, fused: bool) -> Move:
        return moves.StoreKeys([*slots(), *five], part, *where(), dtype() if fused else None, strided)

    def rotation() -> list[tuple[int, int]]:
        chosen = [*slots(), *pair]
        return list(zip(chosen, chosen[1:] + chosen[:1], strict=True))

    parts, operations = layout.layer_ids(config), BY_NAME[config.component].operations
    kinds: list[Callable[[], Move]] = [
        partial(store_keys, part, fused) for part in parts if part not in ("kv", "index") for fused in (False, True)
    ]
    by_operation: dict[str, Callable[[], Move]] = {
        "set_mla_kv_buffer": lambda: moves.StoreRows([*slots(), *five], *where(), dtype(), coin(), strided),
        "set_index_k_scale_buffer": lambda: moves.StoreIndex([*slots(), *five], *where(), coin(), strided),
        "get_index_k_scale_buffer": lambda: moves.ReadIndex(
            [(random.choice([0, 1, 63, 64, 65, 100]), random.choice(pages)) for _ in range(3)],
            random.randrange(6),
            True,
        ),
        "move_kv_cache": lambda: moves.Shift(rotation()),
        "transfer_values_on_device": lambda: moves.Shift(rotation(), rows_only=True),
        "clear_c128_req_state": lambda: moves.ClearRing(random.randrange(9)),
        "set_mapping": lambda: moves.Remap(pairs(20)),
        "register_mapping": lambda: moves.Translate([*slots(), 3, 7]),
    }
    kinds += [kind for name, kind in by_operation.items() if name in operations]
    if type(config) is DsaConfig:
        kinds.append(lambda: moves.Retract(random.choice([1, 64, 70]), random.choice(pages), -1 if at_the_end else 1))
    drawn = [kind() for _ in range(rounds) for kind in random.sample(kinds, len(kinds))]
    opening = [moves.Attach(256), moves.Remap(pairs(400))] if "register_mapping" in operations else []
    return [*opening, *drawn, *([moves.Inspect()] if "get_state_buf_infos" in operations else [])]


def in_whole_pages(fields: dict[str, Any]) -> dict[str, Any]:
    """Rounds a config's sizes up to whole pages, so that the page size can be any that a backend declares."""
    page_size = fields["page_size"]
    units = {"size": page_size, "size_swa": page_size, "c4_size": page_size // 4, "c128_size": page_size // 128}
    return fields | {key: fields[key] + -fields[key] % unit for key, unit in units.items() if key in fields and unit}


def _draw(
    component: Component, random: Random, rounds: int, strided: bool = False, at_the_end: bool = False, **fields: Any
) -> Scenario:
    config = component.config_type(**in_whole_pages(fields))
    return Scenario(component, config, draw_moves(random, config, rounds, strided, at_the_end), random.randrange(1000))


def _draw_with_options(component: Component, random: Random, rounds: int, **fields: Any) -> Scenario:
    """Packed rows have widths of their own."""
    widths = {name: PACKED[name] for name in ("kv_lora_rank", "qk_rope_head_dim")} if fields.get("packed") else {}
    return _draw(component, random, rounds, **fields | widths)


def _large(component: Component, usual: dict[str, Any]) -> dict[str, Variant]:
    """A slot takes 132 bytes of an index, and 584 or more of keys. So a pool's index is the cheapest part to run."""
    made: dict[str, Variant] = {}
    for number, (name, fields) in enumerate(_large_parts(component, LARGE, LARGE).items()):
        made |= past_16_bits(1, name, "deep" if number else "standard", at_the_end=True, **usual | fields)
    for name, fields in _large_parts(component, 32 * HUGE, 8 * HUGE).items():
        made |= past_32_bits(1, name, at_the_end=True, **usual | fields)
    return made


def _large_parts(component: Component, index: int, keys: int) -> dict[str, dict[str, Any]]:
    """For each part of the pool, gives the fields that make it that large in one layer."""
    if component is DSV4:
        return {
            "index": {"compression_ratios": (4,), "c128_size": index // 32},
            "window": {"compression_ratios": (0,), "swa_size": keys},
            "c4": {"compression_ratios": (4,), "c4_size": keys},
            "c128": {"compression_ratios": (128,), "c128_size": keys},
        }
    if component in (DSA, HISPARSE_DSA):
        narrow = _PLAIN | {"layer_num": 1, "skip_topk_layers": (), "kv_lora_rank": 2, "qk_rope_head_dim": 2}
        narrow |= {"host_to_device_ratio": 1} if component is HISPARSE_DSA else {}
        return {"index": narrow | {"size": index}, "rows": narrow | PACKED | {"size": keys}}
    return {"": {"size": index if component is INDEX else keys, "layer_num": 1}}


def _sweeps() -> Iterator[Case]:
    """A scale steps up between mantissas 0x60 and 0x61, as 448 is 1.75 times a power of two."""
    edges = [exponent << 7 | mantissa for exponent in range(255) for mantissa in (0, 0x60, 0x61)]
    every = list(range(255 << 7))
    sweeps: dict[str, tuple[Level, list[int]]] = {"scale-edges": ("standard", edges), "every-peak": ("deep", every)}
    for name, (level, peaks) in sweeps.items():
        size, store = 64 * (len(peaks) // 256 + 1), moves.StorePeaks(peaks)
        yield Examples(DSA, PACKED, fill=0).sweep(name, store, level=level, size=size, layer_num=1)
        keys = Examples(KEYS, {"size": size, "page_size": 64, "layer_num": 1}, fill=0)
        for floor in (1e-4, 1e-8):
            yield keys.sweep(f"{name}-floor{floor}", store, level=level, scale_floor=floor)


def _traffic(component: Component) -> Iterator[Traffic]:
    variants = {}
    for group, configs in CONFIGS.items():
        for fields in (msgspec.structs.asdict(each) for each in configs if each.component == component.name):
            variants[group] = Variant("standard", 1, IndexForm("int32" if group == "usual" else "int64"), **fields)
            variants[f"{group}-long"] = Variant("deep", 12, **fields)
    usual = variants["usual"]
    variants["strided"] = Variant("standard", 1, IndexForm(stride=3), strided=True, **usual.fields)
    yield Traffic(component, _draw, variants, usual, large=_large(component, usual.fields))
    plain = usual.fields | (_PLAIN if "packed" in usual.fields else {})
    options = Options(1, plain, page_size=(usual.fields["page_size"],), fp8_dtype=E4M3_NAMES)
    yield Traffic(component, _draw_with_options, {}, options=options)


FAMILY = Family(
    [*BY_NAME.values()],
    [stories.cases, illegal.cases, _sweeps],
    [each for component in BY_NAME.values() for each in _traffic(component)],
)
