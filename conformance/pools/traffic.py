"""Seeded writes, reads, moves and copies, on pools that start out full of a pattern."""

from collections.abc import Callable, Iterator
from functools import partial
from random import Random
from typing import Any, get_args

from kvconform.conformance.pools import moves
from kvconform.conformance.pools.components import MHA, MLA
from kvconform.contract import MhaConfig, MlaConfig
from kvconform.contract.configs import DTYPE_NAMES, DtypeName
from kvconform.engine.component import Component
from kvconform.engine.context import IndexForm
from kvconform.engine.scenario import Case, Level, Move, Scenario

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

    weights: dict[Callable[[], Move], int] = {
        store: 6,
        shift: 2,
        lambda: moves.Read(slots() * 2, random.randrange(8), random.random() < 0.7): 2,
        lambda: moves.Backup(slots()): 1,
        lambda: moves.Restore(random.randrange(2), random.randrange(num_slots)): 2,
    }
    return [make() for make in random.choices(list(weights), list(weights.values()), k=count)]


def _draw_config(component: Component, dtype: DtypeName, page_size: int, random: Random) -> MhaConfig | MlaConfig:
    common: dict[str, Any] = {
        "size": page_size * -(-random.randint(20, 70) // page_size),
        "page_size": page_size,
        "dtype": dtype,
        "layer_num": random.randint(2, 3),
        "start_layer": random.choice([0, 5]),
    }
    first, second = random.choice([3, 8, 24, 64, 80]), random.choice([1, 8, 24, 64, 80])
    if component is MLA:
        return MlaConfig(**common, kv_lora_rank=first, qk_rope_head_dim=second)
    return MhaConfig(**common, head_num=random.randint(1, 3), head_dim=first, v_head_dim=random.choice([None, second]))


def _scenario(
    component: Component, dtype: DtypeName, page_size: int, length: int, form: IndexForm, random: Random
) -> Scenario:
    config = _draw_config(component, dtype, page_size, random)
    steps = [*draw_moves(random, config.size + page_size, length), moves.Inspect()]
    return Scenario(component, config, steps, random.randrange(1000), form)


def cases() -> Iterator[Case]:
    plain = IndexForm()
    variants: dict[str, tuple[Level, DtypeName, int, int, IndexForm]] = {
        "int32-slots": ("standard", "bfloat16", 4, 12, IndexForm(slot_dtype="int32")),
        "strided-indices": ("standard", "bfloat16", 4, 12, IndexForm(stride=3)),
    }
    for dtype, usual_page_size in zip(DTYPE_NAMES, (1, 256, 16, 64, 4), strict=True):
        level: Level = "smoke" if dtype in ("bfloat16", "float8_e4m3fn") else "standard"
        variants[f"{dtype}-page{usual_page_size}"] = (level, dtype, usual_page_size, 12, plain)
        for page_size in (1, 2, 16, 128):
            variants[f"{dtype}-page{page_size}-long"] = ("deep", dtype, page_size, 100, plain)
    for component in (MHA, MLA):
        for name, variant in variants.items():
            yield Case(f"{component.name}/traffic/{name}", variant[0], partial(_scenario, component, *variant[1:]))
