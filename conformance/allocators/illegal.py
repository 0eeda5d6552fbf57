"""Calls that break a precondition. With `debug` on, each is refused, and the drain shows that nothing moved."""

from collections.abc import Iterator

from kvconform.conformance.allocators import operations as op
from kvconform.conformance.allocators.components import PAGED, SWA, TOKEN
from kvconform.conformance.allocators.moves import Drain
from kvconform.conformance.kit import Examples
from kvconform.engine.component import Operation
from kvconform.engine.scenario import Call, Case, Step

ROW = Call(op.AllocExtend([0], [6], [-1]))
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


IN_A_GROUP: list[Operation | Step] = [
    *(Call(op.GroupBegin()), Call(op.FreeSegment([8, 9], 4))),
    *(op.Free([9]), op.AllocDecode([7], [9]), op.GroupBegin(), Call(op.GroupEnd())),
]

_PAGED = Examples(PAGED, {"size": 16, "page_size": 4}, [ROW], [Drain()])
_SWA = Examples(SWA, {"size": 16, "size_swa": 16, "page_size": 4}, [ROW], [Drain()])
_SWA_BY_TOKEN = Examples(SWA, {"size": 4, "size_swa": 4, "page_size": 1}, closing=[Drain()])


def cases() -> Iterator[Case]:
    token = Examples(TOKEN, {"size": 4}, [Call(op.Alloc(2))], [Drain()])
    yield token.illegal("wrong-slots", op.Free([1, 1]), op.Free([3]), op.Free([0]), op.Alloc(-1))
    yield from _PAGED.each_illegal({**PAGED_WRONG, "in-a-group": IN_A_GROUP})
    yield from _SWA.each_illegal({**PAGED_WRONG, **WINDOW_WRONG, "in-a-group": IN_A_GROUP})
    yield _SWA.illegal("page-without-a-peer", Call(op.FreeSwa([8])), op.AllocDecode([7], [9]))
    yield _PAGED.but(opening=[]).illegal("last-loc-past-the-pool", op.AllocDecode([5], [23]))
    grows = [op.AllocExtend([0], [1], [-1]), op.AllocDecode([1], [-1]), op.AllocExtendSwaTail([0], [1], [-1], 1)]
    yield _SWA_BY_TOKEN.illegal("extend-at-page-size-1", *grows)
    yield from _page_start_cases()
    yield from _nearly_illegal_cases()


def _nearly_illegal_cases() -> Iterator[Case]:
    empty: list[Operation] = [op.Free([]), op.FreeSegment([], 1), op.FreeSegments([]), op.AllocExtend([6], [6], [9])]
    window: list[Operation] = [op.FreeSwa([0]), op.FreeSwa([]), op.FreeFull([]), op.Translate([-1, 0, 19])]
    window += [op.FreeSwa([8]), op.FreeSegments([op.Piece([4, 5, 6, 7], 0), op.Piece([8], 4)])]
    dead = [op.FreeSwa([4, 8]), op.FreeFullSegments([op.Piece([8], 4)]), op.GroupBegin()]
    dead += [op.FreeFullSegments([op.Piece([4], 0)]), op.GroupEnd()]
    for debug, suffix in ((False, ""), (True, "-debug")):
        yield _PAGED.edge(f"empty-and-padding{suffix}", *empty, debug=debug)
        yield _SWA.edge(f"empty-and-padding{suffix}", *empty, *window, free_rule="anywhere", debug=debug)
        yield _SWA.edge(f"dead-side-by-page{suffix}", *dead, free_rule="page_start", debug=debug)


def _page_start_cases() -> Iterator[Case]:
    inside = [op.FreeSegment([9], 5), op.FreeSegments([op.Piece([4, 5], 0), op.Piece([6, 7], 2)])]
    yield _PAGED.illegal("segment-inside-a-page", *inside, free_rule="page_start")
    dead = [op.FreeSegments([op.Piece([4], 0), op.Piece([8], 4)]), op.FreeFullSegments([op.Piece([9], 5)])]
    name = "segment-inside-a-page-or-without-a-peer"
    yield _SWA.illegal(name, Call(op.FreeSwa([8])), *inside, *dead, free_rule="page_start")
    wrong = [op.Free([1, 2]), op.FreeSwa([1, 2]), op.FreeSegment([1, 2], 0)]
    no_peer = Call(op.Alloc(2)), Call(op.FreeSwa([2]))
    yield _SWA_BY_TOKEN.illegal("slot-without-a-peer", *no_peer, *wrong, free_rule="page_start")
