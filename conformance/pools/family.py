"""The MHA and MLA pools. Their traffic writes, reads, moves and copies rows in a pool that is full of a pattern."""

from collections.abc import Iterator
from random import Random
from typing import Any, get_args

from kvconform.conformance.kit import Family, Traffic, Variant, Weights, weighted
from kvconform.conformance.pools import illegal, moves, stories, sweeps
from kvconform.conformance.pools.components import MHA, MLA
from kvconform.contract.configs import DTYPE_NAMES
from kvconform.engine.component import Component
from kvconform.engine.scenario import Level, Move, Scenario

_SCALES = (None, None, 0.3, 0.5, 1.0, 1.7, 3.0)


def draw_moves(random: Random, num_slots: int, count: int, any_memory: bool = True) -> list[Move]:
    def slots() -> list[int]:
        chosen = random.sample(range(1, num_slots), min(random.choice([0, 1, 1, 2, 5, 17, 40]), num_slots - 1))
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
        return moves.Shift([(target, random.choice([*chosen, random.randrange(num_slots)])) for target in chosen])

    weights: Weights = {
        store: 6,
        shift: 2,
        lambda: moves.Read(slots() * 2, random.randrange(8), random.random() < 0.7): 2,
        lambda: moves.Backup(slots()): 1,
        lambda: moves.Restore(random.randrange(2), random.randrange(num_slots)): 2,
    }
    return weighted(random, weights, count)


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
    steps = [*draw_moves(random, config.size + page_size, length), moves.Inspect()]
    return Scenario(component, config, steps, random.randrange(1000))


def _variants() -> Iterator[tuple[str, Variant]]:
    for dtype, usual in zip(DTYPE_NAMES, (1, 256, 16, 64, 4), strict=True):
        level: Level = "smoke" if dtype in ("bfloat16", "float8_e4m3fn") else "standard"
        yield f"{dtype}-page{usual}", Variant(level, 12, dtype=dtype, page_size=usual)
        for page_size in (1, 2, 16, 128):
            yield f"{dtype}-page{page_size}-long", Variant("deep", 100, dtype=dtype, page_size=page_size)


_USUAL = Variant("standard", 12, dtype="bfloat16", page_size=4)
FAMILY = Family(
    [MHA, MLA],
    [stories.cases, sweeps.cases, illegal.cases],
    [Traffic(component, _draw, dict(_variants()), _USUAL) for component in (MHA, MLA)],
)
