"""Short stories with literal numbers. They bind the reference too."""

from collections.abc import Iterator

from kvconform.conformance.allocators import operations as op
from kvconform.conformance.allocators.stories import extend
from kvconform.conformance.allocators.unified import operations as unified
from kvconform.conformance.allocators.unified.components import UNIFIED
from kvconform.conformance.kit import Examples, step
from kvconform.engine.scenario import Case

_SIZES = {"size": 8, "size_swa": 8, "page_size": 1, "full_layers": 1, "swa_layers": 1, "layer_bytes": 4}
"""Unless a story says otherwise, the buffer has pages 0 to 15, of one slot each on either side."""
_UNIFIED = Examples(UNIFIED, _SIZES, fill=0)


def cases() -> Iterator[Case]:
    yield _UNIFIED.story(
        "two-sides-grow-toward-each-other",
        step(op.Alloc(2), [1, 2], full_page_table=[[1, 14], [2, 15]], swa_page_table=[[1, 1], [2, 2]]),
        step(op.Alloc(6), None, available_size=5, full_available_size=6, swa_available_size=6),
        step(unified.FreeSwa([1, 2]), swa_page_table=[], available_size=6),
        step(unified.TranslateFull([2, 0, 3]), [15, 0, 0]),
        step(op.Alloc(6), [3, 4, 5, 6, 7, 8], available_size=0),
        step(unified.TranslateWindow([2, 3, 8]), [0, 2, 12]),
    )
    yield _UNIFIED.story(
        "one-side-outgrows-its-size",
        step(op.Alloc(7), [1, 2, 3, 4, 5, 6, 7]),
        step(unified.FreeSwa([1, 2, 3, 4, 5, 6, 7])),
        step(op.Alloc(4), [8, 9, 10, 11], full_available_size=-3, swa_available_size=0),
    )
    yield _UNIFIED.story(
        "an-eager-free-leaves-no-hole",
        step(op.Alloc(4), [1, 2, 3, 4], full_page_table=[[1, 12], [2, 13], [3, 14], [4, 15]]),
        step(op.Free([2, 1]), full_page_table=[[3, 14], [4, 15]], swa_page_table=[[3, 1], [4, 2]]),
        step(op.Free([4]), full_page_table=[[3, 15]], swa_page_table=[[3, 1]]),
        step(unified.Flush(), 0),
    )
    yield _UNIFIED.story(
        "holes-are-used-first",
        step(op.Alloc(3), [1, 2, 3]),
        step(op.Free([2]), full_page_table=[[1, 13], [3, 15]]),
        step(op.Alloc(3), [4, 5, 6], full_page_table=[[1, 13], [3, 15], [4, 14], [5, 12], [6, 11]]),
        lazy_compaction=True,
    )
    yield _UNIFIED.story(
        "a-flush-leaves-the-vacated-pages-as-holes",
        step(op.Alloc(5), [1, 2, 3, 4, 5]),
        step(unified.FreeSwa([5, 2, 1])),
        step(unified.Flush(), 2, swa_page_table=[[3, 2], [4, 1]]),
        step(op.Alloc(1), [6], swa_page_table=[[3, 2], [4, 1], [6, 4]]),
        lazy_compaction=True,
    )
    yield _UNIFIED.story(
        "a-refusal-moves-pages",
        step(op.Alloc(7), [1, 2, 3, 4, 5, 6, 7]),
        step(unified.FreeSwa([1, 2, 3, 4, 5, 6]), available_size=1, swa_page_table=[[7, 7]]),
        step(op.Alloc(4), None, available_size=3, swa_page_table=[[7, 1]]),
        lazy_compaction=True,
    )
    yield _UNIFIED.story(
        "a-group-never-holds-the-window-side",
        step(extend(8, 4), list(range(4, 16))),
        step(op.GroupBegin()),
        step(op.FreeSegment([8, 9], 4)),
        step(unified.FreeSwa([4, 5], 0), swa_page_table=[[2, 2], [3, 1]]),
        step(op.FreeFull([4])),
        step(op.Free([12]), full_page_table=[[1, 4], [2, 5], [3, 6]]),
        step(op.GroupEnd(), full_page_table=[], swa_page_table=[]),
        step(extend(1, 1, 1), [16, 20, 24]),
        step(op.Free([16, 20, 24])),
        step(extend(1, 1, 1), [12, 4, 8]),
        size=16,
        size_swa=12,
        page_size=4,
    )
    yield _UNIFIED.story(
        "a-window-page-changes-hands",
        step(op.Alloc(2), [1, 2]),
        step(unified.FreeSwa([1])),
        step(unified.Transfer([1], [2]), swa_page_table=[[1, 2]]),
        step(op.Free([2]), full_page_table=[[1, 14]], swa_page_table=[[1, 2]]),
        lazy_compaction=True,
    )
    yield _UNIFIED.story(
        "a-decode-at-page-size-1-takes-pages",
        step(op.Alloc(2), [1, 2]),
        step(op.AllocDecode([2, 2], [1, 2]), [3, 4]),
        step(op.Alloc(2), [5, 6]),
    )
    yield _UNIFIED.story(
        "more-window-layers-than-full-ones",
        step(op.Alloc(5), [3, 4, 5, 6, 7]),
        step(op.Free([3, 4, 5, 6, 7])),
        step(op.Alloc(5), [8, 9, 10, 11, 12], swa_page_table=[[8, 1], [9, 2], [10, 3], [11, 4], [12, 5]]),
        swa_layers=3,
    )
    yield _UNIFIED.story(
        "need-sort-has-no-effect",
        step(extend(4), [4, 5, 6, 7]),
        step(op.Free([4, 5, 6, 7])),
        step(extend(1, 0, 0), [8]),
        page_size=4,
        need_sort=True,
    )
