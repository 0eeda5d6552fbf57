"""The HiSparse allocators of DSA and DeepSeek-V4: their traffic, sweeps and illegal calls."""

from collections.abc import Hashable, Iterator
from dataclasses import replace
from itertools import product
from random import Random
from typing import Any, get_args

from kvconform.conformance.allocators import illegal, moves, search, window_moves
from kvconform.conformance.allocators import operations as op
from kvconform.conformance.allocators.hisparse import joined, stories
from kvconform.conformance.allocators.hisparse import operations as hisparse
from kvconform.conformance.allocators.hisparse.components import DSA, DSV4
from kvconform.conformance.allocators.hisparse.moves import (
    Buffers,
    Drain,
    LookUp,
    Offload,
    Prefill,
    PrefillToHost,
    Release,
    Reset,
    ReturnBuffer,
    TakeBuffer,
)
from kvconform.conformance.allocators.stories import extend
from kvconform.conformance.allocators.traffic import USUAL, Requests, past, variants
from kvconform.conformance.kit import (
    SLOT_16,
    Bounds,
    Examples,
    Family,
    Options,
    Search,
    Space,
    Traffic,
    Variant,
    Weights,
    past_16_bits,
    step,
    weighted,
)
from kvconform.contract.allocators.hisparse import HiSparseConfig, HiSparseDsv4Config
from kvconform.contract.configs import ExtendingConfig, MergeRule
from kvconform.engine.component import Component, Operation
from kvconform.engine.scenario import Case, Level, Scenario, Session, Step

Sweep = tuple[ExtendingConfig, list[Step]]


def _config(component: Component, device_pages: int, page_size: int, **fields: Any) -> ExtendingConfig:
    """The logical side has twice the device pool's pages."""
    size = device_pages * page_size
    if component is DSA:
        return HiSparseConfig(size=size, page_size=page_size, host_to_device_ratio=2, **fields)
    return HiSparseDsv4Config(size=3 * size, size_swa=2 * size, page_size=page_size, size_hisparse=size // 4, **fields)


def _draw(component: Component, random: Random, length: int, page_size: int, taken: int = 0, **fields: Any) -> Scenario:
    """The traffic starts once a prompt of `taken` tokens is on the device, so its own slots lie past those."""
    requests = Requests(random, page_size, num_requests := random.randint(2, 6))
    request, tokens, batch = requests.request, requests.length, requests.batch

    def chance(share: float) -> bool:
        return random.random() < share

    weights: Weights = {
        lambda: Prefill([(each, tokens()) for each in batch()]): 9,
        lambda: PrefillToHost([(each, tokens()) for each in batch()[:2]]): 1,
        lambda: TakeBuffer(request(), random.randint(1, 4)): 5,
        lambda: moves.decode(batch()): 3,
        lambda: ReturnBuffer(request(), chance(0.5)): 2,
        lambda: Offload(request(), random.randrange(3), chance(0.5)): 2,
        lambda: Release(request(), requests.pieces() if chance(0.5) else None): 5,
        lambda: Release(request(), side_by_side=True): 2,
        lambda: LookUp(batch()): 1,
        moves.ToggleGroup: 2,
        Reset: 0.2,
    }
    if component is DSV4:
        weights |= {
            lambda: window_moves.Slide(request(), tokens()): 2,
            lambda: window_moves.GrowWithTail(request(), tokens(), random.randrange(3)): 1,
            lambda: window_moves.LookUp(request()): 0.5,
        }
    elif page_size == 1:
        weights[lambda: moves.Reserve(request(), random.randrange(8))] = 4
    config = _config(component, num_requests * random.randint(3, 5) + taken // page_size, page_size, **fields)
    steps = weighted(random, weights, length)
    return Scenario(component, config, [*past(Prefill([(-1, taken)]), steps)] if taken else [*steps, Drain()])


def _draw_joined(component: Component, random: Random, length: int, **fields: Any) -> Scenario:
    """The traffic of an allocator that has its pool. It goes on after a `clear`, which must keep them joined."""
    drawn = _draw(component, random, length, **fields)
    steps = [*drawn.steps[: length // 2], Reset(), Prefill([(0, 9)]), *drawn.steps[length // 2 :]]
    return replace(drawn, config=joined.with_pool(drawn.config), steps=steps)


def _space(component: Component, page_size: int, **fields: Any) -> Space:
    growing = [Prefill([(0, page_size + 1)]), TakeBuffer(0, 1), moves.decode([0])]
    steps = [Reset(), *growing, ReturnBuffer(0), Offload(0), Release(0), moves.BeginGroup(), moves.EndGroup()]

    def state(session: Session) -> Hashable:
        return search.state(session), bool(session.memory(Buffers)[0])

    return Space(component, _config(component, 2, page_size, **fields), steps, state=state, closing=[Drain()])


def _lives(component: Component, page_size: int, lengths: range) -> Sweep:
    """Each prompt length with each buffer size, from prefill to release. Both pools end up whole."""
    shapes = list(product(lengths, (1, 2)))
    requests = range(len(shapes))
    steps: list[Step] = [
        Prefill([(each, length // 3) for each, (length, _) in enumerate(shapes)]),
        Prefill([(each, length - length // 3) for each, (length, _) in enumerate(shapes)]),
        *(TakeBuffer(each, shapes[each][1]) for each in requests),
        *[moves.decode(requests)] * 2,
        *(ReturnBuffer(each) for each in requests),
        moves.Finish(list(requests), shuffle=1),
    ]
    config = _config(component, device_pages := 4 * len(shapes), page_size)
    whole = step(
        op.Free([]),
        hisparse_mapping=[],
        logical_available_size=2 * device_pages * page_size,
        hisparse_available_size=device_pages * page_size // hisparse.ratio_of(config),
    )
    return config, [*steps, whole, Drain()]


def _alignments(component: Component, page_size: int) -> Sweep:
    """One batch with every prefix length and gain. The rows are freed while they are still mapped."""
    prefixes, gains = zip(*product(range(page_size + 2), repeat=2), strict=True)
    requests = list(range(len(gains)))
    steps: list[Step] = [Prefill(list(enumerate(prefixes))), Prefill(list(enumerate(gains))), LookUp(requests)]
    steps += [moves.Finish(requests[::2]), moves.ToggleGroup(), moves.Finish(requests[1::2], shuffle=1), Drain()]
    return _config(component, 3 * len(gains), page_size), steps


def _shared_pages(component: Component, page_size: int) -> Sweep:
    """Mapped rows, freed in two segments that meet at each position."""
    cuts = range(2 * page_size)
    frees = [moves.FinishInPieces(at, [(0, at), (0, 2 * page_size)]) for at in cuts]
    steps: list[Step] = [Prefill([(at, 2 * page_size - 1) for at in cuts]), *frees, Drain()]
    return _config(component, 2 * len(cuts), page_size, free_rule="anywhere"), steps


def _merge_threshold(component: Component, rule: MergeRule) -> Sweep:
    """Low device pages are released, and 0 to 7 high ones are ready. The mapping shows whether that pool merged."""
    steps: list[Step] = []
    for ready in range(8):
        taken = Prefill([(0, 4 * 8), (1, 8), (4, (11 - ready) * 8)])
        steps += [Reset(), taken, Release(0), Prefill([(1, 13), (2, 0), (3, 4)])]
    return _config(component, 16, 8, need_sort=True, merge_rule=rule), steps


def _sweeps() -> Iterator[Case]:
    sizes: list[tuple[Component, int, Level]] = [(DSA, 4, "standard"), (DSV4, 8, "standard")]
    sizes += [(DSA, 1, "deep"), (DSA, 16, "deep"), (DSV4, 4, "deep"), (DSV4, 16, "deep"), (DSV4, 32, "deep")]
    for component, page_size, level in sizes:
        lengths = range(0, 3 * page_size + 2, 1 if level == "deep" or component is DSA else 2)
        sweeps = {
            "lives": _lives(component, page_size, lengths),
            "extend": _alignments(component, page_size),
            "segment-cuts": _shared_pages(component, page_size),
        }
        for name, (config, steps) in sweeps.items():
            yield Examples(component, config).sweep(f"{name}-page{page_size}", *steps, level=level)
    for component, rule in product((DSA, DSV4), get_args(MergeRule)):
        level = "standard" if (component, rule) in ((DSA, "exact"), (DSV4, "tokens_per_request")) else "deep"
        config, steps = _merge_threshold(component, rule)
        yield Examples(component, config).sweep(f"merge-{rule.replace('_', '-')}", *steps, level=level)


def _illegal() -> Iterator[Case]:
    for component, ratio in ((DSA, 1), (DSV4, 4)):
        examples = Examples(component, _config(component, 4, 4), [illegal.ROW], [Drain()])
        page_size, keys = 4 // ratio, hisparse.keys_of([4, 5, 6, 7, 8, 9], ratio)
        wrong: dict[str, list[Operation]] = {
            **illegal.PAGED_WRONG,
            "buffer-does-not-fit": [hisparse.AllocBuffer(keys, 5 * page_size), hisparse.AllocBuffer([], 4 * page_size)],
            "wrong-buffer": [
                *(hisparse.AllocBuffer(keys, -page_size), hisparse.AllocBuffer([999], page_size)),
                *(hisparse.AllocBuffer(keys + keys, page_size), hisparse.AllocBuffer([-1], page_size)),
            ],
            "wrong-device-slots": [
                *(hisparse.FreeBuffer([999]), hisparse.FreeBuffer([4 * page_size])),
                *(hisparse.FreeBuffer([page_size, page_size]), hisparse.FreeHiSparse([7, 7])),
                *(hisparse.FreeHiSparse([-1]), hisparse.LastOnDevice([999]), hisparse.LastCompressed([-2])),
            ],
            "mapped-slot-left-out": [op.Free([4, 5, 6]), op.FreeSegment([4], 0)],
        }
        yield from examples.each_illegal(wrong)
        freed_twice = [hisparse.FreeHiSparse([7]), op.Free([4, 5, 6, 7]), hisparse.AllocBuffer(keys, page_size)]
        yield examples.illegal("entry-of-a-freed-page", step(hisparse.FreeBuffer([page_size])), *freed_twice)
        yield examples.but(config=_config(component, 4, 8), opening=[]).illegal(
            "part-of-a-device-page",
            *(step(extend(6)), step(hisparse.FreeHiSparse(list(range(8, 14))))),
            *(op.AllocExtend([6], [8], [13]), hisparse.AllocBuffer([], 1), op.Alloc(8)),
        )
    yield from examples.each_illegal({**illegal.WINDOW_WRONG, "in-a-group": illegal.IN_A_GROUP})


def _variants(*page_sizes: int) -> dict[str, Variant]:
    """The recorded traces take half of this family's time, so sorted traffic runs one level later."""
    made = variants(page_sizes)
    for name, variant in made.items():
        if name.endswith("-sorted"):
            variant.level = "standard" if variant.level == "smoke" else "deep"
    return made


FAMILY = Family(
    [DSA, DSV4],
    [stories.cases, _sweeps, _illegal],
    [
        *(
            Traffic(
                component,
                _draw,
                _variants(*sizes),
                USUAL,
                options=Options(10, page_size=sizes[::2]),
                large=past_16_bits(12, page_size=256, taken=taken),
            )
            for component, sizes, taken in ((DSA, (1, 2, 16, 256), SLOT_16), (DSV4, (4, 8, 16, 256), 4 * SLOT_16))
        ),
        *(
            Traffic(component, _draw_joined, {"joined-long": Variant("deep", 120, page_size=page_size)})
            for component, page_size in ((DSA, 64), (DSV4, 256))
        ),
    ],
    [
        Search(
            component,
            _space,
            Bounds(2, 2),
            Bounds(4, 6),
            {
                f"page{size}": {"page_size": size},
                f"page{size}-page-starts": {"page_size": size, "free_rule": "page_start"},
            },
        )
        for component, size in ((DSA, 2), (DSV4, 8))
    ],
)
