"""Short conversations with literal numbers, which bind the reference too, and the calls that are illegal."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from kvconform.conformance.kit import Examples, step
from kvconform.conformance.lifecycle.operations import (
    Decode,
    Extend,
    MakeRoom,
    NewRequest,
    ReadKv,
    Release,
    Slide,
    SpecDecode,
)
from kvconform.conformance.lifecycle.session import operations as op
from kvconform.conformance.lifecycle.session.components import SESSION
from kvconform.conformance.lifecycle.stories import span
from kvconform.engine.scenario import Call, Case

EXAMPLES = Examples(
    SESSION, {"size": 32, "page_size": 4, "max_requests": 2, "max_context_len": 32}, [step(op.Open("s"), True)]
)
story = partial(EXAMPLES.story, level="standard")


def admitted(name: str, tokens: list[int], prefix: list[int] | None = None, **state: Any) -> list[Call]:
    """A turn of session `s`, and the slots that it starts with."""
    return [step(op.NewTurn("s", tokens), name=name), step(op.Admit(name), prefix or [], **state)]


def prefilled(tokens: list[int], sampled: int | None = None) -> list[Call]:
    """The first turn of session `s`, which is called `a` and matches nothing."""
    return [*admitted("a", tokens), step(Extend(["a"], [len(tokens)], [sampled]))]


def held(rows: int, tokens: int, **more: int) -> dict[str, int]:
    return {"rows": rows, "tokens": tokens, **more}


def cases() -> Iterator[Case]:
    yield from _plain_stories()
    yield from _endings()
    yield from _other_stacks()
    yield from _illegal()


def _plain_stories() -> Iterator[Case]:
    yield story(
        "a-row-outlives-its-request",
        step(op.Open("s"), False),
        *prefilled(span(1, 6), 7),
        step(op.CacheUnfinished("a"), span(4, 9), protected_size=4),
        step(op.Finish("a"), held=held(1, 4), protected_size=4, free_rows=1, available_size=24),
        step(op.NewTurn("s", [8, 9]), span(1, 9), "b", held=held(1, 4)),
        step(op.Admit("b"), span(4, 9), held=held(0, 0), free_rows=1),
        step(Extend(["b"], [9], [10]), [10, 11, 12]),
        step(op.CacheUnfinished("b"), span(4, 12), protected_size=4, evictable_size=0),
        step(ReadKv("b"), {"full": span(1, 9)}),
        step(op.Finish("b"), held=held(1, 8)),
        step(op.Close("s"), sessions=[], held=held(0, 0), evictable_size=4, available_size=28, free_rows=2),
        step(op.NewTurn("s", [1]), None, "c"),
        level="smoke",
    )
    yield story(
        "a-lock-outlasts-a-split-and-an-eviction",
        *prefilled(span(1, 9), 10),
        step(op.CacheUnfinished("a"), span(4, 12)),
        step(op.Finish("a"), protected_size=8),
        step(NewRequest([1, 2, 3, 4, 50]), name="other"),
        step(op.Admit("other"), span(4, 7)),
        step(Extend(["other"], [5], [None]), [16]),
        step(Release("other")),
        step(MakeRoom(32), protected_size=8, available_size=20),
        step(op.Close("s"), protected_size=0, evictable_size=8, available_size=24),
    )
    yield story(
        "an-overshoot-and-the-spare-slots-are-trimmed",
        *prefilled([1, 2, 3], 4),
        step(SpecDecode(["a"], [14], [span(5, 10)]), span(7, 17), available_size=16),
        step(op.Finish("a", 2), held=held(1, 8), available_size=24),
        step(op.NewTurn("s", []), span(1, 5), "b"),
        step(op.Admit("b"), span(4, 7), available_size=28),
        speculative=True,
    )
    yield story(
        "on-ascend-only-whole-pages-are-reused",
        *prefilled([1, 2, 3]),
        step(op.Finish("a"), held=held(1, 4)),
        *admitted("b", [4, 5, 6], held=held(0, 0), available_size=32, free_rows=2),
        step(Extend(["b"], [6], [None]), span(4, 9)),
        step(op.Finish("b"), held=held(1, 8)),
        *admitted("c", [7], span(4, 7), available_size=28),
        resume_at_page_edge=True,
    )


def _endings() -> Iterator[Case]:
    yield story(
        "an-abort-frees-the-row-and-keeps-the-finished-turns",
        *prefilled(span(1, 5), 6),
        step(op.CacheUnfinished("a"), span(4, 8)),
        step(op.Abort("a"), protected_size=0, evictable_size=4, available_size=28, free_rows=2),
        step(op.NewTurn("s", [1, 2, 3, 4, 20]), [1, 2, 3, 4, 20], "b"),
        step(op.Admit("b"), span(4, 7)),
        step(Extend(["b"], [5], [21]), [8]),
        step(op.Finish("b")),
        step(op.NewTurn("s", [30]), name="waiting"),
        step(op.Abort("waiting"), held=held(1, 4), protected_size=4),
        *admitted("c", [40], span(4, 8)),
        step(op.Abort("c"), held=held(0, 0), protected_size=0, available_size=28, free_rows=2),
        step(op.NewTurn("s", [50]), [1, 2, 3, 4, 20, 21, 50], "d"),
    )
    yield story(
        "a-close-waits-for-the-turn-in-flight",
        *prefilled([1, 2], 3),
        step(op.Close("s"), sessions=["s"]),
        step(op.Reap(), sessions=["s"], available_size=28),
        step(op.Open("s"), False),
        step(op.Finish("a"), held=held(1, 4)),
        step(op.NewTurn("s", [4]), None, "b"),
        step(op.Reap(), sessions=[], available_size=32, free_rows=2),
        step(op.Open("s"), True),
        step(op.NewTurn("s", [4]), [4], "c"),
    )
    yield story(
        "a-retracted-turn-keeps-its-row",
        *admitted("a", span(1, 10)),
        step(Extend(["a"], [6], [None]), span(4, 9)),
        step(op.CacheUnfinished("a", chunked=True), span(4, 9), protected_size=0),
        step(op.Retract("a"), held=held(1, 8)),
        step(op.Admit("a"), span(4, 9)),
        step(Extend(["a"], [10], [11]), span(10, 13)),
        step(op.CacheUnfinished("a"), span(4, 13), protected_size=0),
        step(op.Finish("a"), held=held(1, 12)),
        step(op.NewTurn("s", [12]), span(1, 12), "b"),
    )


def _other_stacks() -> Iterator[Case]:
    yield story(
        "with-checkpoints-a-chunk-is-shared-and-spare-slots-go-last",
        *admitted("a", span(1, 6)),
        step(Extend(["a"], [5], [None]), span(4, 8)),
        step(op.CacheUnfinished("a", chunked=True), span(4, 8), protected_size=4),
        step(Extend(["a"], [6], [7]), [9]),
        step(SpecDecode(["a"], [14], [[8]]), span(10, 17)),
        step(op.Abort("a"), available_size=28),
        *admitted("b", [20]),
        step(Extend(["b"], [1], [None]), [12]),
        speculative=True,
        checkpoint_rule="checkpoint",
    )
    yield story(
        "a-turn-that-ends-just-inside-its-window-keeps-that-page",
        *prefilled(span(1, 4), 5),
        step(SpecDecode(["a"], [9], [span(6, 10)]), span(8, 12)),
        step(Slide("a", 9), swa_available_size=24),
        step(op.Finish("a", 1), held=held(1, 8, swa_tokens=4), full_available_size=24, swa_available_size=28),
        size_swa=32,
        sliding_window_size=4,
        speculative=True,
    )
    yield story(
        "a-turn-that-ends-before-its-window-is-cut-at-a-page-edge",
        *prefilled(span(1, 5), 6),
        step(SpecDecode(["a"], [14], [span(7, 15)]), span(9, 17)),
        step(Slide("a", 14), swa_available_size=24),
        step(op.Finish("a", 1), held=held(1, 4, swa_tokens=0), full_available_size=28, swa_available_size=32),
        step(op.Close("s"), full_available_size=32, swa_available_size=32),
        size_swa=32,
        sliding_window_size=4,
        speculative=True,
    )
    yield story(
        "the-state-and-the-tracking-slots-stay-with-the-row",
        *prefilled([1, 2], 3),
        step(op.Finish("a"), held=held(1, 2, states=3), mamba_available_size=3),
        *admitted("b", [4], [1, 2]),
        step(Extend(["b"], [4], [5]), [3, 4], mamba_available_size=3),
        step(op.Finish("b")),
        step(op.Close("s"), mamba_available_size=6),
        page_size=1,
        cache="chunk",
        mamba_size=6,
        enable_mamba_extra_buffer=True,
    )
    yield story(
        "after-a-verify-step-a-turn-resumes-from-a-tracked-state",
        *prefilled([1], 2),
        step(SpecDecode(["a"], [4], [[3, 4, 5]]), [2, 3, 4]),
        step(SpecDecode(["a"], [8], [[6, 7, 8, 9]]), [5, 6, 7, 8]),
        step(op.Finish("a", 5), held=held(1, 4, states=3), available_size=28),
        step(op.NewTurn("s", [20]), [*span(1, 6), 20], "b"),
        step(op.Admit("b"), [1, 2, 3, 4], misread={}),
        page_size=1,
        speculative=True,
        mamba_size=6,
        enable_mamba_extra_buffer=True,
        mamba_chunk_size=4,
        mamba_track_interval=4,
    )


def _illegal() -> Iterator[Case]:
    yield EXAMPLES.illegal(
        "out-of-turn",
        Call(op.NewTurn("s", []), name="empty", illegal=True),
        *(Call(op.NewTurn("s", [1, 2, 3]), name="a"), op.Finish("a"), op.Retract("a")),
        *(Call(op.Admit("a")), op.Admit("a"), op.Finish("a"), op.CacheUnfinished("a", chunked=True)),
        *(Call(Extend(["a"], [2], [None])), op.Finish("a"), Release("a"), Call(op.CacheUnfinished("a", chunked=True))),
        *(Call(Extend(["a"], [3], [4])), op.Finish("a", 2), op.Finish("a", -1), Call(op.Finish("a"))),
        *(op.Finish("a"), op.Abort("a"), op.Retract("a"), op.Admit("a"), Decode(["a"], [5])),
        *(Call(NewRequest([1]), name="plain"), op.Abort("plain"), op.Finish("plain"), Call(op.Close("s"))),
    )
