"""The MHA and MLA pools. Their traffic writes, reads, moves and copies rows in a pool that is full of a pattern."""

from collections.abc import Iterator
from random import Random
from typing import Any, get_args

from kvconform.conformance.kit import Family, Options, Traffic, Variant, Weights, past_16_bits, past_32_bits, weighted
from kvconform.conformance.pools import illegal, layout, moves, stories, sweeps
from kvconform.conformance.pools.components import MHA, MLA
from kvconform.contract.configs import DTYPE_NAMES
from kvconform.engine.component import Component
from kvconform.engine.scenario import Level, Move, Scenario

_SCALES = (None, None, 0.3, 0.5, 1.0, 1.7, 3.0)


def draw_moves(random: Random, num_slots: int, count: int, any_memory: bool = True) -> list[Move]:
    used = moves.used_slots(num_slots)

    def slots() -> list[int]:
        chosen = random.sample(used[1:], min(random.choice([0, 1, 1, 2, 5, 17, 40]), num_slots - 1))
        return [*chosen, num_slots - 1] if random.random() < 0.3 else chosen

    def sometimes() -> bool:
        return random.random() < 0.3

    def store() -> Move:
        padded = [slot for real in slots() for slot in ([0, real] if random.random() < 0.15 else [real])]
        return moves.Store(
            padded,
            layer=random.randrange(8),
            seed=random.randrange(1000),
            dtype=random.choice([None, None, "bfloat16", "float16", "float32"]),
            k_scale=random.choice(_SCALES),
            v_scale=random.choice(_SCALES),
            tensor_scales=sometimes(),
            memory=random.choice(get_args(moves.Memory)) if any_memory else "contiguous",
            override=sometimes(),
            in_parts=random.random() < 0.5,
        )

    def shift() -> Move:
        chosen = slots()
        return moves.Shift([(target, random.choice([*chosen, random.choice(used)])) for target in chosen])

    weights: Weights = {
        store: 6,
        shift: 2,
        lambda: moves.Read(slots() * 2, random.randrange(8), random.random() < 0.7): 2,
        lambda: moves.Backup(slots()): 1,
        lambda: moves.Restore(random.randrange(2), random.choice(used)): 2,
    }
    return weighted(random, weights, count)


def each_call_at_the_end(num_slots: int) -> list[Move]:
    """In a large pool, every kind of call is made once before the drawn ones. A small pool gets none."""
    used = moves.used_slots(num_slots)
    return sweeps.every_call([*used[-40:]], first_restored=used[-60]) if used.start else []


def _draw(component: Component, random: Random, length: int, page_size: int, **fields: Any) -> Scenario:
    drawn: dict[str, Any] = {
        "size": page_size * -(-random.randint(20, 70) // page_size),
        "layer_num": random.randint(2, 3),
        "start_layer": random.choice([0, 5]),
    }
    first, second = random.choice([3, 8, 24, 64, 80]), random.choice([1, 8, 24, 64, 80])
    if component is MLA:
        drawn |= {"kv_lora_rank": first, "qk_rope_head_dim": second}
    else:
        drawn |= {"head_num": random.randint(1, 3), "head_dim": first, "v_head_dim": random.choice([None, second])}
    config: Any = component.config_type(**drawn | {"page_size": page_size} | fields)
    num_slots = config.size + page_size
    steps = [*each_call_at_the_end(num_slots), *draw_moves(random, num_slots, length), moves.Inspect()]
    return Scenario(component, config, steps, fill_of(config, random))


def fill_of(config: Any, random: Random) -> int | None:
    """A huge pool starts with zeros, as a pattern would take too long to make."""
    return random.randrange(1000) if layout.first_observed(config) == 1 else None


def _variants() -> Iterator[tuple[str, Variant]]:
    for dtype, usual in zip(DTYPE_NAMES, (1, 256, 16, 64, 4), strict=True):
        level: Level = "smoke" if dtype in ("bfloat16", "float8_e4m3fn") else "standard"
        yield f"{dtype}-page{usual}", Variant(level, 12, dtype=dtype, page_size=usual)
        for page_size in (1, 2, 16, 128):
            yield f"{dtype}-page{page_size}-long", Variant("deep", 100, dtype=dtype, page_size=page_size)


def _large(wide: str, **narrow: int) -> dict[str, Variant]:
    """`wide` names the field that makes the rows of the huge pool wide."""
    fields: dict[str, Any] = {"page_size": 16, "dtype": "bfloat16", "layer_num": 1, **narrow}
    return past_16_bits(4, size=moves.LARGE, **fields | {wide: 2}) | past_32_bits(
        4, size=moves.HUGE, **fields | {wide: 2048}
    )


_USUAL = Variant("standard", 12, dtype="bfloat16", page_size=4)
FAMILY = Family(
    [MHA, MLA],
    [stories.cases, sweeps.cases, illegal.cases],
    [
        Traffic(
            MHA,
            _draw,
            dict(_variants()),
            _USUAL,
            options=Options(4, page_size=(1, 16)),
            large=_large("head_dim", head_num=1, v_head_dim=1),
        ),
        Traffic(
            MLA,
            _draw,
            dict(_variants()),
            _USUAL,
            options=Options(4, page_size=(1, 16)),
            large=_large("kv_lora_rank", qk_rope_head_dim=2),
        ),
    ],
)
