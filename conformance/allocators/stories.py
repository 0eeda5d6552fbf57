"""Short stories with literal numbers. They bind the reference too."""

from collections.abc import Iterator

from kvconform.conformance.allocators import operations as op
from kvconform.conformance.allocators.components import PAGED, SWA, TOKEN
from kvconform.conformance.kit import Examples, step
from kvconform.engine.scenario import Case


def extend(*lengths: int) -> op.AllocExtend:
    """Of empty rows."""
    return op.AllocExtend([0] * len(lengths), list(lengths), [-1] * len(lengths))


_TOKEN, _PAGED, _SWA = Examples(TOKEN), Examples(PAGED, {"page_size": 4}), Examples(SWA, {"page_size": 4})


def cases() -> Iterator[Case]:
    yield from _token_stories()
    yield from _paged_stories()
    yield from _merge_stories()
    yield from _swa_stories()
    yield from _page_start_stories()


def _token_stories() -> Iterator[Case]:
    yield _TOKEN.story(
        "freed-slots-go-to-the-back",
        step(op.Alloc(3), [1, 2, 3], available_size=2, size=5, size_full=5),
        step(op.Free([3, 1]), available_size=4),
        step(op.Alloc(5), None, available_size=4),
        step(op.Alloc(0), []),
        step(op.Free([])),
        step(op.Alloc(4), [4, 5, 3, 1], available_size=0),
        size=5,
    )
    yield _TOKEN.story(
        "released-slots-wait-for-a-merge",
        step(op.Alloc(3), [1, 2, 3]),
        step(op.Free([3, 1]), available_size=4),
        step(op.Alloc(1), [4]),
        step(op.Alloc(2), [1, 3]),
        step(op.Free([2])),
        step(op.Merge()),
        step(op.Alloc(1), [2]),
        need_sort=True,
        size=5,
    )
    yield _TOKEN.story(
        "a-group-holds-and-clear-drops-it",
        step(op.Alloc(3), [1, 2, 3]),
        step(op.GroupBegin()),
        step(op.Free([2]), available_size=0),
        step(op.Alloc(1), None),
        step(op.Clear(), available_size=3),
        step(op.Alloc(1), [1]),
        step(op.Free([1]), available_size=3),
        step(op.Alloc(3), [2, 3, 1]),
        size=3,
    )


def _paged_stories() -> Iterator[Case]:
    yield _PAGED.story(
        "two-requests-cross-page-edges",
        step(extend(5, 2), [4, 5, 6, 7, 8, 12, 13], available_size=52),
        step(op.AllocExtend([5, 2], [8, 5], [8, 13]), [9, 10, 11, 14, 15, 16], available_size=48),
        step(op.AllocDecode([9, 6], [11, 16]), [20, 17], available_size=44),
        size=64,
    )
    yield _PAGED.story(
        "free-sorts-and-segments-do-not",
        step(op.Alloc(16), list(range(4, 20))),
        step(op.Free([13, 5]), available_size=8),
        step(op.FreeSegment([19, 8], 3), available_size=16),
        step(extend(1, 1, 1, 1), [16, 8, 4, 12]),
        free_rule="anywhere",
        size=16,
    )
    yield _PAGED.story(
        "segments-share-a-page",
        step(extend(10), list(range(4, 14))),
        step(op.FreeSegments([op.Piece([4, 5, 6, 7, 8], 0), op.Piece([], 5), op.Piece([9, 10, 11, 12], 5)])),
        step(extend(1, 1, 1), [12, 4, 8], available_size=0),
        free_rule="anywhere",
        size=12,
    )
    yield _PAGED.story(
        "a-group-puts-segments-in-front",
        step(op.Alloc(16), list(range(4, 20))),
        step(op.GroupBegin()),
        step(op.FreeSegment([16], 0)),
        step(op.Free([12])),
        step(op.FreeSegment([8], 0)),
        step(op.Free([4]), available_size=0),
        step(op.GroupEnd(), available_size=16),
        step(extend(1, 1, 1, 1), [16, 8, 4, 12]),
        size=16,
    )
    yield _PAGED.story(
        "extend-past-the-pool", step(extend(9), None, available_size=8), step(extend(8), [*range(4, 12)]), size=8
    )
    yield _PAGED.story(
        "decode-with-no-free-page",
        step(op.Alloc(4), [4, 5, 6, 7]),
        step(op.AllocDecode([5], [7]), None, available_size=0),
        step(op.AllocDecode([3], [5]), [6]),
        size=4,
    )
    yield _PAGED.story(
        "decode-takes-pages-of-one-slot",
        step(op.Alloc(2), [1, 2]),
        step(op.AllocDecode([2, 2], [1, 2]), [3, 4], available_size=4),
        step(op.Alloc(2), [5, 6]),
        page_size=1,
        size=8,
    )
    yield _PAGED.story(
        "decode-takes-the-last-page",
        step(op.Alloc(8), list(range(4, 12))),
        step(op.AllocDecode([5, 2], [7, 8]), [12, 9], available_size=0),
        size=12,
    )
    yield _PAGED.story(
        "extend-inside-one-page",
        step(op.Alloc(4), [4, 5, 6, 7]),
        step(op.AllocExtend([1], [2], [4]), [5], available_size=12),
        step(op.AllocExtend([2], [2], [5]), []),
        size=16,
    )
    yield _PAGED.story(
        "a-batch-extends-inside-its-pages",
        step(op.Alloc(8), list(range(4, 12))),
        step(op.AllocExtend([1, 0, 1], [3, 5, 2], [4, -1, 8]), [5, 6, 12, 13, 14, 15, 16, 9], available_size=0),
        size=16,
    )
    yield _PAGED.story("a-partial-page-is-no-page", step(extend(9), None, available_size=8, size=11), size=11)


def _merge_stories() -> Iterator[Case]:
    """Page 1 is released and pages 2 to 4 are ready. Page 1 comes first only after a merge."""
    start = step(op.Alloc(4), [4, 5, 6, 7]), step(op.Free([4]), available_size=16)
    yield _PAGED.story(
        "merge-by-tokens",
        *start,
        step(extend(1, 1, 0), [4, 8]),  # The estimate is 2 // 4 + 3 + 1.
        need_sort=True,
        merge_rule="tokens",
        size=16,
    )
    yield _PAGED.story(
        "merge-by-tokens-per-request",
        *start,
        step(extend(1, 0, 0), [8]),  # 3 * ceil(1 / 4), which fits.
        step(extend(5, 0), [4, 5, 6, 7, 12]),  # 2 * ceil(5 / 4), which does not.
        need_sort=True,
        merge_rule="tokens_per_request",
        size=16,
    )
    yield _PAGED.story(
        "merge-by-exact-count",
        *start,
        step(extend(1, 1, 0), [8, 12]),
        step(op.AllocDecode([2, 2, 1], [8, 12, -1]), [9, 13, 16]),
        step(extend(1), [4]),
        need_sort=True,
        merge_rule="exact",
        size=16,
    )
    yield _PAGED.story(
        "a-refusal-may-merge",
        *start,
        step(op.Alloc(20), None),
        step(extend(1), [4]),
        need_sort=True,
        merge_rule="tokens",
        size=16,
    )


def _swa_stories() -> Iterator[Case]:
    yield _SWA.story(
        "a-refused-decode-keeps-no-page",
        step(extend(4, 4), list(range(4, 12)), size=12, size_full=16, size_swa=12),
        step(op.AllocDecode([5, 5], [7, 11]), None, full_available_size=8, swa_available_size=4),
        step(op.AllocDecode([5], [11]), [12], available_size=0),
        size=16,
        size_swa=12,
    )
    yield _SWA.story(
        "the-window-slides",
        step(extend(5), [4, 5, 6, 7, 8], swa_mapping=[[4, 4], [5, 5], [6, 6], [7, 7], [8, 8]]),
        step(op.FreeSwa([5]), swa_available_size=4, swa_mapping=[[8, 8]]),
        step(op.FreeSwa([5]), swa_available_size=4),
        step(op.AllocExtend([5], [9], [8]), [9, 10, 11, 12]),
        step(op.Translate([-1, 0, 4, 11, 12]), [-1, 0, 0, 11, 4]),
        step(op.Free([4, 8, 12]), full_available_size=16, swa_available_size=8, swa_mapping=[]),
        size=16,
        size_swa=8,
    )
    yield _SWA.story(
        "only-the-tail-gets-peers",
        step(op.AllocExtendSwaTail([0], [10], [-1], 6), None, full_available_size=16),
        step(op.AllocExtendSwaTail([0], [10], [-1], 2), list(range(4, 14)), swa_mapping=[[12, 4], [13, 5]]),
        step(op.FreeFullSegments([op.Piece([4, 5], 0), op.Piece([6, 7, 8], 2)]), full_available_size=12),
        free_rule="anywhere",
        size=16,
        size_swa=4,
    )
    yield _SWA.story(
        "a-group-ends-in-a-fixed-order",
        step(op.Alloc(3), [1, 2, 3]),
        step(op.GroupBegin()),
        step(op.FreeSwa([1]), swa_available_size=0, swa_mapping=[[2, 2], [3, 3]]),
        step(op.FreeFull([1])),
        step(op.Free([3, 2]), full_available_size=0, swa_mapping=[[2, 2], [3, 3]]),
        step(op.GroupEnd(), swa_mapping=[]),
        step(op.Alloc(3), [3, 2, 1], swa_mapping=[[1, 1], [2, 2], [3, 3]]),
        page_size=1,
        free_rule="anywhere",
        size=3,
        size_swa=3,
    )
    for rule, free_in_the_group in (("held", 0), ("at_once", 1)):
        yield _SWA.story(
            f"window-pages-in-a-group-{rule.replace('_', '-')}",
            step(op.Alloc(1), [1]),
            step(op.GroupBegin()),
            step(op.FreeSwa([1]), swa_available_size=free_in_the_group),
            step(op.GroupEnd(), swa_available_size=1),
            level="standard",
            page_size=1,
            peer_rule=rule,
            size=1,
            size_swa=1,
        )
    yield _SWA.story(
        "a-peer-changes-hands",
        step(op.Alloc(2), [1, 2]),
        step(op.FreeSwa([1])),
        step(op.SetMapping([1], [2]), swa_mapping=[[1, 2], [2, 2]]),
        step(op.ClearMapping([2]), swa_mapping=[[1, 2]], swa_available_size=1),
        step(op.Free([2, 1]), full_available_size=4, swa_available_size=2),
        page_size=1,
        free_rule="anywhere",
        size=4,
        size_swa=2,
    )


def _page_start_stories() -> Iterator[Case]:
    yield _SWA.story(
        "segments-keep-their-order-on-both-sides",
        step(extend(4, 4), list(range(4, 12))),
        step(op.Free([4])),
        step(op.AllocExtend([4], [5], [11]), [4]),
        step(op.FreeSegment([8, 9, 10, 11, 4], 0), swa_mapping=[]),
        step(extend(1), [8], swa_mapping=[[8, 8]]),
        free_rule="page_start",
        size=12,
        size_swa=12,
    )
    yield _SWA.story(
        "a-group-unmaps-at-once",
        step(extend(1, 1, 1), [4, 8, 12]),
        step(op.GroupBegin()),
        step(op.Free([4]), swa_mapping=[[8, 8], [12, 12]], swa_available_size=0),
        step(op.FreeSegment([12], 0), swa_mapping=[[8, 8]], full_available_size=0),
        step(op.Free([8])),
        step(op.GroupEnd(), available_size=12),
        # The segment's page is in front in the full pool, and behind the others in the window pool.
        step(extend(1, 1, 1), [12, 4, 8], swa_mapping=[[4, 8], [8, 12], [12, 4]]),
        free_rule="page_start",
        size=12,
        size_swa=12,
    )
