"""Calls past the limits. With `debug` on, each is refused and writes nothing."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from kvconform.conformance.compressor import operations as op
from kvconform.conformance.compressor.components import DECODE_PLAN, PREFILL_PLAN, STEP
from kvconform.conformance.compressor.layouts import config_of
from kvconform.conformance.compressor.moves import Tables
from kvconform.engine.component import Component, Operation
from kvconform.engine.scenario import Call, Case, Scenario, Step
from kvconform.engine.tensors import TensorRecord

_HOLES = Call(op.SetTables([[0, 1, -1, 1], [0, 1, 3, 1], [0, 1, 2, 1]], [8, 9, -1]))
"""Position 2 has no slot in any row, each time for another reason."""


def _case(
    component: Component, name: str, layout: str, wrong: Sequence[Operation], *before: Step, **fields: Any
) -> Case:
    steps = [*before, *(Call(operation, illegal=True) for operation in wrong)]
    config = config_of(component, layout, debug=True, **fields)
    return Case.fixed(f"illegal/{name}", "standard", Scenario(component, config, steps, 0 if fields else None))


def _ones(*shape: int, dtype: torch.dtype = torch.float32) -> TensorRecord:
    return TensorRecord.of(torch.ones(shape, dtype=dtype))


def cases() -> Iterator[Case]:
    yield from _plan_cases()
    yield from _step_cases()
    yield from _nearly_illegal_cases()


def _plan_cases() -> Iterator[Case]:
    decode, prefill, on_device = op.PlanDecode, op.PlanPrefill, op.PlanOnDevice
    paged, tables = "c4-page8-ring8", Tables(2, 16)
    yield _case(DECODE_PLAN, "wrong-lengths", "c4-legacy", [decode([], []), decode([0], [0]), decode([0, 1], [1])])
    yield _case(DECODE_PLAN, "slot-past-int32", "c128-legacy", [decode([2**24], [1]), decode([-1], [1])])
    yield _case(
        DECODE_PLAN, "outside-the-tables", paged, [decode([2], [1]), decode([-1], [1]), decode([0], [17])], tables
    )
    yield _case(DECODE_PLAN, "holes-in-the-tables", paged, [decode([row], [3]) for row in range(3)], _HOLES)

    wrong: list[Operation] = [prefill([], [], []), prefill([0, 1], [4, 4], [4, 0]), prefill([0], [4], [5])]
    wrong += [prefill([0, 1], [4, 4], [4, -1]), prefill([0], [4, 4], [4, 4])]
    yield _case(PREFILL_PLAN, "wrong-lengths", "c4-legacy", wrong)
    wrong = [prefill([0], [4], [4], graph, count) for graph in (False, True) for count in (3, 5)]
    yield _case(PREFILL_PLAN, "wrong-token-count", paged, [*wrong, on_device([0], [4], [4], 3)], tables)
    wrong = [prefill([0], [65536], [65536]), prefill([0, 1], [2**31 - 1] * 2, [2**31 - 1] * 2)]
    yield _case(PREFILL_PLAN, "65536-tokens", "c128-legacy", wrong)
    wrong = [on_device([0] * 1025, [1] * 1025, [1] * 1025, 1025), on_device([0], [1], [1], 65536)]
    wrong += [on_device([0, 1], [1, 1], [1, 0], 1), on_device([0], [4], [5], 8), on_device([0], [4], [-1], 8)]
    yield _case(PREFILL_PLAN, "past-device-mode", paged, wrong, tables)
    yield _case(PREFILL_PLAN, "slot-past-int32", "c4-legacy", [prefill([2**28], [1], [1]), prefill([-1], [1], [1])])
    wrong = [prefill([2], [1], [1]), prefill([0], [17], [1]), on_device([2], [1], [1], 1), on_device([0], [17], [1], 1)]
    yield _case(PREFILL_PLAN, "outside-the-tables", paged, wrong, tables)
    yield _case(PREFILL_PLAN, "holes-in-the-tables", paged, [prefill([row], [4], [2]) for row in range(3)], _HOLES)


def _step_cases() -> Iterator[Case]:
    """The pool has 20 slots: row 1's ring is in it, and only half of row 2's."""
    pool, ape = {"size": 8, "head_dim": 2}, _ones(8, 2)
    prefill, decode = Call(op.PlanPrefill([0], [5], [5]), name="p"), Call(op.StepPlanDecode([0, 1], [4, 1]), name="d")
    wrong = [
        op.Compress("p", _ones(4, 8), ape),
        op.Compress("d", _ones(1, 8), ape),
        op.Compress("p", _ones(5, 4), ape),
        op.Compress("d", _ones(2, 8), _ones(4, 2)),
        op.Compress("d", _ones(2, 8, dtype=torch.int32), ape),
    ]
    yield _case(STEP, "wrong-tensors", "c4-legacy", wrong, prefill, decode, **pool)
    saves_nothing = Call(op.PlanPrefill([0], [128], [128]), name="p")
    wrong = [op.Compress("p", _ones(127, 4), _ones(128, 2))]
    yield _case(STEP, "window-past-the-input", "c128-legacy", wrong, saves_nothing, size=128, head_dim=2)
    plans = {
        "outside-the-pool": [
            op.PlanPrefill([0, 2], [1, 5], [1, 1]),
            op.StepPlanDecode([0, 2], [1, 5]),
            op.PlanPrefill([2], [12], [2]),
        ],
        "one-slot-twice": [op.PlanPrefill([1, 1], [1, 1], [1, 1]), op.StepPlanDecode([1, 1], [2, 10])],
    }
    for name, operations in plans.items():
        named = [Call(operation, name=str(at)) for at, operation in enumerate(operations)]
        wrong = [op.Compress(str(at), _ones(2, 8), ape) for at in range(len(named))]
        yield _case(STEP, name, "c4-legacy", wrong, *named, **pool)


def _nearly_illegal_cases() -> Iterator[Case]:
    """Legal calls. Slot 0 is a slot like any other, and a hole is no fault before the tokens that a plan reads."""
    tables = Call(op.SetTables([[-1, 0, 1, 2, 3, 4]], [0, 1, 2, 3, 4]))
    for component, plan in ((DECODE_PLAN, op.PlanDecode([0], [6])), (PREFILL_PLAN, op.PlanPrefill([0], [6], [1]))):
        config = config_of(component, "c4-page8-ring8", debug=True)
        yield Case.fixed("edge/slot-0-after-a-hole", "standard", Scenario(component, config, [tables, Call(plan)]))
    scattered = [Call(op.SetTables([[0, 1, 2]], [0, 9, 18])), Call(op.PlanDecode([0], [3]))]
    scenario = Scenario(DECODE_PLAN, config_of(DECODE_PLAN, "c4-page8-ring8"), scattered)
    yield Case.fixed("edge/each-token-in-another-page", "standard", scenario)
    padded = [Call(op.PlanPrefill([0], [16], [16], True), name="p"), Call(op.Compress("p", _ones(16, 8), _ones(8, 2)))]
    scenario = Scenario(STEP, config_of(STEP, "c4-legacy", size=8, head_dim=2, debug=True), padded, 0)
    yield Case.fixed("edge/padding-repeats-no-slot", "standard", scenario)
