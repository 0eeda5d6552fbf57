"""Calls that break a precondition. With `debug` on, each is refused, and the drain shows that nothing moved."""

from collections.abc import Iterator, Sequence
from typing import Any

from kvconform.conformance.caches import operations as op
from kvconform.conformance.caches.components import CHUNK, MAMBA_RADIX, RADIX, SWA_RADIX
from kvconform.conformance.caches.moves import Drain
from kvconform.engine.component import Component, Operation
from kvconform.engine.scenario import Call, Case, Scenario

_CONFIGS: dict[Component, dict[str, int]] = {
    RADIX: {},
    SWA_RADIX: {"size_swa": 16, "sliding_window_size": 2},
    MAMBA_RADIX: {"mamba_size": 3},
    CHUNK: {},
}
KEY = [1, 2, 3, 4]


def wrong(*operations: Operation) -> list[Call]:
    return [Call(operation, illegal=True) for operation in operations]


def _case(component: Component, name: str, steps: Sequence[Call]) -> Case:
    """Before the steps, a tree has `KEY` in slots 2 to 5 with state 1. The caller holds slots 6 to 9 and state 2."""
    fields: dict[str, Any] = {"size": 16, "page_size": 2, "debug": True, **_CONFIGS[component]}
    states = [Call(op.MambaAlloc(2))] if component is MAMBA_RADIX else []
    opening = [*states, Call(op.Alloc(8)), Call(op.Insert(KEY, [2, 3, 4, 5], mamba_slot=1 if states else None))]
    closing = [Call(op.Free([6, 8])), *([Call(op.MambaFree([2]))] if states else [])]
    scenario = Scenario(component, component.config_type(**fields), [*opening, *steps, *closing, Drain()])
    return Case.fixed(f"illegal/{name}", "standard", scenario)


def cases() -> Iterator[Case]:
    locked = [Call(op.MatchPrefix(KEY), name="node"), Call(op.IncLockRef("node"), name="lock")]
    unlocked_twice = [*locked, Call(op.DecLockRef("lock")), *wrong(op.DecLockRef("lock"))]
    yield _case(CHUNK, "wrong-lock", unlocked_twice)
    for tree in (RADIX, SWA_RADIX, MAMBA_RADIX):
        state = 2 if tree is MAMBA_RADIX else None
        short, misplaced, repeated, in_tree, free = [6, 7], [7, 6, 8, 9], [6, 7, 6, 7], [6, 7, 4, 5], [6, 7, 10, 11]
        rows = (short, misplaced, repeated, in_tree, free)
        yield _case(tree, "wrong-slots", wrong(*(op.Insert([1, 2, 8, 9], row, mamba_slot=state) for row in rows)))
        unlocked, *others = (op.Insert([1, 2, 8, 9], [2, 3, 8, 9], prev, mamba_slot=state) for prev in (2, 1, -2, 4))
        steps = [*wrong(unlocked), *locked, *wrong(*others), Call(op.DecLockRef("lock"))]
        yield _case(tree, "wrong-prefix", steps)
        evicted = [*wrong(op.Evict(-1)), Call(op.Evict(1)), *wrong(op.IncLockRef("node"))]
        yield _case(tree, "wrong-lock", [*unlocked_twice, *evicted])

    steps = wrong(*(op.Insert([8, 8, 8, 8], [6, 7, 8, 9], swa_evicted_seqlen=length) for length in (1, -2, 2)))
    steps += [Call(op.FreeSwa([6, 7])), *wrong(op.Insert([8, 8, 8, 8], [6, 7, 8, 9]))]
    steps += [*locked, Call(op.DecSwaLockOnly("lock")), *wrong(op.DecSwaLockOnly("lock")), Call(op.DecLockRef("lock"))]
    yield _case(SWA_RADIX, "wrong-window", steps)
    yield _case(MAMBA_RADIX, "wrong-state", wrong(*(op.Insert([8, 8], [6, 7], mamba_slot=s) for s in (None, 1, 3, 9))))
