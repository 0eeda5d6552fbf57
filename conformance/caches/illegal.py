"""Calls that break a precondition. With `debug` on, each is refused, and the drain shows that nothing moved."""

from collections.abc import Iterator

from kvconform.conformance.caches import operations as op
from kvconform.conformance.caches.components import CHUNK, MAMBA_RADIX, RADIX, SWA_RADIX
from kvconform.conformance.caches.moves import Drain
from kvconform.conformance.kit import Examples
from kvconform.engine.component import Component
from kvconform.engine.scenario import Call, Case

_CONFIGS: dict[Component, dict[str, int]] = {
    RADIX: {},
    SWA_RADIX: {"size_swa": 16, "sliding_window_size": 2},
    MAMBA_RADIX: {"mamba_size": 3},
    CHUNK: {},
}
KEY = [1, 2, 3, 4]


def _examples(component: Component) -> Examples:
    """Before a case's steps, a tree has `KEY` in slots 2 to 5 with state 1. The caller has slots 6 to 9 and state 2."""
    states = [Call(op.MambaAlloc(2))] if component is MAMBA_RADIX else []
    opening = [*states, Call(op.Alloc(8)), Call(op.Insert(KEY, [2, 3, 4, 5], mamba_slot=1 if states else None))]
    closing = [Call(op.Free([6, 8])), *([Call(op.MambaFree([2]))] if states else [])]
    return Examples(component, {"size": 16, "page_size": 2, **_CONFIGS[component]}, opening, [*closing, Drain()])


def cases() -> Iterator[Case]:
    locked = Call(op.MatchPrefix(KEY), name="node"), Call(op.IncLockRef("node"), name="lock")
    unlock = Call(op.DecLockRef("lock"))
    unlocked_twice = *locked, unlock, op.DecLockRef("lock")
    yield _examples(CHUNK).illegal("wrong-lock", *unlocked_twice)
    for tree in (RADIX, SWA_RADIX, MAMBA_RADIX):
        examples, state = _examples(tree), 2 if tree is MAMBA_RADIX else None
        short, misplaced, repeated, in_tree, free = [6, 7], [7, 6, 8, 9], [6, 7, 6, 7], [6, 7, 4, 5], [6, 7, 10, 11]
        rows = (short, misplaced, repeated, in_tree, free)
        yield examples.illegal("wrong-slots", *(op.Insert([1, 2, 8, 9], row, mamba_slot=state) for row in rows))
        unlocked, *others = (op.Insert([1, 2, 8, 9], [2, 3, 8, 9], prev, mamba_slot=state) for prev in (2, 1, -2, 4))
        yield examples.illegal("wrong-prefix", unlocked, *locked, *others, unlock)
        yield examples.illegal("wrong-lock", *unlocked_twice, op.Evict(-1), Call(op.Evict(1)), op.IncLockRef("node"))

    yield _examples(SWA_RADIX).illegal(
        "wrong-window",
        *(op.Insert([8, 8, 8, 8], [6, 7, 8, 9], swa_evicted_seqlen=length) for length in (1, -2, 2)),
        *(Call(op.FreeSwa([6, 7])), op.Insert([8, 8, 8, 8], [6, 7, 8, 9])),
        *(*locked, Call(op.DecSwaLockOnly("lock")), op.DecSwaLockOnly("lock"), unlock),
    )
    wrong_states = (op.Insert([8, 8], [6, 7], mamba_slot=state) for state in (None, 1, 3, 9))
    yield _examples(MAMBA_RADIX).illegal("wrong-state", *wrong_states)
