"""The right outcome of each lifecycle defect of SGLang 0.5.19."""

from collections.abc import Iterator

from kvconform.conformance.kit import step
from kvconform.conformance.lifecycle import operations as op
from kvconform.conformance.lifecycle.stories import admitted, lengths, prefilled, span, story
from kvconform.engine.scenario import Case


def cases() -> Iterator[Case]:
    # SGLang keeps 4 live units before the key's end, so its own match misses, and the slots get two owners.
    yield story(
        "defect-window-does-not-fit-the-page",
        *prefilled("a", span(1, 15), 16),
        step(op.CacheUnfinished("a"), span(4, 18), requests=lengths(12, 15, 15, swa_evicted=4), swa_protected_size=8),
        step(op.Release("a"), evictable_size=12, full_available_size=20),
        *admitted("b", span(1, 13), match=span(4, 15)),
        level="smoke",
        size_swa=32,
        sliding_window_size=6,
    )
    # SGLang frees from the prompt's end, and so frees slots 9 to 11, which the tree owns.
    yield story(
        "defect-stripped-reasoning-after-a-retraction",
        *prefilled("a", [1, 2, 3], 4),
        step(op.Decode(["a"], [5]), [4]),
        step(op.Decode(["a"], [6]), [5]),
        step(op.Release("a", is_insert=False), available_size=32),
        step(op.Admit("a"), []),
        step(op.Extend(["a"], [6], [7]), span(6, 11)),
        step(op.CacheUnfinished("a"), span(6, 11), protected_size=6),
        step(op.Decode(["a"], [8]), [12]),
        step(op.Release("a", reasoning=True), evictable_size=6, available_size=26),
        level="smoke",
        page_size=1,
        strip_thinking_cache=True,
    )
    # SGLang starts the second chunk at position 0 again, and the first chunk's pages leak.
    yield story(
        "defect-chunks-that-skip-the-tree",
        *admitted("a", span(1, 10), skip_radix_cache_insert=True),
        step(op.Extend(["a"], [6], [None]), span(4, 9)),
        step(op.CacheUnfinished("a", chunked=True), span(4, 9), protected_size=0),
        step(op.Extend(["a"], [10], [11]), span(10, 13)),
        step(op.Release("a"), evictable_size=0, available_size=32),
        level="smoke",
    )
    # SGLang keeps the row, and the release then fails an assertion.
    yield story(
        "defect-failed-extend",
        *admitted("a", span(1, 12)),
        *admitted("b", span(21, 22)),
        step(op.Extend(["a", "b"], [12, 2], [13, 23]), None, requests={}, free_rows=2, available_size=8),
        step(op.Release("b")),
        step(op.Extend(["a"], [8], [None]), span(4, 11), requests=lengths(0, 8, 8)),
        step(op.CacheUnfinished("a", chunked=True), span(4, 11)),
        step(op.Extend(["a"], [12], [13]), None, requests=lengths(8, 8, 8)),
        step(op.Release("a"), free_rows=2, evictable_size=8),
        level="smoke",
        size=8,
    )
    for name, lazy, states_left in (("states", False, 5), ("lazy-states", True, 6)):
        yield story(
            f"defect-failed-extend-with-{name}",
            *prefilled("a", [1, 2]),
            step(op.Release("a"), mamba_available_size=8),
            *admitted("b", span(1, 4), match=[1, 2]),
            *admitted("c", [9]),
            step(op.Extend(["b", "c"], [4, 1], [None, None]), None, free_rows=2, mamba_available_size=7),
            step(op.Release("c"), mamba_available_size=7),
            step(op.Extend(["b"], [4], [None]), [3, 4], mamba_available_size=states_left),
            size=4,
            page_size=1,
            mamba_size=9,
            enable_mamba_extra_buffer=True,
            enable_mamba_extra_buffer_lazy=lazy,
        )
