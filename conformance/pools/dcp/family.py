"""The pools of decode context parallelism. Their traffic stores, reads, moves, retracts and offloads whole requests."""

from collections.abc import Iterator
from random import Random
from typing import Any

from kvconform.conformance.kit import (
    SLOT_16,
    Do,
    Examples,
    Family,
    Options,
    Traffic,
    Variant,
    past_16_bits,
    past_32_bits,
)
from kvconform.conformance.pools.dcp import operations as op
from kvconform.conformance.pools.dcp import stories
from kvconform.conformance.pools.dcp.components import DSA, HOST, MHA, MLA
from kvconform.conformance.pools.dcp.moves import (
    AskWriteRows,
    Attend,
    Drain,
    Offload,
    Release,
    Reload,
    Resume,
    Retract,
    Row,
    Shift,
    Store,
    Swap,
    page_width,
)
from kvconform.conformance.pools.moves import HUGE, Memory
from kvconform.contract.configs import DtypeName
from kvconform.engine.component import Component
from kvconform.engine.context import IndexForm
from kvconform.engine.scenario import Case, Level, Move, Scenario

_MEMORIES: list[Memory] = ["contiguous", "fused"]
_PAGES = 5
"""Traffic stays in a pool's last pages, whose slots a narrow integer or a short buffer gets wrong first."""


def _config(component: Component, random: Random, page_size: int, **fields: Any) -> Any:
    drawn: dict[str, Any] = {"size": _PAGES * page_size, "page_size": page_size, "dtype": "bfloat16", "layer_num": 2}
    drawn["start_layer"] = random.choice([0, 5])
    if component is MHA:
        drawn |= {"head_num": random.randint(1, 3), "head_dim": random.choice([3, 8, 72])}
    else:
        drawn |= {"kv_lora_rank": random.choice([4, 16]), "qk_rope_head_dim": random.choice([2, 8])}
    return component.config_type(**drawn | fields)


def _pages(random: Random, most: int) -> list[int]:
    return random.sample(range(-_PAGES, 0), random.randint(1, most))


def _requests(component: Component, random: Random, rounds: int, padding: int = 0, **fields: Any) -> Scenario:
    """Each round is a batch of two extends and a decode, and then a read, a move and a retraction of the first."""
    config = _config(component, random, **fields)
    width, steps = page_width(config), list[Move]()
    for _ in range(rounds):
        pages = [-1, *random.sample(range(-_PAGES, -1), _PAGES - 1)]
        first = Row(pages[1:3] if component is not DSA else pages[1:2], random.randint(1, width) % width)
        second, decoded = Row(pages[3:4], random.randrange(width)), Row(pages[:1])
        most = 2 * config.dcp_size + 1  # A batch has at most this many tokens of one request.
        pieces = [(row, max(len(row.slots(config)) - random.randint(2, most), 0)) for row in (first, second)]
        pieces.append((decoded, width - 1))
        layer = random.randrange(2)
        dtype: DtypeName | None = "bfloat16" if config.dtype.startswith("float8") else None
        scale, memory = 0.5 if dtype and component is MHA else None, random.choice(_MEMORIES)
        steps += [
            Retract(first),
            Store(pieces, layer, random.getrandbits(8), (padding,) * random.randint(-padding, 2), dtype, scale, memory),
            *(Attend(pieces, layer), AskWriteRows(second), Shift(first, pieces[0][1] - min(pieces[0][1], most))),
            Resume(random.randrange(-_PAGES + 1, 0), random.randrange(2)),
        ]
    return Scenario(component, config, steps, random.getrandbits(8))


def _batches(component: Component, random: Random, rounds: int, **fields: Any) -> Scenario:
    """The cheapest traffic: each round writes to the last page, with one store or one trip to the host and back."""
    config, steps = _config(component, random, **fields), list[Move]()
    for seed in range(rounds):
        last_tokens = Row([-1]), max(page_width(config) - 3, 0)
        steps += [Offload([0]), Reload(0, -1), Release(0)] if component is HOST else [Store([last_tokens], seed=seed)]
    return Scenario(component, config, steps, random.getrandbits(8))


def _nodes(component: Component, random: Random, rounds: int, taken: int = 0, **fields: Any) -> Scenario:
    """The first `taken` host rows of each rank are in use."""
    config = _config(component, random, **{"host_size": taken + 4 * fields["page_size"]} | fields)
    steps: list[Move] = [Do(op.Alloc(taken * config.dcp_size))] * bool(taken)
    for _ in range(rounds):
        steps += [Offload([-1, *_pages(random, 1)]), Swap(-random.randint(1, 4), -random.randint(1, 4))]
        steps += [Reload(random.randrange(4), -random.randint(1, 3)), Offload(_pages(random, 2))]
        steps += [Release(random.randrange(4)) for _ in range(random.randint(1, 2))]
    return Scenario(component, config, [*steps, Drain()], random.getrandbits(8))


def _sweeps() -> Iterator[Case]:
    """Every length of a backup up to two widened pages, and every range of positions."""
    sizes: list[tuple[int, int, Level]] = [(3, 1, "standard"), (2, 2, "deep"), (4, 2, "deep"), (8, 1, "deep")]
    for dcp_size, page_size, level in sizes:
        examples = Examples(MLA, _config(MLA, Random(0), page_size, dcp_size=dcp_size, layer_num=1), fill=0)
        count, name = 2 * dcp_size * page_size, f"{dcp_size}-ranks-page{page_size}"
        trips = [move for spare in range(count + 1) for move in (Retract(Row([3, 0], spare)), Resume(2))]
        yield examples.sweep(f"backup-lengths-{name}", *trips, level=level)
        ranges = [(start, length) for start in range(count + 1) for length in (*range(count + 1), 2**30 + 1)]
        starts, lens = map(list, zip(*ranges, strict=True))
        yield examples.sweep(f"ranges-{name}", Do(op.Lens(lens, starts)), Do(op.Lens(lens)), level=level)


def _long_requests() -> Iterator[Case]:
    """Ports have another kernel for a large batch, and cut a long CPU copy into chunks, such as SGLang's 8,192."""
    fields: dict[str, Any] = {"dcp_size": 3, "page_size": 128, "layer_num": 1, "kv_lora_rank": 4, "qk_rope_head_dim": 4}
    examples = Examples(MLA, _config(MLA, Random(0), **fields), fill=0)
    yield examples.sweep("a-batch-of-1025", Store([(Row([4, 0, 2], spare=127), 0)]))
    yield examples.sweep("a-backup-of-25000", Retract(Row([*range(66)], 344)), Resume(-1), level="deep", size=128 * 70)


def _variants(page_size: int, *more: tuple[str, Variant]) -> dict[str, Variant]:
    """With three ranks, neither a shift nor a mask can stand in for a division."""
    strided = IndexForm("int32", stride=2)
    made = {
        "3-ranks": Variant("standard", 1, IndexForm("int32"), dcp_size=3, page_size=page_size, dtype="float8_e4m3fn"),
        "2-ranks-strided": Variant(
            "deep" if page_size == 64 else "standard", 1, strided, dcp_size=2, page_size=page_size
        ),
    }
    for dcp_size, dtype in ((1, "float32"), (2, "float8_e5m2"), (4, "float16"), (6, "float32"), (8, "bfloat16")):
        page = page_size if page_size == 64 else {1: 4, 2: 16, 4: 1}.get(dcp_size, 2)
        made[f"{dcp_size}-ranks-long"] = Variant("deep", 8, dcp_size=dcp_size, page_size=page, dtype=dtype)
    return made | dict(more)


def _large(component: Component, page_size: int) -> dict[str, Variant]:
    """The slots pass 16 bits although no row does. A huge case has memory for one rank only."""
    wide, narrow = ("head_dim", "head_num") if component is MHA else ("kv_lora_rank", "qk_rope_head_dim")
    fields: dict[str, Any] = {"dcp_size": 2, "page_size": page_size, "layer_num": 1, narrow: 1}
    small, huge = {"size": SLOT_16 // 2 + 8 * page_size, wide: 1}, {"dcp_size": 1, "size": HUGE, wide: 2048}
    if component is MHA:
        huge["v_head_dim"] = 2
    if component is HOST:
        small["taken"] = SLOT_16 // 2
    return past_16_bits(1, **fields | small) | past_32_bits(1, **fields | huge)


_EIGHT = "8-ranks", Variant("standard", 1, dcp_size=8, page_size=1, layer_num=1)
_MINUS_1 = "padding-minus-1-long", Variant("deep", 8, dcp_size=3, page_size=2, padding=-1)
_LAYOUTS = [
    (f"{layout}-long", Variant("deep", 8, dcp_size=4, page_size=2, layout=layout))
    for layout in ("page_first", "page_first_direct", "page_first_kv_split")
]


def _traffic(component: Component, *more: tuple[str, Variant]) -> Iterator[Traffic]:
    """A DSA pool has SGLang's page size. At large sizes, the MLA pool makes the calls that all device pools share."""
    draw, page_size = _nodes if component is HOST else _requests, 64 if component is DSA else 2
    yield Traffic(component, draw, _variants(page_size, *more))
    yield Traffic(component, draw if component in (MLA, HOST) else _batches, {}, large=_large(component, page_size))
    small = {"dcp_size": 2, "size": page_size, "page_size": page_size, "layer_num": 1}
    yield Traffic(component, _batches, {}, options=Options(1, small))


FAMILY = Family(
    [MHA, MLA, DSA, HOST],
    [stories.cases, stories.illegal, _sweeps, _long_requests],
    [*_traffic(MHA, _MINUS_1), *_traffic(MLA, _EIGHT, _MINUS_1), *_traffic(DSA), *_traffic(HOST, *_LAYOUTS)],
)
