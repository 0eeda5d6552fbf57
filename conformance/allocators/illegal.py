"""Calls that break a precondition. With `debug` on, each is refused, and the drain shows that nothing moved."""

from collections.abc import Callable, Iterator, Sequence

from kvconform.conformance.allocators import operations as op
from kvconform.conformance.allocators.components import PAGED, SWA, TOKEN
from kvconform.conformance.allocators.moves import Drain
from kvconform.contract import PagedConfig, SwaConfig, TokenConfig
from kvconform.contract.configs import Config
from kvconform.engine.component import Component, Operation
from kvconform.engine.scenario import Call, Case, Move, Scenario

ROW = op.AllocExtend([0], [6], [-1])
"""At page size 4 it gives slots 4 to 9."""

PAGED_WRONG: dict[str, list[Operation]] = {
    "slot-out-of-range": [op.Free([4, 999]), op.Free([-1]), op.Free([0]), op.FreeSegment([996], 0)],
    "free-page": [op.Free([4, 12]), op.FreeSegments([op.Piece([4], 0), op.Piece([12], 4)])],
    "repeated-slot": [op.Free([4, 4]), op.FreeSegments([op.Piece([4], 0), op.Piece([4], 4)])],
    "misplaced-segment": [
        op.FreeSegment([4, 5], 1),
        op.FreeSegment([4, 9], 0),
        op.FreeSegments([op.Piece([8], 4), op.Piece([4], 0)]),
    ],
    "wrong-last-loc": [
        op.AllocExtend([6], [7], [8]),
        op.AllocDecode([7], [13]),
        op.AllocDecode([7], [997]),
        op.AllocDecode([7, 7], [9, 9]),
    ],
    "wrong-lengths": [
        op.AllocExtend([6], [5], [9]),
        op.AllocExtend([0, 0], [1, 1], [-1]),
        op.AllocExtend([], [], []),
        op.AllocDecode([0], [6]),
        op.Alloc(3),
    ],
}
WINDOW_WRONG: dict[str, list[Operation]] = {
    "full-side-before-peers": [op.FreeFull([4]), op.FreeFullSegments([op.Piece([8], 4)])],
    "wrong-tail": [
        op.AllocExtendSwaTail([0], [6], [-1], 3),
        op.AllocExtendSwaTail([0], [4], [-1], 8),
        op.AllocExtendSwaTail([0, 0], [4, 4], [-1, -1], 4),
    ],
    "wrong-mapping": [
        op.Translate([999]),
        op.FreeSwa([999]),
        op.ClearMapping([-1]),
        op.SetMapping([4], [12]),
        op.SetMapping([4, 5], [4]),
    ],
}


def refused(
    name: str,
    component: Component,
    config: Config,
    before: Sequence[Operation],
    wrong: Sequence[Operation],
    drain: Callable[[], Move] = Drain,
) -> Case:
    calls = [*map(Call, before), *(Call(operation, illegal=True) for operation in wrong)]
    closing = [Call(op.GroupEnd())] if op.GroupBegin() in before else []
    return Case.fixed(f"illegal/{name}", "standard", Scenario(component, config, [*calls, *closing, drain()]))


def refused_in_a_group(component: Component, config: Config, drain: Callable[[], Move] = Drain) -> Case:
    before = [ROW, op.GroupBegin(), op.FreeSegment([8, 9], 4)]
    wrong = [op.Free([9]), op.AllocDecode([7], [9]), op.GroupBegin()]
    return refused("in-a-group", component, config, before, wrong, drain)


def cases() -> Iterator[Case]:
    token = TokenConfig(size=4, debug=True)
    yield refused(
        "wrong-slots", TOKEN, token, [op.Alloc(2)], [op.Free([1, 1]), op.Free([3]), op.Free([0]), op.Alloc(-1)]
    )
    swa = SwaConfig(size=16, size_swa=16, page_size=4, debug=True)
    for component, config in ((PAGED, PagedConfig(size=16, page_size=4, debug=True)), (SWA, swa)):
        for name, wrong in (PAGED_WRONG | WINDOW_WRONG if component is SWA else PAGED_WRONG).items():
            yield refused(name, component, config, [ROW], wrong)
        yield refused_in_a_group(component, config)
    yield refused("page-without-a-peer", SWA, swa, [ROW, op.FreeSwa([8])], [op.AllocDecode([7], [9])])
    yield refused(
        "last-loc-past-the-pool", PAGED, PagedConfig(size=16, page_size=4, debug=True), [], [op.AllocDecode([5], [23])]
    )
    by_token = SwaConfig(size=4, size_swa=4, page_size=1, debug=True)
    grows = [op.AllocExtend([0], [1], [-1]), op.AllocDecode([1], [-1]), op.AllocExtendSwaTail([0], [1], [-1], 1)]
    yield refused("extend-at-page-size-1", SWA, by_token, [], grows)
    yield from _page_start_cases()
    yield from _nearly_illegal_cases()


def _nearly_illegal_cases() -> Iterator[Case]:
    """Legal calls at the edge of a check, with `debug` and without."""
    empty: list[Operation] = [op.Free([]), op.FreeSegment([], 1), op.FreeSegments([]), op.AllocExtend([6], [6], [9])]
    window: list[Operation] = [op.FreeSwa([0]), op.FreeSwa([]), op.FreeFull([]), op.Translate([-1, 0, 19])]
    window += [op.FreeSwa([8]), op.FreeSegments([op.Piece([4, 5, 6, 7], 0), op.Piece([8], 4)])]
    for debug in (False, True):
        name = f"edge/empty-and-padding{'-debug' * debug}"
        paged = PagedConfig(size=16, page_size=4, debug=debug)
        swa = SwaConfig(size=16, size_swa=16, page_size=4, free_rule="anywhere", debug=debug)
        yield Case.fixed(name, "standard", Scenario(PAGED, paged, [*map(Call, [ROW, *empty]), Drain()]))
        yield Case.fixed(name, "standard", Scenario(SWA, swa, [*map(Call, [ROW, *empty, *window]), Drain()]))
        swa = SwaConfig(size=16, size_swa=16, page_size=4, free_rule="page_start", debug=debug)
        dead = [ROW, op.FreeSwa([4, 8]), op.FreeFullSegments([op.Piece([8], 4)]), op.GroupBegin()]
        dead += [op.FreeFullSegments([op.Piece([4], 0)]), op.GroupEnd()]
        yield Case.fixed(
            f"edge/dead-side-by-page{'-debug' * debug}", "standard", Scenario(SWA, swa, [*map(Call, dead), Drain()])
        )


def _page_start_cases() -> Iterator[Case]:
    inside = [op.FreeSegment([9], 5), op.FreeSegments([op.Piece([4, 5], 0), op.Piece([6, 7], 2)])]
    paged = PagedConfig(size=16, page_size=4, free_rule="page_start", debug=True)
    yield refused("segment-inside-a-page", PAGED, paged, [ROW], inside)
    swa = SwaConfig(size=16, size_swa=16, page_size=4, free_rule="page_start", debug=True)
    dead = [op.FreeSegments([op.Piece([4], 0), op.Piece([8], 4)]), op.FreeFullSegments([op.Piece([9], 5)])]
    yield refused("segment-inside-a-page-or-without-a-peer", SWA, swa, [ROW, op.FreeSwa([8])], [*inside, *dead])
    swa = SwaConfig(size=4, size_swa=4, page_size=1, free_rule="page_start", debug=True)
    wrong = [op.Free([1, 2]), op.FreeSwa([1, 2]), op.FreeSegment([1, 2], 0)]
    yield refused("slot-without-a-peer", SWA, swa, [op.Alloc(2), op.FreeSwa([2])], wrong)
