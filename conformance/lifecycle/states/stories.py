"""Short stories with literal numbers. They bind the reference too."""

from collections.abc import Iterator
from typing import Any

from kvconform.conformance.kit import step
from kvconform.conformance.lifecycle import operations as op
from kvconform.conformance.lifecycle.stories import admitted, prefilled, span, story
from kvconform.engine.scenario import Call, Case

TRACKING: dict[str, Any] = {"mamba_size": 8, "enable_mamba_extra_buffer": True}
TRACKING |= {"mamba_chunk_size": 4, "mamba_track_interval": 4}


def _tracking(**changes: Any) -> dict[str, Any]:
    return TRACKING | changes


def _tracked(seqlen: int | None, last: int, following: int) -> dict[str, Any]:
    """Of request `a`, which is the only one."""
    return {"a": {"seqlen": seqlen, "last": last, "next": following}}


def _decodes(first: int, last: int, **state: Any) -> list[Call]:
    """Request `a` samples these tokens. The observations are due after the last."""
    return [step(op.Decode(["a"], [token]), **state if token == last else {}) for token in span(first, last)]


def _node(start: int, first_slot: int, last_slot: int, state: int, locks: int = 0) -> dict[str, Any]:
    slots = span(first_slot, last_slot)
    return {"start": start, "slots": slots, "locks": locks, "mamba_slot": state, "mamba_locks": locks}


def _short_request(survivor: dict[str, Any]) -> list[Call]:
    """Request `a` adds one token to the prefix of `b`, and ends after `c`. An eviction shows which prefix is newer."""
    return [
        *prefilled("b", span(1, 4)),
        step(op.Release("b")),
        *admitted("a", span(1, 5), match=span(4, 7)),
        *prefilled("c", span(11, 14)),
        step(op.Release("c")),
        step(op.Extend(["a"], [5], [None])),
        step(op.Release("a")),
        step(op.MakeRoom(28), tree=[survivor]),
    ]


def cases() -> Iterator[Case]:
    yield from _untracked_stories()
    yield from _extend_stories()
    yield from _decode_stories()


def _untracked_stories() -> Iterator[Case]:
    yield story(
        "a-state-between-page-edges-is-not-cached",
        *prefilled("a", span(1, 6)),
        step(op.CacheUnfinished("a"), span(4, 9), tree=[]),
        step(op.Release("a"), tree=[], mamba_available_size=4),
        *admitted("b", [1, 2, 3, 4, 9]),
        step(op.Extend(["b"], [4], [None]), span(4, 7)),
        step(op.Release("b"), tree=[_node(0, 4, 7, 2)]),
        *admitted("c", [1, 2, 3, 4, 9], match=span(4, 7)),
        mamba_size=4,
    )
    yield story(
        "a-stripped-key-gets-no-later-state",
        *prefilled("a", [1, 2], 3),
        step(op.Decode(["a"], [4])),
        step(op.Release("a", reasoning=True), tree=[], mamba_available_size=4),
        page_size=1,
        mamba_size=4,
        strip_thinking_cache=True,
    )
    yield story(
        "a-key-of-pairs-has-a-unit-for-each-token-of-its-state",
        *prefilled("a", span(1, 4), 5),
        step(op.Release("a"), tree=[_node(0, 4, 7, 1)]),
        *admitted("b", span(1, 6), match=span(4, 7)),
        *prefilled("c", span(11, 18)),
        step(op.Release("c"), evictable_size=0),
        mamba_size=4,
        is_eagle=True,
    )
    yield story(
        "a-state-that-has-moved-on-is-not-shared",
        *prefilled("a", span(1, 4), 5),
        step(op.Decode(["a"], [6])),
        step(op.CacheUnfinished("a"), tree=[]),
        mamba_size=4,
    )
    yield story("a-key-cut-back-to-its-match-is-a-use", *_short_request(_node(0, 4, 7, 1)), mamba_size=8)


def _extend_stories() -> Iterator[Case]:
    yield story(
        "a-tracked-state-ends-its-key",
        *prefilled("a", span(1, 6), tracking=_tracked(4, 0, 1), tracking_slots={"a": [2, 3]}),
        step(op.Release("a"), tree=[_node(0, 4, 7, 2)], mamba_available_size=7),
        *admitted("b", [1, 2, 3, 4, 9], match=span(4, 7)),
        level="smoke",
        **TRACKING,
    )
    yield story(
        "each-chunk-donates-its-tracked-slot",
        *admitted("a", span(1, 11)),
        step(op.Extend(["a"], [4], [None]), tracking=_tracked(4, 0, 1)),
        step(op.CacheUnfinished("a", chunked=True), tracking=_tracked(None, 0, 1), tracking_slots={"a": [4, 3]}),
        step(op.Extend(["a"], [8], [None]), tracking=_tracked(8, 1, 0)),
        step(op.CacheUnfinished("a", chunked=True), tracking_slots={"a": [4, 5]}, protected_size=8),
        step(op.Extend(["a"], [11], [12]), tracking=_tracked(None, 1, 0)),
        step(op.Release("a"), tree=[_node(0, 4, 7, 2), _node(4, 8, 11, 3)], mamba_available_size=6),
        **TRACKING,
    )
    yield story(
        "each-request-of-a-batch-has-its-own-depth",
        *admitted("a", span(1, 9)),
        *admitted("b", span(11, 13)),
        *admitted("c", span(21, 25)),
        step(op.Extend(["a", "b", "c"], [9, 3, 5], [None] * 3), depths_of_wrong_states=[]),
        step(op.Release("a"), evictable_size=8),
        step(op.Release("b"), evictable_size=8),
        step(op.Release("c"), evictable_size=12),
        max_requests=3,
        **_tracking(mamba_size=9),
    )
    yield story(
        "a-page-of-two-chunks-has-one-depth",
        *prefilled("a", span(1, 7), tracking=_tracked(4, 0, 1)),
        step(op.Release("a"), tree=[_node(0, 4, 7, 2)]),
        **_tracking(mamba_chunk_size=2),
    )
    yield story(
        "chunks-count-from-the-start-of-the-extend",
        *admitted("a", span(1, 9)),
        step(op.Extend(["a"], [3], [None]), tracking=_tracked(None, 1, 0)),
        step(op.CacheUnfinished("a", chunked=True), tree=[]),
        step(op.Extend(["a"], [9], [None]), tracking=_tracked(7, 0, 1)),
        step(op.Release("a"), tree=[_node(0, 1, 7, 2)]),
        page_size=1,
        **TRACKING,
    )
    yield story(
        "a-chunk-may-end-inside-a-page",
        *admitted("a", span(1, 11)),
        step(op.Extend(["a"], [2], [None])),
        step(op.CacheUnfinished("a", chunked=True)),
        step(op.Extend(["a"], [11], [None]), tracking=_tracked(8, 0, 1)),
        step(op.Release("a"), evictable_size=8),
        **_tracking(mamba_chunk_size=2),
    )
    for rule, depth in (("branch", 4), ("prompt_end", 8)):
        yield story(
            f"snapshot-{rule.replace('_', '-')}",
            *prefilled("b", span(1, 8)),
            step(op.Release("b")),
            *prefilled("a", [*span(1, 6), 20, 21], tracking=_tracked(depth, 0, 1)),
            step(op.Release("a"), mamba_evictable_size=2),
            snapshot_rule=rule,
            **TRACKING,
        )
    yield story(
        "a-branch-inside-a-chunk-is-not-tracked",
        *prefilled("b", span(1, 8)),
        step(op.Release("b")),
        *admitted("a", [*span(1, 6), *span(20, 27)]),
        step(op.Extend(["a"], [1], [None])),
        step(op.CacheUnfinished("a", chunked=True)),
        step(op.Extend(["a"], [10], [None]), tracking=_tracked(9, 0, 1)),
        page_size=1,
        **TRACKING,
    )
    yield story(
        "one-state-per-path-waits-for-the-release",
        *prefilled("a", span(1, 5)),
        step(op.CacheUnfinished("a"), tree=[], tracking=_tracked(4, 0, 1)),
        step(op.Release("a"), tree=[_node(0, 4, 7, 2)]),
        state_rule="one_per_path",
        **TRACKING,
    )
    yield story(
        "a-retracted-request-forgets-what-it-tracked",
        *prefilled("a", span(1, 5)),
        step(op.Release("a", is_insert=False), mamba_available_size=8),
        step(op.Admit("a"), []),
        step(op.Extend(["a"], [3], [None]), tracking=_tracked(None, 1, 0)),
        step(op.Release("a"), tree=[]),
        **TRACKING,
    )


def _decode_stories() -> Iterator[Case]:
    yield story(
        "a-decode-tracks-where-the-interval-meets-a-page",
        *prefilled("a", span(1, 5), 6),
        *_decodes(7, 12, tracking=_tracked(4, 0, 1)),
        *_decodes(13, 14, tracking=_tracked(12, 1, 0)),
        step(op.Release("a"), tree=[_node(0, 4, 15, 3)]),
        **_tracking(mamba_chunk_size=2, mamba_track_interval=6),
    )
    yield story(
        "a-verify-step-tracks-the-point-that-it-passes",
        *prefilled("a", span(1, 3), 4),
        step(op.SpecDecode(["a"], [8], [[5, 6]]), tracking=_tracked(4, 0, 1)),
        step(op.SpecDecode(["a"], [10], [[7, 8]]), tracking=_tracked(4, 0, 1)),
        step(op.SpecDecode(["a"], [12], [[9]]), tracking=_tracked(8, 1, 0)),
        step(op.SpecDecode(["a"], [12], [[10, 11]]), tracking=_tracked(8, 1, 0)),
        step(op.Release("a"), tree=[_node(0, 4, 11, 3)], available_size=24),
        speculative=True,
        **TRACKING,
    )
    yield story(
        "a-lazy-decode-changes-its-slot",
        *prefilled("a", span(1, 7), 8, tracking=_tracked(4, 0, 0), tracking_slots={"a": [2, -1]}),
        *_decodes(9, 9, tracking=_tracked(8, 1, 1), tracking_slots={"a": [-1, 3]}, mamba_available_size=6),
        step(op.Release("a"), tree=[_node(0, 4, 11, 3)], mamba_available_size=7),
        **_tracking(enable_mamba_extra_buffer_lazy=True),
    )
    yield story(
        "a-lazy-batch-takes-its-slots-before-it-frees-any",
        *prefilled("a", span(1, 3), 4),
        *prefilled("b", span(11, 13), 14),
        step(op.Decode(["a", "b"], [5, 15]), tracking_slots={"a": [-1, 5], "b": [-1, 6]}, mamba_available_size=2),
        **_tracking(enable_mamba_extra_buffer_lazy=True, mamba_size=6),
    )
    for rule, cached in (("in_place", 2), ("evict", 1)):
        yield story(
            f"lazy-{rule.replace('_', '-')}",
            *prefilled("b", span(21, 24)),
            step(op.Release("b")),
            *prefilled("c", span(31, 34)),
            step(op.Release("c")),
            *prefilled("a", span(1, 7), 8, mamba_available_size=0),
            *_decodes(9, 9, mamba_evictable_size=cached),
            step(op.Release("a"), evictable_size=4 * cached + 8),
            lazy_rule=rule,
            **_tracking(enable_mamba_extra_buffer_lazy=True, mamba_size=4),
        )
    yield story(
        "lazy-evict-skips-with-no-slot",
        *prefilled("a", span(1, 7), 8),
        *_decodes(9, 9, tracking=_tracked(4, 0, 0)),
        step(op.Release("a"), evictable_size=4),
        lazy_rule="evict",
        **_tracking(enable_mamba_extra_buffer_lazy=True, mamba_size=2),
    )
    for rule, tree in (("latest", []), ("previous", [_node(0, 4, 7, 2)]), ("previous_or_prefix", [_node(0, 4, 7, 2)])):
        yield story(
            f"finish-{rule.replace('_', '-')}",
            *prefilled("a", span(1, 7), 8),
            *_decodes(9, 9, tracking=_tracked(8, 1, 0)),
            step(op.Release("a", reasoning=True), tree=tree),
            *prefilled("b", [21], tracking_slots={"b": [1, 3 if tree else 2]}),
            strip_thinking_cache=True,
            finish_rule=rule,
            **_tracking(mamba_size=4),
        )
    for rule, survivor in (("previous", _node(0, 8, 11, 6)), ("previous_or_prefix", _node(0, 4, 7, 2))):
        yield story(
            f"a-short-request-under-{rule.replace('_', '-')}",
            *_short_request(survivor),
            finish_rule=rule,
            **TRACKING,
        )
