"""The planners and the step of the compressor. Their traffic has batches as a server forms them."""

from collections.abc import Iterator
from itertools import product
from random import Random
from typing import Any

from kvconform.conformance.compressor import copies, illegal, stories, sweeps
from kvconform.conformance.compressor.components import DECODE_PLAN, PREFILL_PLAN, STEP, WINDOWS
from kvconform.conformance.compressor.layouts import LAYOUTS, config_of, pool_size
from kvconform.conformance.compressor.moves import Plan, Request, Tables, Windows
from kvconform.conformance.compressor.plans import ring_size, window_size
from kvconform.conformance.compressor.serving import Advance, Begin, Piece
from kvconform.conformance.kit import SLOT_16, Family, Options, Traffic, Variant, past_16_bits
from kvconform.engine.component import Component
from kvconform.engine.context import IndexForm
from kvconform.engine.scenario import LEVELS, Level, Scenario, Step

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


def _plans(
    component: Component, random: Random, count: int, layout: str, skipped_pages: int = 0, **fields: Any
) -> Scenario:
    config = config_of(component, layout, **fields)
    length = 3 * (config.swa_page_size or ring_size(config))
    plans = [Plan(_requests(config, 6, length, random), **_mode(config, random)) for _ in range(count)]
    steps: list[Step] = [Tables(6, length, random.getrandbits(16), 0, skipped_pages), *plans]
    return Scenario(component, config, steps)


def _windows(
    component: Component, random: Random, _: int, layout: str, strided: bool, skipped_pages: int = 0, **fields: Any
) -> Scenario:
    config = config_of(
        component, layout, size=pool_size(layout, 3, 300 if layout in _SERVED else 400, skipped_pages), **fields
    )
    ratio = config.compress_ratio
    requests = [Request(2, 256 - random.randrange(1, ratio), ratio + 3), Request(0, 0, ratio), Request(1, 255)]
    plans = [
        Plan(requests),
        Plan(requests[::2], on_device=config.layout == "paged", padding=2),
        Plan(requests, decode=True),
    ]
    steps: list[Step] = [
        Tables(3, 400, random.getrandbits(16), 0, skipped_pages),
        *(Windows(plan, strided=strided) for plan in plans),
    ]
    return Scenario(component, config, steps, random.getrandbits(16))


def _cuts(
    component: Component, random: Random, rounds: int, layout: str, sequences: dict[str, Any], **fields: Any
) -> Scenario:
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
    size = pool_size(layout, 2 * len(lengths), max(lengths) + ring, sequences.get("skipped_pages", 0))
    config = config_of(component, layout, size=size, **{"head_dim": 128 if ratio == 4 else 64} | fields)
    begin = Begin(lengths, seed=random.getrandbits(16), **sequences)
    return Scenario(component, config, [begin, *steps], random.getrandbits(16))


def _plan_variants() -> Iterator[tuple[str, Variant]]:
    for layout in LAYOUTS:
        if layout in _SERVED:
            yield layout, Variant("smoke", 3, layout=layout)
        if layout in ("c4-legacy", "c4-page8-ring8"):
            yield f"{layout}-strided", Variant("standard", 2, IndexForm(stride=3), layout=layout)
        yield f"{layout}-long", Variant("deep", 60, layout=layout)


def _cuts_variants() -> Iterator[tuple[str, Variant]]:
    def variant(layout: str, suffix: str, rounds: int, fields: Any, sequences: Any) -> tuple[str, Variant]:
        name = f"{layout}-{suffix}"
        level: Level = "smoke" if name == "c4-page256-ring8-float32" else "standard" if name in _STANDARD else "deep"
        return name, Variant(level, rounds, layout=layout, sequences=sequences, **fields)

    for layout, dtype in product(LAYOUTS, ("float32", "bfloat16")):
        yield variant(layout, dtype, 2, {"dtype": dtype}, {"dtype": dtype})
        yield variant(layout, f"{dtype}-long", 16, {"dtype": dtype}, {"dtype": dtype})
    for layout, (suffix, changes) in product(_SERVED, _VARIANTS.items()):
        yield variant(layout, suffix, 1, *changes)
    for layout in ("c4-page8-ring8", "c4-page256-ring16"):
        yield variant(layout, "cached-prefix", 1, {}, {"cached_pages": 1})


def _window_variants() -> Iterator[tuple[str, Variant]]:
    for layout, level, head_dim in zip(_SERVED, LEVELS[1:], (512, 128), strict=True):
        yield layout, Variant("deep", 1, layout=layout, strided=False, head_dim=head_dim)
        yield f"{layout}-strided", Variant(level, 1, layout=layout, strided=True, head_dim=5)


_PAIRED = ("c4-legacy", "c4-page16-ring16", "c128-legacy", "c128-page256-ring256")
"""Each ratio is here in each layout, with rings that leave room for speculation."""
_DENSE = "c4-page8-ring8"
"""In this layout each slot of the window has a slot in the state pool."""
_SKIP: dict[str, Any] = {"skipped_pages": SLOT_16 // 8}
FAMILY = Family(
    [DECODE_PLAN, PREFILL_PLAN, STEP, WINDOWS],
    [stories.cases, sweeps.cases, illegal.cases, copies.cases],
    [
        *(
            Traffic(
                planner,
                _plans,
                dict(_plan_variants()),
                options=Options(1, layout=_PAIRED),
                large=past_16_bits(2, layout=_DENSE, **_SKIP),
            )
            for planner in (DECODE_PLAN, PREFILL_PLAN)
        ),
        Traffic(
            STEP,
            _cuts,
            dict(_cuts_variants()),
            kind="cuts",
            options=Options(1, {"sequences": {}, "head_dim": 4}, layout=_PAIRED),
            large=past_16_bits(1, layout=_DENSE, sequences=_SKIP, head_dim=4),
        ),
        Traffic(
            WINDOWS,
            _windows,
            dict(_window_variants()),
            options=Options(1, {"strided": False, "head_dim": 4}, layout=_PAIRED),
            large=past_16_bits(1, layout=_DENSE, strided=False, head_dim=4, **_SKIP),
        ),
    ],
)
