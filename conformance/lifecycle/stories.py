"""Short stories with literal numbers. They bind the reference too."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from kvconform.conformance.kit import Examples, step
from kvconform.conformance.lifecycle import operations as op
from kvconform.conformance.lifecycle.components import LIFECYCLE
from kvconform.engine.scenario import Call, Case

EXAMPLES = Examples(LIFECYCLE, {"size": 32, "page_size": 4, "max_requests": 2, "max_context_len": 32})
story = partial(EXAMPLES.story, level="standard")


def span(first: int, last: int) -> list[int]:
    return list(range(first, last + 1))


def admitted(name: str, tokens: list[int], match: list[int] | None = None, **fields: Any) -> list[Call]:
    return [step(op.NewRequest(tokens, **fields), name=name), step(op.Admit(name), match or [])]


def prefilled(name: str, tokens: list[int], sampled: int | None = None, **state: Any) -> list[Call]:
    """A request that matches nothing."""
    return [*admitted(name, tokens), step(op.Extend([name], [len(tokens)], [sampled]), **state)]


def lengths(protected: int, committed: int, allocated: int, **more: int) -> dict[str, dict[str, int]]:
    """Of request `a`, alone in row 2."""
    return {"a": {"row": 2, "protected": protected, "committed": committed, "allocated": allocated, **more}}


def cases() -> Iterator[Case]:
    yield from _plain_stories()
    yield from _window_stories()
    yield from _state_stories()


def _plain_stories() -> Iterator[Case]:
    yield story(
        "a-request-from-admission-to-release",
        *admitted("a", span(1, 10)),
        step(op.Extend(["a"], [6], [None]), span(4, 9), requests=lengths(0, 6, 6)),
        step(op.CacheUnfinished("a", chunked=True), span(4, 9), requests=lengths(4, 6, 6), protected_size=4),
        step(op.Extend(["a"], [10], [11]), span(10, 13)),
        step(op.CacheUnfinished("a"), span(4, 13), protected_size=8),
        step(op.Decode(["a"], [12]), [14], requests=lengths(8, 11, 11)),
        step(op.PageInfo("a"), {"kv_to_page_indices": [1, 2, 3], "kv_to_page_num": 3, "page_align_floor": 8}),
        step(op.Release("a"), requests={}, evictable_size=8, available_size=24),
        *admitted("b", span(1, 8), match=span(4, 7)),
        level="smoke",
    )
    yield story(
        "twins-end-up-with-one-copy",
        *admitted("a", span(1, 5)),
        *admitted("b", span(1, 5)),
        step(op.Extend(["a", "b"], [5, 5], [6, 7]), [*span(4, 8), *span(12, 16)]),
        step(op.CacheUnfinished("a"), span(4, 8), available_size=16),
        step(op.CacheUnfinished("b"), [4, 5, 6, 7, 16], available_size=20),
        step(op.GroupBegin()),
        step(op.Release("a")),
        step(op.Release("b", is_insert=False), available_size=20),
        step(op.GroupEnd(), available_size=28, evictable_size=4),
    )
    yield story(
        "spare-slots-stay-until-the-release",
        *prefilled("a", span(1, 3), 4),
        step(op.SpecDecode(["a"], [9], [[5, 6]]), span(7, 12), requests=lengths(0, 5, 9)),
        step(op.SpecDecode(["a"], [8], [[7]]), [], requests=lengths(0, 6, 9)),
        step(op.ReadKv("a"), {"full": span(1, 6)}),
        step(op.Release("a"), evictable_size=4, available_size=28),
        *admitted("b", span(11, 18)),
        step(op.Extend(["b"], [8], [None]), [*span(12, 15), *span(8, 11)]),
        speculative=True,
    )
    for reasoning, kept in ((True, 2), (False, 4)):
        yield story(
            "reasoning-is-stripped" if reasoning else "plain-output-is-kept",
            *prefilled("a", [1, 2], 3),
            step(op.Decode(["a"], [4]), [3]),
            step(op.Decode(["a"], [5]), [4]),
            step(op.Release("a", reasoning=reasoning), evictable_size=kept, available_size=32 - kept),
            page_size=1,
            strip_thinking_cache=True,
        )
    yield story(
        "only-the-shortfall-is-evicted",
        *prefilled("a", span(1, 4)),
        step(op.Release("a")),
        *prefilled("b", span(11, 14)),
        step(op.Release("b"), available_size=8),
        step(op.MakeRoom(8), evictable_size=8),
        step(op.MakeRoom(9), evictable_size=4, available_size=12),
        *admitted("c", span(11, 15), match=span(8, 11)),
        size=16,
    )
    yield story(
        "a-decode-needs-a-page-only-at-a-page-edge",
        *prefilled("a", span(1, 4), 5),
        *prefilled("b", span(11, 13), 14),
        step(op.CheckDecodeMem(["b"]), True),
        step(op.CheckDecodeMem(["a", "b"]), False),
        step(op.Decode(["a", "b"], [6, 15]), None),
        step(op.Decode(["b"], [15]), [11]),
        step(op.Release("b"), available_size=0),
        step(op.CheckDecodeMem(["a"]), True, available_size=4),
        size=8,
    )


def _window_stories() -> Iterator[Case]:
    yield story(
        "a-window-may-start-at-the-end-of-the-row",
        *prefilled("a", span(1, 8), 9),
        step(op.Slide("a", 9), swa_available_size=32),
        cache="chunk",
        size_swa=32,
        sliding_window_size=1,
    )
    window: dict[str, Any] = {"size_swa": 32, "sliding_window_size": 2}
    yield story(
        "a-tree-keeps-a-page-of-window",
        *admitted("a", span(1, 14)),
        step(op.Slide("a", 14), swa_available_size=32),
        step(op.Extend(["a"], [14], [15]), swa_available_size=16),
        step(op.Slide("a", 14, retain_floor=7), requests=lengths(0, 14, 14, swa_evicted=4)),
        step(op.Slide("a", 14), requests=lengths(0, 14, 14, swa_evicted=8), swa_available_size=24),
        step(op.Release("a"), evictable_size=12, swa_evictable_size=4, swa_available_size=28),
        **window,
    )
    yield story(
        "without-a-tree-the-floor-is-ignored",
        *prefilled("a", span(1, 14)),
        step(op.Slide("a", 14, retain_floor=7), requests=lengths(0, 14, 14, swa_evicted=12)),
        step(op.ReadKv("a"), {"full": span(1, 14), "swa": [None] * 12 + [13, 14]}),
        cache="chunk",
        **window,
    )
    for unified in (False, True):
        yield story(
            f"a-twin-revives-a-locked-tombstone{'-unified' * unified}",
            *admitted("b", span(1, 12)),
            *prefilled("a", span(1, 12), 13),
            step(op.Slide("a", 12), swa_available_size=28),
            step(op.CacheUnfinished("a"), protected_size=12),
            step(op.Extend(["b"], [12], [14]), swa_available_size=16),
            step(op.Release("b"), swa_available_size=20, full_available_size=20),
            step(op.ReadKv("a"), {"full": span(1, 12), "swa": span(1, 12)}),
            unified=unified,
            **window,
        )
    for rule, pages in (("joined", [4, 1, 2, 3]), ("segments", [4, 3, 2, 1])):
        yield story(
            f"dead-side-{rule}",
            *prefilled("a", span(1, 16)),
            step(op.Slide("a", 16), swa_available_size=28),
            step(op.FreeRowSegments("a", [(0, 3), (3, 8), (8, 16)]), full_available_size=32, swa_available_size=32),
            *prefilled("b", span(1, 16)),
            step(op.PageInfo("b"), {"kv_to_page_indices": pages, "kv_to_page_num": 4, "page_align_floor": 16}),
            cache="chunk",
            dead_side_rule=rule,
            **window,
        )
    for rule, first, second in (("always", 2, 4), ("when_due", 0, 4), ("whole_pages", 0, 2)):
        yield story(
            f"slide-{rule.replace('_', '-')}",
            *prefilled("b", [1, 2]),
            step(op.Release("b")),
            *admitted("a", span(1, 8), [2, 3]),
            step(op.Extend(["a"], [8], [None])),
            step(op.Slide("a", 3), requests=lengths(2, 8, 8, swa_evicted=first)),
            step(op.Slide("a", 7), requests=lengths(2, 8, 8, swa_evicted=second)),
            page_size=2,
            size_swa=16,
            sliding_window_size=3,
            slide_rule=rule,
        )
    yield story(
        "a-backup-has-the-window-that-was-left",
        *prefilled("a", span(1, 7), 8),
        step(op.Slide("a", 7)),
        step(op.Backup("a"), True),
        step(op.Release("a", is_insert=False)),
        *prefilled("b", span(21, 28)),
        step(op.Admit("a"), []),
        step(op.Extend(["a"], [7], [None], compute=False), span(12, 18)),
        step(op.Restore("a")),
        step(op.ReadKv("a"), {"full": span(1, 7), "swa": [0, 0, 0, 0, 5, 6, 7]}),
        step(op.Decode(["a"], [9]), [19]),
        cache="chunk",
        **window,
    )
    # Row `c` has virtual pages 7, 1, 2 on window pages 4, 5, 2. In row order, `d` then gets window pages 3 and 4.
    rows = {
        "c": {"protected": 0, "slots": [*span(28, 31), *span(4, 11)], "swa_slots": [0] * 8 + span(16, 19)},
        "d": {"protected": 0, "slots": span(12, 19), "swa_slots": [*span(24, 27), *span(32, 35)]},
    }
    yield story(
        "a-unified-window-is-freed-in-row-order",
        *prefilled("a", span(1, 16)),
        step(op.Release("a")),
        *prefilled("b", span(1, 8)),
        step(op.Release("b")),
        *prefilled("c", span(1, 12)),
        step(op.Slide("c", 12)),
        *prefilled("d", span(1, 8), rows=rows),
        cache="chunk",
        size=16,
        unified=True,
        lazy_compaction=True,
        **window,
    )


def _state_stories() -> Iterator[Case]:
    mamba: dict[str, Any] = {"page_size": 1, "mamba_size": 5}
    lazy: dict[str, Any] = {"enable_mamba_extra_buffer": True, "enable_mamba_extra_buffer_lazy": True}
    for name, budget, fields in (("three", 3, {}), ("two", 2, lazy)):
        steps = []
        for token in span(1, 5):  # Each leaves a state behind. The tree keeps as many as the budget lets it.
            steps += prefilled(f"r{token}", [token], mamba_evictable_size=min(token - 1, 5 - budget))
            steps.append(step(op.Release(f"r{token}")))
        yield story(f"a-budget-of-{name}-states", *steps, **mamba, **fields)
    yield story(
        "a-twin-gives-its-copy-back",
        *admitted("a", span(1, 3)),
        *admitted("b", span(1, 3)),
        step(op.Extend(["a", "b"], [3, 3], [4, 5]), mamba_available_size=3),
        step(op.CacheUnfinished("a"), span(1, 3), mamba_available_size=2),
        step(op.CacheUnfinished("b"), span(1, 3), mamba_available_size=2),
        step(op.NewRequest([9]), name="never admitted"),
        step(op.Release("never admitted"), mamba_available_size=2),
        **mamba,
    )
    yield story(
        "a-budget-of-one-state",
        *prefilled("a", [1], mamba_available_size=0),
        *admitted("b", [2]),
        step(op.Extend(["b"], [1], [None]), None, free_rows=1),
        step(op.Release("a"), mamba_available_size=1),
        step(op.Extend(["b"], [1], [None]), [2]),
        cache="chunk",
        page_size=1,
        mamba_size=1,
    )
    yield story(
        "release-before-any-kv",
        *prefilled("a", [1, 2]),
        step(op.Release("a"), mamba_available_size=4, mamba_evictable_size=1),
        step(op.NewRequest([1, 2, 3]), name="b"),
        step(op.Admit("b"), [1, 2], mamba_available_size=3, mamba_protected_size=1, protected_size=2),
        step(op.Release("b"), mamba_available_size=4, mamba_protected_size=0, protected_size=0),
        **mamba,
    )
    yield story(
        "a-match-evicts-any-state-but-its-own",
        *prefilled("a", [1, 2], 3),
        step(op.CacheUnfinished("a"), [1, 2], mamba_available_size=0),
        step(op.NewRequest([1, 2, 9]), name="b"),
        step(op.Admit("b"), None, mamba_protected_size=1),
        step(op.Decode(["a"], [4]), [3]),
        step(op.Release("a"), mamba_evictable_size=2),
        step(op.Admit("b"), [1, 2], mamba_evictable_size=0, evictable_size=0, protected_size=2),
        page_size=1,
        mamba_size=2,
    )
    yield story(
        "a-backup-has-the-state",
        *prefilled("a", [1, 2], 3),
        step(op.Backup("a"), True),
        step(op.Release("a", is_insert=False)),
        step(op.Admit("a"), []),
        step(op.Extend(["a"], [2], [None], compute=False), [3, 4]),
        step(op.Restore("a"), requests=lengths(0, 2, 2, mamba_slot=2), misread={}),
        **mamba,
    )
