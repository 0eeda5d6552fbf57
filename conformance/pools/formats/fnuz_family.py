"""The fp8 formats of AMD's MI300: every input of their casts and quantizers, and each pool's calls in them."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import permutations, product
from random import Random
from typing import Any

import torch

from kvconform.conformance.kit import Examples, Family, Traffic, Variant
from kvconform.conformance.pools import sweeps
from kvconform.conformance.pools.components import MHA, MLA
from kvconform.conformance.pools.dcp import family as dcp
from kvconform.conformance.pools.formats.declared import only_with
from kvconform.conformance.pools.formats.pools import BUILT_ON_OTHERS, POOLS, Pool
from kvconform.conformance.pools.packed import family as packed
from kvconform.conformance.pools.packed import moves as packed_moves
from kvconform.conformance.pools.packed import operations as packed_op
from kvconform.conformance.pools.packed.components import DSA, DSV4, KEYS
from kvconform.conformance.pools.packed.stories import PACKED, has_bytes, index_keys, pack, sparse_row
from kvconform.conformance.pools.stories import row_of_bytes, rows, stores_as
from kvconform.conformance.tiers import family as tiers
from kvconform.contract.configs import ALL_DTYPE_NAMES, FNUZ_NAMES, DtypeName
from kvconform.engine.component import Component
from kvconform.engine.scenario import Call, Case, Level, Move, Scenario

_E4M3, _E5M2 = FNUZ_NAMES
_KEYS: dict[str, Any] = {"layer_num": 1, "fp8_dtype": _E4M3}
_PACKED_ROWS: dict[str, Any] = PACKED | _KEYS | {"dtype": _E4M3}


def _stories() -> Iterator[Case]:
    mha = Examples(MHA, {"size": 8, "page_size": 4, "layer_num": 2, "head_num": 1})
    stored: dict[str, tuple[DtypeName, list[float], str]] = {
        "e4m3fnuz-has-its-own-bias-and-one-zero": (_E4M3, [1, -0.000001, 224, -240, 2**-10], "40 00 7e ff 01"),
        "e5m2fnuz-has-its-own-bias-and-one-zero": (_E5M2, [1, -0.000001, 224, -57344, 2**-17], "40 00 5f ff 01"),
        "e4m3fnuz-overflows-to-nan": (_E4M3, [247, 248, -448, torch.inf], "7f 80 80 80"),
    }
    for number, (name, (dtype, values, due)) in enumerate(stored.items()):
        steps = stores_as(rows("float32", values), row_of_bytes(dtype, due))
        yield mha.story(name, *steps, level="standard" if number else "smoke", dtype=dtype, head_dim=len(values))

    # 232 is above 224 and not above 240. Scale byte 7f means 1, and in e4m3fnuz 1 is 40.
    write = Call(packed_op.SetFused(0, [4], sparse_row((1, 512), {0: 232, 1: 1, 2: -1e-6})))
    keys = Examples(KEYS, _KEYS | {"size": 8, "page_size": 4})
    for limit, values_due, scale_due in ((224, "76 38 00", "80"), (240, "7e 40 00", "7f")):
        held = has_bytes("key", 0, 1, 0, values_due), has_bytes("key", 0, 1, 4 * 576, scale_due)
        fields: dict[str, Any] = {} if limit == 224 else {"fnuz_limit": limit, "level": "standard"}
        yield keys.story(f"e4m3fnuz-is-scaled-to-{limit}", write, *held, **fields)
    yield keys.but(fill=0).illegal("e4m3fn-in-an-e4m3fnuz-pool", packed_op.SetPack(0, [5], *pack(1)))

    dsa = Examples(DSA, _PACKED_ROWS | {"size": 64})
    latent = sparse_row((1, 1, 512), {0: 448, 1: -2, 128: 2**-133, 129: -(2**-133)})
    yield dsa.story(
        "e4m3fnuz-is-scaled-to-224",
        Call(packed_op.SetParts(0, [64], latent, sparse_row((1, 1, 64), {0: 1}))),
        *(has_bytes("kv", 0, 64, 0, "7e c0 00"), has_bytes("kv", 0, 64, 512, "00 00 00 40")),
        has_bytes("kv", 0, 64, 128, "7e fe 00"),  # The reciprocal of this group's scale is infinite.
        level="standard",
    )
    yield dsa.but(fill=0).illegal("e4m3fn-in-an-e4m3fnuz-pool", index_keys(0, [64], 1))


def _cast_level(source: str, target: str, kind: str, scale: float | None, on_read: bool) -> Level:
    """A verdict needs the casts that a server makes: into a pool, out of it, and between the two e4m3 formats."""
    if on_read:
        is_served = "float8" not in target and kind == "in-range"
    elif "float8" in source:
        is_served = "e4m3" in source and "e4m3" in target and scale is None
    else:
        is_served = scale is None or (source, target, kind) == ("bfloat16", _E4M3, "in-range")
    return "standard" if is_served else "deep"


def _overflows(source: str, target: str, scale: float | None) -> bool:
    """Says whether any value of `source` is too large for the cast."""
    has_infinity, limits = "fn" not in source, [torch.finfo(getattr(torch, name)).max for name in (source, target)]
    return has_infinity or scale is not None or limits[0] > limits[1]


def _cast(arguments: tuple[Any, ...], component: Component, random: Random, length: int, page_size: int) -> Scenario:
    source, target, scale, rule = arguments
    return sweeps.cast_scenario(source, target, scale, rule, component is MLA, random, page_size)


def _all_bytes(component: Component, random: Random, length: int, page_size: int, dtype: DtypeName) -> Scenario:
    return sweeps.nan_scenario(dtype, [0x80], page_size)


def _cast_cases() -> Iterator[Case]:
    """A write that makes a NaN in a wider type has no case, as PyTorch's cast gives that NaN other bits."""
    pairs = [pair for pair in permutations(ALL_DTYPE_NAMES, 2) if {*pair} & {*FNUZ_NAMES}]
    ways = (MHA, None), (MHA, 0.3), (MLA, None)
    for (source, target), (kind, rule), (component, scale) in product(pairs, sweeps.KINDS.items(), ways):
        has_a_case = source in FNUZ_NAMES if component is MLA else "float8" in target or kind == "in-range"
        if not has_a_case or (kind == "overflow" and not _overflows(source, target, scale)):
            continue
        name = f"{'read-' * (component is MLA)}{source}-to-{target}-{kind}{f'-scale{scale}' * bool(scale)}"
        variant = Variant(_cast_level(source, target, kind, scale, component is MLA), 0, page_size=1)
        traffic = Traffic(component, partial(_cast, (source, target, scale, rule)), {name: variant}, kind="cast")
        needs = [name for name in (source, target) if "float8" in name or (name, component) == (target, MHA)]
        yield from only_with(traffic.cases(), *needs)
    for dtype in FNUZ_NAMES:
        variants = {f"read-{dtype}-keeps-its-nans": Variant("standard", 0, page_size=1, dtype=dtype)}
        yield from only_with(Traffic(MLA, _all_bytes, variants, kind="cast").cases(), dtype)


def _quantize(move: Move, component: Component, random: Random, num_rows: int, **fields: Any) -> Scenario:
    return Scenario(component, component.config_type(**packed.in_whole_pages(fields | {"size": num_rows})), [move], 0)


def _quantizer_cases() -> Iterator[Case]:
    """A scale steps up after mantissa 0x60 with the limit 224, and after 0x70 with 240."""
    edges = [exponent << 7 | mantissa for exponent in (*range(0, 254, 7), 254) for mantissa in (0x60, 0x61, 0x70, 0x71)]
    inputs: dict[str, tuple[Level, int, Move]] = {
        "scale-edges": ("standard", len(edges) // 4, packed_moves.StorePeaks(edges)),
        "every-peak": ("deep", 255 << 5, packed_moves.StorePeaks([*range(255 << 7)])),
        "every-bfloat16": ("standard", 150, packed_moves.StoreEveryValue("bfloat16")),
        "every-float16": ("deep", 150, packed_moves.StoreEveryValue("float16")),
    }
    pools = {
        "": (DSA, _PACKED_ROWS),
        "-limit224": (KEYS, _KEYS),
        "-limit240": (KEYS, _KEYS | {"fnuz_limit": 240, "scale_floor": 1e-8}),
    }
    for (name, (level, num_rows, move)), (suffix, (component, fields)) in product(inputs.items(), pools.items()):
        is_repeated = name.startswith("every") and "fnuz_limit" in fields  # The limit changes only the scale.
        variant = Variant("deep" if is_repeated else level, num_rows, page_size=64, **fields)
        variants = {f"{_E4M3}-{name}{suffix}": variant}
        yield from only_with(Traffic(component, partial(_quantize, move), variants, kind="sweep").cases(), _E4M3)


def _each_write(pool: Pool, component: Component, random: Random, length: int, **fields: Any) -> Scenario:
    return replace(pool.each_write(**fields), fill=random.randrange(1000))


def _pool_cases() -> Iterator[Case]:
    """Quantized values are always e4m3. So only the plain rows of a pool can be e5m2fnuz."""
    for pool, dtype in product(POOLS, FNUZ_NAMES):
        fields: dict[str, Any] = {"page_size": pool.fields["page_size"]}
        if "dtype" in pool.fields:
            fields |= {"dtype": dtype} | ({"packed": False} if dtype == _E5M2 and "packed" in pool.fields else {})
        if "fp8_dtype" in pool.fields and dtype == _E4M3:
            fields["fp8_dtype"] = dtype
        if dtype in fields.values():
            is_deep = dtype == _E5M2 or (pool.component.name in BUILT_ON_OTHERS and pool.component is not DSV4)
            short = {f"{dtype}-each-write": Variant("deep" if is_deep else "standard", 0, **fields)}
            yield from only_with(
                Traffic(pool.component, partial(_each_write, pool), short, kind="sweep").cases(),
                dtype,
                suffix=pool.suffix,
            )
            long = {f"{dtype}-long": Variant("deep", 12, **pool.fields | fields)}
            yield from only_with(Traffic(pool.component, pool.draw, long).cases(), dtype, suffix=pool.suffix)


def _other_cases() -> Iterator[Case]:
    """The first traffic of one rank's pools and of the tiered cache, whose rows are those of the pools above."""
    for family, dtype in product((dcp.FAMILY, tiers.FAMILY), FNUZ_NAMES):
        for component in family.components:
            traffic = next(each for each in family.traffic if each.component is component)
            first = next(iter(traffic.variants.values()))
            has_keys = dtype == _E4M3 and "fp8_dtype" in component.config_type.__struct_fields__
            fields: dict[str, Any] = first.fields | {"dtype": dtype} | ({"fp8_dtype": dtype} if has_keys else {})
            long = {f"{dtype}-long": Variant("deep", 2 * first.length, **fields)}
            yield from only_with(Traffic(component, traffic.draw, long).cases(), dtype)


FAMILY = Family([], [_stories, _cast_cases, _quantizer_cases, _pool_cases, _other_cases], [])
