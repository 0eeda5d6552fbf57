"""Calls that break a precondition. With `debug` on, each is refused, and the drain shows that nothing moved."""

from collections.abc import Iterator
from typing import Any

from kvconform.conformance.caches.illegal import wrong
from kvconform.conformance.lifecycle import operations as op
from kvconform.conformance.lifecycle.components import LIFECYCLE
from kvconform.conformance.lifecycle.moves import Drain
from kvconform.conformance.lifecycle.stories import config_of, prefilled, span
from kvconform.engine.scenario import Call, Case, Scenario


def _case(name: str, *steps: Call, **fields: Any) -> Case:
    """Before the steps, `a` has computed 6 of its 7 tokens, and `b` is not admitted."""
    opening = [*prefilled("a", span(1, 6), 7), Call(op.NewRequest([1, 2]), name="b")]
    scenario = Scenario(LIFECYCLE, config_of(debug=True, **fields), [*opening, *steps, Call(op.Release("a")), Drain()])
    return Case.fixed(f"illegal/{name}", "standard", scenario)


def cases() -> Iterator[Case]:
    yield _case(
        "out-of-turn",
        *wrong(op.Admit("a"), op.Extend(["a"], [7], [None]), op.Extend(["b"], [2], [None])),
        *wrong(op.Decode(["a", "b"], [8, 3]), op.SpecDecode(["b"], [4], [[]]), op.CacheUnfinished("b")),
        *wrong(op.Release("b")),
    )
    yield _case(
        "wrong-batch",
        Call(op.CacheUnfinished("a")),
        *wrong(*(op.Extend(["a"], seq_lens, [None]) for seq_lens in ([5], [8], [], [7, 7]))),
        *wrong(op.Extend([], [], []), op.Decode(["a", "a"], [8, 8]), op.SpecDecode(["a"], [33], [[]])),
    )
    yield _case(
        "spare-slots-without-speculation",
        Call(op.SpecDecode(["a"], [7], [[]])),
        *wrong(op.Decode(["a"], [8]), op.Release("a")),
        Call(op.SpecDecode(["a"], [7], [[8]])),
    )
    yield _case(
        "wrong-backup",
        *wrong(op.Restore("a"), op.Backup("b"), op.Backup("a", "disk"), op.Backup("a", "host_pool")),
        Call(op.Backup("a")),
        *wrong(op.Restore("a", "disk"), op.Discard("a", "disk")),
        Call(op.Decode(["a"], [8])),
        *wrong(op.Restore("a")),
        Call(op.Discard("a")),
    )
    yield _case("released-twice", *prefilled("c", [9], 10), Call(op.Release("c")), *wrong(op.Release("c")))
    yield _case("window-past-the-row", *wrong(op.Slide("a", 12)), size_swa=32, sliding_window_size=4)
