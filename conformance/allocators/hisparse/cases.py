"""This family's part of the catalog."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from random import Random
from typing import Any, get_args

from kvconform.conformance.allocators import illegal, moves, window_moves
from kvconform.conformance.allocators import operations as op
from kvconform.conformance.allocators.hisparse import operations as hisparse
from kvconform.conformance.allocators.hisparse import stories
from kvconform.conformance.allocators.hisparse.components import DSA, DSV4
from kvconform.conformance.allocators.hisparse.moves import (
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
from kvconform.conformance.allocators.stories import extend, step
from kvconform.conformance.allocators.traffic import Traffic, traffic_cases
from kvconform.contract.allocators.hisparse import HiSparseConfig, HiSparseDsv4Config
from kvconform.contract.configs import ExtendingConfig, MergeRule
from kvconform.engine.component import Component, Operation
from kvconform.engine.context import IndexForm
from kvconform.engine.scenario import Case, Level, Scenario, Step

COMPONENTS = [DSA, DSV4]


def cases() -> Iterator[Case]:
    yield from stories.cases()
    yield from _sweeps()
    for component, page_sizes in ((DSA, (1, 2, 16, 256)), (DSV4, (4, 8, 16, 256))):
        for case in traffic_cases(component, partial(_traffic, component), page_sizes):
            # The recorded traces take half of this family's time, so sorted traffic runs one level later.
            later: Level = "standard" if case.level == "smoke" else "deep"
            yield replace(case, level=later) if case.id.endswith("-sorted") else case
    yield from _illegal()


def _config(component: Component, device_pages: int, page_size: int, **fields: Any) -> ExtendingConfig:
    """The logical side has twice the device pool's pages."""
    size = device_pages * page_size
    if component is DSA:
        return HiSparseConfig(size=size, page_size=page_size, host_to_device_ratio=2, **fields)
    return HiSparseDsv4Config(size=3 * size, size_swa=2 * size, page_size=page_size, size_hisparse=size // 4, **fields)


def _traffic(
    component: Component, page_size: int, need_sort: bool, length: int, form: IndexForm, random: Random
) -> Scenario:
    traffic = Traffic(random, page_size, num_requests := random.randint(2, 6))
    request, tokens, batch = traffic.request, traffic.length, traffic.batch

    def chance(share: float) -> bool:
        return random.random() < share

    traffic.weights = {
        lambda: Prefill([(each, tokens()) for each in batch()]): 9,
        lambda: PrefillToHost([(each, tokens()) for each in batch()[:2]]): 1,
        lambda: TakeBuffer(request(), random.randint(1, 4)): 5,
        lambda: moves.decode(batch()): 3,
        lambda: ReturnBuffer(request(), chance(0.5)): 2,
        lambda: Offload(request(), random.randrange(3), chance(0.5)): 2,
        lambda: Release(request(), traffic.pieces() if chance(0.5) else None): 5,
        lambda: Release(request(), side_by_side=True): 2,
        lambda: LookUp(batch()): 1,
        moves.ToggleGroup: 2,
        Reset: 0.2,
    }
    if component is DSV4:
        traffic.weights |= {
            lambda: window_moves.Slide(request(), tokens()): 2,
            lambda: window_moves.GrowWithTail(request(), tokens(), random.randrange(3)): 1,
            lambda: window_moves.LookUp(request()): 0.5,
        }
    elif page_size == 1:
        traffic.weights[lambda: moves.Reserve(request(), random.randrange(8))] = 4
    config = _config(component, num_requests * random.randint(3, 5), page_size, need_sort=need_sort)
    return Scenario(component, config, [*traffic.draw(length), Drain()], indices=form)


def _lives(component: Component, page_size: int, lengths: range) -> Scenario:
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
    return Scenario(component, config, [*steps, whole, Drain()])


def _alignments(component: Component, page_size: int) -> Scenario:
    """One batch with every prefix length and gain. The rows are freed while they are still mapped."""
    prefixes, gains = zip(*product(range(page_size + 2), repeat=2), strict=True)
    requests = list(range(len(gains)))
    steps: list[Step] = [Prefill(list(enumerate(prefixes))), Prefill(list(enumerate(gains))), LookUp(requests)]
    steps += [moves.Finish(requests[::2]), moves.ToggleGroup(), moves.Finish(requests[1::2], shuffle=1), Drain()]
    return Scenario(component, _config(component, 3 * len(gains), page_size), steps)


def _shared_pages(component: Component, page_size: int) -> Scenario:
    """Mapped rows, freed in two segments that meet at each position."""
    cuts = range(2 * page_size)
    frees = [moves.FinishInPieces(at, [(0, at), (0, 2 * page_size)]) for at in cuts]
    steps = [Prefill([(at, 2 * page_size - 1) for at in cuts]), *frees, Drain()]
    return Scenario(component, _config(component, 2 * len(cuts), page_size, free_rule="anywhere"), steps)


def _merge_threshold(component: Component, rule: MergeRule) -> Scenario:
    """Low device pages are released, and 0 to 7 high ones are ready. The mapping shows whether that pool merged."""
    steps: list[Step] = []
    for ready in range(8):
        taken = Prefill([(0, 4 * 8), (1, 8), (4, (11 - ready) * 8)])
        steps += [Reset(), taken, Release(0), Prefill([(1, 13), (2, 0), (3, 4)])]
    return Scenario(component, _config(component, 16, 8, need_sort=True, merge_rule=rule), steps)


def _sweeps() -> Iterator[Case]:
    sizes: list[tuple[Component, int, Level]] = [(DSA, 4, "standard"), (DSV4, 8, "standard")]
    sizes += [(DSA, 1, "deep"), (DSA, 16, "deep"), (DSV4, 4, "deep"), (DSV4, 16, "deep"), (DSV4, 32, "deep")]
    for component, page_size, level in sizes:
        lengths = range(0, 3 * page_size + 2, 1 if level == "deep" or component is DSA else 2)
        yield Case.fixed(f"sweep/lives-page{page_size}", level, _lives(component, page_size, lengths))
        yield Case.fixed(f"sweep/extend-page{page_size}", level, _alignments(component, page_size))
        yield Case.fixed(f"sweep/segment-cuts-page{page_size}", level, _shared_pages(component, page_size))
    for component, rule in product((DSA, DSV4), get_args(MergeRule)):
        level = "standard" if (component, rule) in ((DSA, "exact"), (DSV4, "tokens_per_request")) else "deep"
        yield Case.fixed(f"sweep/merge-{rule.replace('_', '-')}", level, _merge_threshold(component, rule))


def _illegal() -> Iterator[Case]:
    for component, ratio in ((DSA, 1), (DSV4, 4)):
        config = _config(component, 4, 4, debug=True)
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
        for name, operations in wrong.items():
            yield illegal.refused(name, component, config, [illegal.ROW], operations, Drain)
        freed_twice = [hisparse.FreeHiSparse([7]), op.Free([4, 5, 6, 7]), hisparse.AllocBuffer(keys, page_size)]
        before = [illegal.ROW, hisparse.FreeBuffer([page_size])]
        yield illegal.refused("entry-of-a-freed-page", component, config, before, freed_twice, Drain)
        row = list(range(8, 14))
        before = [extend(6), hisparse.FreeHiSparse(row)]
        wrong_at_8 = [op.AllocExtend([6], [8], [13]), hisparse.AllocBuffer([], 1), op.Alloc(8)]
        config_at_8 = _config(component, 4, 8, debug=True)
        yield illegal.refused("part-of-a-device-page", component, config_at_8, before, wrong_at_8, Drain)
    for name, operations in illegal.WINDOW_WRONG.items():
        yield illegal.refused(name, DSV4, config, [illegal.ROW], operations, Drain)
    yield illegal.refused_in_a_group(DSV4, config, Drain)
