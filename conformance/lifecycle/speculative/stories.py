"""Stories with literal numbers, and illegal calls."""

from collections.abc import Iterator

from kvconform.conformance.kit import Examples, step
from kvconform.conformance.lifecycle.speculative import operations as op
from kvconform.conformance.lifecycle.speculative.components import SPECULATIVE
from kvconform.conformance.lifecycle.speculative.operations import UNSET
from kvconform.engine.component import Operation
from kvconform.engine.scenario import Case

_EXAMPLES = Examples(SPECULATIVE, {"size": 60, "page_size": 4, "max_requests": 3, "max_context_len": 12}, fill=0)

_TWO_ROWS = step(op.Reserve([3, 1], [0, 0], [8, 4], [20, 21, 22, 23, 8, 9, 10, 11, 40, 41, 42, 43]))
_WINDOWS = [23, 8, 9, 10, 40, 41, 42, 43]
"""The four slots of row 3 from position 3, and those of row 1 from position 0."""


def stories() -> Iterator[Case]:
    yield _EXAMPLES.story(
        "accepted-tokens-move-to-the-front",
        _TWO_ROWS,
        step(op.WriteKv(_WINDOWS, [1, 2, 3, 4, 5, 6, 7, 8])),
        step(
            op.MoveAccepted([[0, 2, 3], [4, 7, -1]], _WINDOWS, [2, 1], [3, 1], [3, 0]),
            {"targets": [8, 9, 41], "sources": [9, 10, 43]},
            kv={"23": 1, "8": 3, "9": 4, "10": 4, "40": 5, "41": 8, "42": 7, "43": 8},
        ),
    )
    yield _EXAMPLES.story(
        "each-branch-gets-the-partial-page",
        step(op.Reserve([2], [0], [12], [20, 21, 22, 23, 8, 9, 10, 11, 40, 41, 42, 43])),
        step(op.WriteKv([8], [5])),
        step(
            op.PrepareDraft([2], [5], 2, 2),
            {"out_cache_loc": [9, 10, 41, 42], "targets": [40], "sources": [8]},
            kv={"8": 5, "40": 5},
        ),
        step(op.PrepareDraft([2], [4], 2, 2), {"out_cache_loc": [8, 9, 40, 41], "targets": [], "sources": []}),
    )
    standard = _EXAMPLES.but(opening=[_TWO_ROWS])
    yield standard.story(
        "a-window-is-a-run-of-its-row",
        step(op.ReadWindows([3, 1], [3, 0], 4), _WINDOWS),
        step(op.ReadRuns([1, 2, 3], [2, 12, 3], [4, 12, 6], 3), [42, 43, 23, 8, 9]),
        step(op.ReadContiguous([3, 1], [3, 0], 2, 2), _WINDOWS),
        level="standard",
    )
    yield standard.story(
        "only-the-prefix-is-copied",
        step(op.CopyTails([3], [0], [2], [1], 2), {"targets": [8, 9], "sources": [20, 21]}),
        step(op.CopyTails([3], [0], [2], [1], 1), {"targets": [], "sources": []}),
        level="standard",
    )
    yield standard.story(
        "a-reserve-may-be-empty-or-leave-slots-over",
        step(op.Reserve([1, 3], [4, 12], [4, 12], [])),
        step(op.Reserve([1, 3], [4, 12], [4, 12], [50])),
        step(op.Reserve([2, 3, 1], [0, 7, 4], [0, 9, 4], [50, 51, 52, 53])),
        step(op.ReadRuns([3], [6], [9], 3), [10, 50, 51]),
        level="standard",
    )
    yield standard.story(
        "no-draft-or-every-draft-is-accepted",
        step(op.FillAccepted([[-1, -1], [-1, -1]], _WINDOWS), [UNSET] * 4),
        step(op.FillAccepted([[0, -1], [-1, 7]], _WINDOWS), [23, 43, UNSET, UNSET]),
        step(op.MoveAccepted([[0, -1], [4, -1]], _WINDOWS, [0, 0], [3, 1], [3, 0]), {"targets": [], "sources": []}),
        step(op.MoveAccepted([[0, 1, 2, 3], [4, 5, 6, 7]], _WINDOWS, [3, 3], [3, 1], [3, 0]), kv={}),
        level="standard",
    )
    yield standard.story(
        "a-reused-row-keeps-its-new-tokens",
        step(op.FillFronts([2, 1], _WINDOWS), [23, 8, 40, *[UNSET] * 5]),
        step(op.FillFronts([0, 4], _WINDOWS), [40, 41, 42, 43, *[UNSET] * 4]),
        step(op.Reserve([3], [0], [8], [48, 49, 50, 51, 52, 53, 54, 55])),
        step(
            op.MoveAfterReuse([[0, 3], [4, -1]], _WINDOWS, [1, 0], [3, 1], [3, 0], reused_rows=[3]),
            {"targets": [8], "sources": [10]},
        ),
        level="standard",
    )
    yield _EXAMPLES.story(
        "the-last-accepted-page-is-kept",
        step(
            op.CountSpare([3, 0], _WINDOWS, [0, 4, 6], [0, 1], 4),
            {"src_cache_loc": [23, 40, 42], "tgt_cache_loc": [0, 0, 0], "to_free_num_slots": [3, 0]},
        ),
        step(
            op.SplitWindows([0, 1], [3, 0], _WINDOWS, 4), {"tgt_cache_loc": [23, 40, 41], "to_free_slots": [8, 9, 10]}
        ),
        step(op.FilterFinished([23, 40, 41], [0, 1], [0, 2]), [40, 41]),
        step(op.AlignMask([3, 0], [0, 1, 1, 1, 0, 0, 1, 1], 4), [0, 1, 1, 1, 0, 0, 0, 0]),
        level="standard",
    )


def illegal() -> Iterator[Case]:
    def move(paths: list[list[int]], num_correct: list[int], slots: list[int] = _WINDOWS) -> Operation:
        return op.MoveAccepted(paths, slots, num_correct, [3, 1], [3, 0])

    wrong: dict[str, list[Operation]] = {
        "past-the-row": [
            *(op.Reserve([1, 2], [0, start], [1, start + 2], [4, 5, 6]) for start in (-1, 11)),
            *(op.ReadRuns([1], [11], [13], 2), op.ReadWindows([1], [9], 4), op.ReadContiguous([1], [9], 2, 2)),
            *(op.PrepareDraft([3], [seq_len], topk, 2) for seq_len, topk in ((11, 1), (7, 2), (8, 2), (-1, 2))),
            *(op.CopyTails([3], [8], [1], [1], 2), op.CopyTails([3], [0], [4], [1], 2)),
        ],
        "wrong-rows": [
            *(op.Reserve([1, row], [0, 0], [1, 1], [4, 5]) for row in (-1, 1, 4)),
            *(op.ReadWindows([4], [0], 1), op.PrepareDraft([4], [1], 2, 1)),
        ],
        "wrong-sizes": [
            *(op.Reserve([], [], [], []), op.Reserve([1], [0, 0], [1], [4]), op.Reserve([1], [0], [2], [4])),
            *(op.Reserve([1], [2], [1], [4]), op.ReadRuns([1], [0], [3], 2), op.ReadWindows([1], [0], 0)),
            *(op.ReadContiguous([1], [0], 0, 1), op.PrepareDraft([1], [0], 2, 0), op.CopyTails([3], [0], [1], [0], 2)),
            *(op.FillFronts([1, 1, 1], _WINDOWS), op.FillFronts([5, 0], _WINDOWS), op.FillFronts([-1, 1], _WINDOWS)),
        ],
        "wrong-accept-indices": [
            *(op.FillAccepted([[0, index]], _WINDOWS) for index in (-2, 8)),
            *(move([[0, 4], [4, 5]], [1, 1]), move([[0, 2], [4, -1]], [1, 1]), move([[0, 2], [4, 6]], [1, 0])),
            *(move([[0, 2], [-1, -1]], [1, -1]), move([[0, 2], [4, 6]], [1, 2]), move([[0, 2]], [1])),
            move([[0], [4]], [0, 0], _WINDOWS[:7]),
        ],
        "wrong-spare-slots": [
            *(op.CountSpare([3, 0], _WINDOWS, [0, -1], [0, 0], 4), op.CountSpare([3, 0], _WINDOWS, [0, 4], [0, 4], 4)),
            *(op.SplitWindows([0, 0], [5, 0], _WINDOWS, 4), op.SplitWindows([0, 0], [0, 0], _WINDOWS, 3)),
            *(op.AlignMask([3], [1, 1], 2), op.AlignMask([3], [0, 1, 1], 2), op.AlignMask([-1], [0, 1], 2)),
            *(op.FilterFinished([4, 5], [0, 0], [2, 0]), op.FilterFinished([4, 5], [1, 0], [1, 0])),
        ],
    }
    yield from _EXAMPLES.but(opening=[_TWO_ROWS]).each_illegal(wrong)
