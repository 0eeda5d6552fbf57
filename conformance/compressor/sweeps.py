"""Every alignment around the edges that a plan depends on, and the limits of size."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import product
from random import Random
from typing import Any, get_args

from kvconform.conformance.compressor.components import DECODE_PLAN, PREFILL_PLAN, STEP, WINDOWS
from kvconform.conformance.compressor.layouts import LAYOUTS, config_of, pool_size
from kvconform.conformance.compressor.moves import Plan, Request, Tables, Windows
from kvconform.conformance.compressor.operations import FloatName
from kvconform.conformance.compressor.plans import ring_size, window_size
from kvconform.conformance.compressor.serving import Advance, Begin, Piece
from kvconform.engine.component import Component
from kvconform.engine.scenario import Case, Scenario, Step

MAX_TOKENS = 65535
MAX_DEVICE_BATCH = 1024
_ROWS = 3
_MODES: dict[str, dict[str, Any]] = {"host": {}, "graph": {"graph": True}, "device": {"on_device": True, "padding": 3}}


_STANDARD = {
    "edges-c4-legacy-graph",
    "edges-c4-page8-ring8-device",
    "edges-c4-page16-ring16-device",
    "edges-c128-page256-ring256-device",
    "65535-tokens-c4-page256-ring16-device",
    "65535-tokens-c128-legacy-host",
    "buffer-lens-c4-page16-ring16-float32-to-float32",
    "buffer-lens-c4-page16-ring16-float32-to-bfloat16",
    "buffer-lens-c4-page16-ring16-bfloat16-to-float16",
    "buffer-lens-c128-page256-ring256-bfloat16-to-float32",
    *(f"edges-{layout}-host" for layout in LAYOUTS),
    *(f"lengths-{layout}" for layout in LAYOUTS),
    "padded-c4-page16-ring16",
    "batch-sizes-c4-page16-ring16",
}
"""The others are deep."""


def _case(component: Component, name: str, build: Callable[..., Scenario], *args: Any) -> Case:
    return Case(f"{component.name}/sweep/{name}", "standard" if name in _STANDARD else "deep", partial(build, *args))


def cases() -> Iterator[Case]:
    for layout, fields in LAYOUTS.items():
        yield _case(DECODE_PLAN, f"lengths-{layout}", _every_length, layout)
        for mode in _MODES if fields["layout"] == "paged" else ("host", "graph"):
            yield _case(PREFILL_PLAN, f"edges-{layout}-{mode}", _sweep, _around_edges, layout, mode)
            yield _case(PREFILL_PLAN, f"65535-tokens-{layout}-{mode}", _most_tokens, layout, mode)
    for layout, mode in (("c4-page256-ring16", "host"), ("c128-legacy", "host"), ("c128-page256-ring256", "device")):
        yield _case(PREFILL_PLAN, f"all-{layout}-{mode}", _sweep, _every_alignment, layout, mode)
    for layout in ("c4-page16-ring16", "c128-page256-ring256"):
        yield _case(PREFILL_PLAN, f"padded-{layout}", _padded, layout)
        yield _case(PREFILL_PLAN, f"batch-sizes-{layout}", _batch_sizes, layout)
    for layout in ("c4-legacy", "c4-page16-ring16", "c128-legacy", "c128-page256-ring256"):
        for pool, tokens in product(("float32", "bfloat16"), get_args(FloatName)):
            yield _case(WINDOWS, f"buffer-lens-{layout}-{pool}-to-{tokens}", _every_buffer_len, layout, pool, tokens)
    for layout in ("c4-page256-ring8", "c128-page256-ring128"):
        yield _case(STEP, f"65535-tokens-{layout}", _longest_step, layout)


def _span(config: Any) -> int:
    """Positions up to here pass two edges of every kind."""
    return 2 * max(config.swa_page_size or 0, ring_size(config)) + window_size(config) // 2 + 2


def _around_edges(config: Any) -> Iterator[tuple[int, int]]:
    """Pairs of prefix and extend length. A small layout has room for all; otherwise both ends are near an edge."""
    ratio, ring, page, span = config.compress_ratio, ring_size(config), config.swa_page_size or 0, _span(config)
    near = range(-5, 5) if ratio == 4 else range(-1, 2)
    edges = {0, ratio, 2 * ratio, 3 * ratio, ring, 2 * ring, page, page + ratio, page + ring, 2 * page}
    points = range(span) if span < 64 else sorted({edge + step for edge in edges for step in near if edge + step >= 0})
    longest = ring + window_size(config) // 2 + 8 if span > 64 else span // 2 + 2
    yield from ((start, stop - start) for start in points for stop in points if start < stop <= start + longest)
    if page:  # From the end of one page to the end of the next.
        yield from ((page + step, page + more) for step in near if step <= 0 for more in (-1, 0, 4))
    pad = ring - window_size(config) + 2
    for length in {window_size(config) + step for step in (-1, 0, 1)} | {pad - 1, pad, pad + 1, 4, 5}:
        yield from ((stop - length, length) for stop in points if 0 < length <= stop)


def _every_alignment(config: Any) -> Iterator[tuple[int, int]]:
    """Each start in a ring or page, with each length to two past a window, and each that stops near its end."""
    period = max(ring_size(config), config.swa_page_size or 0)
    for start in range(period):
        to_the_end = range(max(period - start - 5, 1), period - start + 6)
        yield from ((start, length) for length in (*range(1, window_size(config) + 3), *to_the_end))


def _batches(pairs: Iterable[tuple[int, int]], random: Random) -> Iterator[list[Request]]:
    """Plans allow a row to repeat, so a few rows serve any number of requests."""
    shuffled = sorted(set(pairs))
    random.shuffle(shuffled)
    batch: list[Request] = []
    num_tokens = 0
    for start, length in shuffled:
        if len(batch) == MAX_DEVICE_BATCH or num_tokens + length > 1 << 15:
            yield batch
            batch, num_tokens = [], 0
        batch.append(Request(random.randrange(_ROWS), start, length))
        num_tokens += length
    yield batch


def _plans(config: Any, plans: list[Plan], random: Random) -> Scenario:
    requests = [request for plan in plans for request in plan.requests]
    num_rows, length = (
        max(each.row for each in requests) + 1,
        max(each.prefix_len + each.extend_len for each in requests),
    )
    component = PREFILL_PLAN if config.component == PREFILL_PLAN.name else DECODE_PLAN
    return Scenario(component, config, [Tables(num_rows, length, random.getrandbits(16)), *plans])


def _sweep(pairs: Any, layout: str, mode: str, random: Random) -> Scenario:
    config = config_of(PREFILL_PLAN, layout)
    return _plans(config, [Plan(batch, **_MODES[mode]) for batch in _batches(pairs(config), random)], random)


def _every_length(layout: str, random: Random) -> Scenario:
    config = config_of(DECODE_PLAN, layout)
    requests = [Request(random.randrange(_ROWS), position) for position in range(_span(config))]
    return _plans(config, [Plan(requests)], random)


def _most_tokens(layout: str, mode: str, random: Random) -> Scenario:
    """The last token finishes a row, so the largest `ragged_id` is in a compress entry."""
    requests = [Request(1, 0, 300), Request(0, 301, MAX_TOKENS - 300)]
    plan = Plan(requests, graph=mode == "graph", on_device=mode == "device")
    return _plans(config_of(PREFILL_PLAN, layout), [plan], random)


def _padded(layout: str, random: Random) -> Scenario:
    """SGLang takes a shortcut where all extends are equal and at most 32. It once walked the padding as tokens."""
    batches = [
        ([6], 2048),
        ([3, 3, 3], 10),
        ([32, 32], 64),
        ([33, 33], 128),
        ([5, 0, 1], 7),
        ([3] * 104 + [2] * 24, 384),
    ]
    plans = [
        Plan(
            [Request(at % _ROWS, 125 + at % 7, length) for at, length in enumerate(lengths)],
            graph=size % 2 == 1,
            on_device=True,
            padding=size - sum(lengths),
        )
        for lengths, size in [*batches, ([6], MAX_TOKENS)]
    ]
    return _plans(config_of(PREFILL_PLAN, layout), plans, random)


def _batch_sizes(layout: str, random: Random) -> Scenario:
    """Only device mode stops at 1,024 requests."""
    plans = [
        Plan([Request(row % 50, random.randrange(120, 130), random.randint(1, 4)) for row in range(size)], on_device=on)
        for size, on in ((33, True), (1024, True), (1025, False))
    ]
    return _plans(config_of(PREFILL_PLAN, layout), plans, random)


def _every_buffer_len(layout: str, pool: str, tokens: FloatName, random: Random) -> Scenario:
    ratio = LAYOUTS[layout]["compress_ratio"]
    size = pool_size(layout, _ROWS, 4 * ratio)
    config = config_of(WINDOWS, layout, size=size, head_dim=3 if ratio == 4 else 1, dtype=pool)
    ends = [ratio, 2 * ratio, 3 * ratio, 4 * ratio]
    pairs = [
        (end - length, length)
        for length in range(1, window_size(config) + 2)
        for end in (ends if ratio == 4 else [random.choice(ends[1:])])
        if length <= end
    ]
    steps: list[Step] = [Tables(_ROWS, 4 * ratio, random.getrandbits(16))]
    steps += [Windows(Plan(batch), tokens) for batch in _batches(pairs, random)]
    decoding = [Request(row, end - 1 - late) for row in range(_ROWS) for end in ends for late in (0, 1)]
    steps += [Windows(Plan(decoding, decode=True), tokens), Windows(Plan(decoding[-2:], graph=True), tokens)]
    return Scenario(WINDOWS, config, steps, random.getrandbits(16))


def _longest_step(layout: str, random: Random) -> Scenario:
    config = config_of(STEP, layout, size=pool_size(layout, 2, MAX_TOKENS + 128), head_dim=1)
    steps: list[Step] = [Begin([MAX_TOKENS], seed=random.getrandbits(16)), Advance([Piece(0, 3)])]
    return Scenario(STEP, config, [*steps, Advance([Piece(0, MAX_TOKENS)])], random.getrandbits(16))
