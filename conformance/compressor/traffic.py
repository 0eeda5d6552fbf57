"""Seeded batches, as a server forms them."""

from collections.abc import Iterator
from functools import partial
from itertools import product
from random import Random
from typing import Any

from kvconform.conformance.compressor.components import DECODE_PLAN, PREFILL_PLAN, STEP, WINDOWS
from kvconform.conformance.compressor.layouts import LAYOUTS, config_of, pool_size
from kvconform.conformance.compressor.moves import Plan, Request, Tables, Windows
from kvconform.conformance.compressor.plans import ring_size, window_size
from kvconform.conformance.compressor.serving import Advance, Begin, Piece
from kvconform.engine.component import Component
from kvconform.engine.context import IndexForm
from kvconform.engine.scenario import LEVELS, Case, Level, Scenario, Step

_SERVED = ("c4-page256-ring8", "c128-page256-ring128")
"""What a server uses without speculative decoding."""

_VARIANTS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "head-512": ({"head_dim": 512}, {}),
    "bfloat16-pool": ({"dtype": "bfloat16"}, {}),
    "bfloat16-input": ({}, {"dtype": "bfloat16", "out_dtype": "float32"}),
    "float16-input": ({"dtype": "bfloat16"}, {"dtype": "float16"}),
    "bfloat16-output": ({}, {"out_dtype": "bfloat16"}),
    "large-scores": ({}, {"score_scale": 100}),
    "odd-head": ({"head_dim": 37}, {}),
    "strided": ({"head_dim": 5}, {"strided": True}),
}
"""Changes to the config and to the sequences."""


_STANDARD = {
    "c4-legacy-float32",
    "c4-page16-ring16-bfloat16",
    "c128-page256-ring256-bfloat16",
    "c128-page256-ring128-tables-float32",
    "c4-page256-ring8-head-512",
    "c4-page256-ring8-bfloat16-pool",
    "c4-page256-ring8-float16-input",
    "c4-page256-ring8-strided",
    "c4-page256-ring8-bfloat16-output",
    "c128-page256-ring128-bfloat16-input",
    "c128-page256-ring128-large-scores",
    "c4-page8-ring8-cached-prefix",
}
"""Of the cuts. The others are deep."""


def cases() -> Iterator[Case]:
    for component, layout in product((DECODE_PLAN, PREFILL_PLAN), LAYOUTS):
        name = f"{component.name}/traffic/{layout}"
        if layout in _SERVED:
            yield Case(name, "smoke", partial(_plans, component, layout, 3, 1))
        if layout in ("c4-legacy", "c4-page8-ring8"):
            yield Case(f"{name}-strided", "standard", partial(_plans, component, layout, 2, 3))
        yield Case(f"{name}-long", "deep", partial(_plans, component, layout, 60, 1))

    for layout, dtype in product(LAYOUTS, ("float32", "bfloat16")):
        yield _cuts_case(f"{layout}-{dtype}", layout, 2, {"dtype": dtype}, {"dtype": dtype})
        yield _cuts_case(f"{layout}-{dtype}-long", layout, 16, {"dtype": dtype}, {"dtype": dtype})
    for layout, (variant, changes) in product(_SERVED, _VARIANTS.items()):
        yield _cuts_case(f"{layout}-{variant}", layout, 1, *changes)
    for layout in ("c4-page8-ring8", "c4-page256-ring16"):
        yield _cuts_case(f"{layout}-cached-prefix", layout, 1, {}, {"cached_pages": 1})

    for layout, level, head_dim in zip(_SERVED, LEVELS[1:], (512, 128), strict=True):
        yield Case(f"{WINDOWS.name}/traffic/{layout}", "deep", partial(_windows, layout, head_dim, False))
        yield Case(f"{WINDOWS.name}/traffic/{layout}-strided", level, partial(_windows, layout, 5, True))


def _cuts_case(name: str, *args: Any) -> Case:
    level: Level = "smoke" if name == "c4-page256-ring8-float32" else "standard" if name in _STANDARD else "deep"
    return Case(f"{STEP.name}/cuts/{name}", level, partial(_cuts, *args))


def _mode(config: Any, random: Random) -> dict[str, Any]:
    on_device = config.layout == "paged" and random.random() < 0.4
    return {"graph": random.random() < 0.3, "on_device": on_device, "padding": random.choice([0, 1, 9])}


def _requests(config: Any, num_rows: int, length: int, random: Random) -> list[Request]:
    """A chunk of each prompt, or the same few draft tokens for each request."""
    drafts = random.choice([0, 0, random.randint(1, 8)])
    requests = []
    for row in random.sample(range(num_rows), random.randint(1, num_rows)):
        extend_len = drafts or random.randint(1, random.choice([window_size(config), length // 2]))
        prefix_len = random.choice([0, random.randint(0, length - extend_len)])
        requests.append(Request(row, prefix_len, extend_len))
    return requests


def _plans(component: Component, layout: str, count: int, stride: int, random: Random) -> Scenario:
    config = config_of(component, layout)
    length = 3 * (config.swa_page_size or ring_size(config))
    plans = [Plan(_requests(config, 6, length, random), **_mode(config, random)) for _ in range(count)]
    steps: list[Step] = [Tables(6, length, random.getrandbits(16)), *plans]
    return Scenario(component, config, steps, indices=IndexForm(stride=stride))


def _windows(layout: str, head_dim: int, strided: bool, random: Random) -> Scenario:
    config = config_of(WINDOWS, layout, size=pool_size(layout, 3, 300), head_dim=head_dim)
    ratio = config.compress_ratio
    requests = [Request(2, 256 - random.randrange(1, ratio), ratio + 3), Request(0, 0, ratio), Request(1, 255)]
    plans = [Plan(requests), Plan(requests[::2], on_device=True, padding=2), Plan(requests, decode=True)]
    steps: list[Step] = [Tables(3, 400, random.getrandbits(16)), *(Windows(plan, strided=strided) for plan in plans)]
    return Scenario(WINDOWS, config, steps, random.getrandbits(16))


def _cuts(layout: str, rounds: int, fields: dict[str, Any], sequences: dict[str, Any], random: Random) -> Scenario:
    """Each round is a prefill and a decode. The head size suits SGLang's own kernels unless `fields` sets it."""
    shape = config_of(PREFILL_PLAN, layout)
    ratio, ring, page = shape.compress_ratio, ring_size(shape), shape.swa_page_size or ring_size(shape)
    start = sequences.get("cached_pages", 0) * page
    committed = [start] * (2 if rounds < 8 else 3)
    steps: list[Step] = []
    for number in range(rounds):
        pieces: list[Piece] = []
        for at in random.sample(range(len(committed)), len(committed) - (number > 1 and random.random() < 0.3)):
            # Most pieces stop just before a row ends, so that the decode or the next draft finishes it.
            to_end = -(committed[at] + 2) % ratio + 1
            lengths = [to_end, to_end + ratio, random.randint(1, 2 * ratio + 2), random.randint(1, 4)]
            length = to_end if not pieces and number == 0 else random.choice(lengths)
            if ratio == 4 and number == 1 and at == 0:
                length = max(page - committed[at] % page - random.randint(1, 5), 1)  # On to the next page.
            pieces.append(Piece(at, length, random.choice([0, random.randint(1, ring)])))
            committed[at] += length
        mode = _mode(shape, random) if ratio == 4 or number > 1 else {}  # Long padded plans are slow to interpret.
        steps += [Advance(pieces, **mode), Advance([Piece(each.sequence) for each in pieces], True)]
        committed = [length + any(each.sequence == at for each in pieces) for at, length in enumerate(committed)]
    lengths = [length + ratio + random.randrange(ratio) for length in committed]
    steps.append(Advance([Piece(at, length) for at, length in enumerate(lengths)]))
    size = pool_size(layout, 2 * len(lengths), max(lengths) + ring)
    config = config_of(STEP, layout, size=size, **{"head_dim": 128 if ratio == 4 else 64} | fields)
    begin = Begin(lengths, seed=random.getrandbits(16), **sequences)
    return Scenario(STEP, config, [begin, *steps], random.getrandbits(16))
