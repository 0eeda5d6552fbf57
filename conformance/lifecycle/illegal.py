"""Calls that break a precondition. With `debug` on, each is refused, and the drain shows that nothing moved."""

from collections.abc import Iterator

from kvconform.conformance.lifecycle import operations as op
from kvconform.conformance.lifecycle.moves import Drain
from kvconform.conformance.lifecycle.stories import EXAMPLES, prefilled, span
from kvconform.engine.scenario import Call, Case


def cases() -> Iterator[Case]:
    """Before each case's steps, `a` has computed 6 of its 7 tokens, and `b` is not admitted."""
    opening = [*prefilled("a", span(1, 6), 7), Call(op.NewRequest([1, 2]), name="b")]
    examples = EXAMPLES.but(opening=opening, closing=[Call(op.Release("a")), Drain()])
    yield examples.illegal(
        "out-of-turn",
        *(op.Admit("a"), op.Extend(["a"], [7], [None]), op.Extend(["b"], [2], [None])),
        *(op.Decode(["a", "b"], [8, 3]), op.SpecDecode(["b"], [4], [[]]), op.CacheUnfinished("b"), op.Release("b")),
    )
    yield examples.illegal(
        "wrong-batch",
        Call(op.CacheUnfinished("a")),
        *(op.Extend(["a"], seq_lens, [None]) for seq_lens in ([5], [8], [], [7, 7])),
        *(op.Extend([], [], []), op.Decode(["a", "a"], [8, 8]), op.SpecDecode(["a"], [33], [[]])),
    )
    yield examples.illegal(
        "spare-slots-without-speculation",
        Call(op.SpecDecode(["a"], [7], [[]])),
        *(op.Decode(["a"], [8]), op.Release("a")),
        Call(op.SpecDecode(["a"], [7], [[8]])),
    )
    yield examples.illegal(
        "wrong-backup",
        *(op.Restore("a"), op.Backup("b"), op.Backup("a", "disk"), op.Backup("a", "host_pool")),
        *(Call(op.Backup("a")), op.Restore("a", "disk"), op.Discard("a", "disk")),
        *(Call(op.Decode(["a"], [8])), op.Restore("a"), Call(op.Discard("a"))),
    )
    yield examples.illegal("released-twice", *prefilled("c", [9], 10), Call(op.Release("c")), op.Release("c"))
    yield examples.illegal("window-past-the-row", op.Slide("a", 12), size_swa=32, sliding_window_size=4)
