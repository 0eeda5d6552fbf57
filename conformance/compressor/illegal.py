"""Calls past the limits. With `debug` on, each is refused and writes nothing."""

from collections.abc import Iterator

import torch

from kvconform.conformance.compressor import operations as op
from kvconform.conformance.compressor.components import DECODE_PLAN, PREFILL_PLAN, STEP
from kvconform.conformance.compressor.layouts import examples
from kvconform.conformance.compressor.moves import Tables
from kvconform.engine.component import Operation
from kvconform.engine.scenario import Call, Case
from kvconform.engine.tensors import TensorRecord

_HOLES = Call(op.SetTables([[0, 1, -1, 1], [0, 1, 3, 1], [0, 1, 2, 1]], [8, 9, -1]))
"""Position 2 has no slot in any row, each time for another reason."""


def _ones(*shape: int, dtype: torch.dtype = torch.float32) -> TensorRecord:
    return TensorRecord.of(torch.ones(shape, dtype=dtype))


def cases() -> Iterator[Case]:
    yield from _plan_cases()
    yield from _step_cases()
    yield from _nearly_illegal_cases()


def _plan_cases() -> Iterator[Case]:
    decode, prefill, on_device = op.PlanDecode, op.PlanPrefill, op.PlanOnDevice
    legacy, paged = examples(DECODE_PLAN, "c4-legacy"), examples(DECODE_PLAN, "c4-page8-ring8")
    tables = Tables(2, 16)
    yield legacy.illegal("wrong-lengths", decode([], []), decode([0], [0]), decode([0, 1], [1]))
    yield examples(DECODE_PLAN, "c128-legacy").illegal("slot-past-int32", decode([2**24], [1]), decode([-1], [1]))
    yield paged.illegal("outside-the-tables", tables, decode([2], [1]), decode([-1], [1]), decode([0], [17]))
    yield paged.illegal("holes-in-the-tables", _HOLES, *(decode([row], [3]) for row in range(3)))

    legacy, paged = examples(PREFILL_PLAN, "c4-legacy"), examples(PREFILL_PLAN, "c4-page8-ring8")
    wrong: list[Operation] = [prefill([], [], []), prefill([0, 1], [4, 4], [4, 0]), prefill([0], [4], [5])]
    yield legacy.illegal("wrong-lengths", *wrong, prefill([0, 1], [4, 4], [4, -1]), prefill([0], [4, 4], [4, 4]))
    wrong = [prefill([0], [4], [4], graph, count) for graph in (False, True) for count in (3, 5)]
    yield paged.illegal("wrong-token-count", tables, *wrong, on_device([0], [4], [4], 3))
    wrong = [prefill([0], [65536], [65536]), prefill([0, 1], [2**31 - 1] * 2, [2**31 - 1] * 2)]
    yield examples(PREFILL_PLAN, "c128-legacy").illegal("65536-tokens", *wrong)
    wrong = [on_device([0] * 1025, [1] * 1025, [1] * 1025, 1025), on_device([0], [1], [1], 65536)]
    wrong += [on_device([0, 1], [1, 1], [1, 0], 1), on_device([0], [4], [5], 8), on_device([0], [4], [-1], 8)]
    yield paged.illegal("past-device-mode", tables, *wrong)
    yield legacy.illegal("slot-past-int32", prefill([2**28], [1], [1]), prefill([-1], [1], [1]))
    wrong = [prefill([2], [1], [1]), prefill([0], [17], [1]), on_device([2], [1], [1], 1), on_device([0], [17], [1], 1)]
    yield paged.illegal("outside-the-tables", tables, *wrong)
    yield paged.illegal("holes-in-the-tables", _HOLES, *(prefill([row], [4], [2]) for row in range(3)))


def _step_cases() -> Iterator[Case]:
    """The pool has 20 slots: row 1's ring is in it, and only half of row 2's."""
    legacy, ape = examples(STEP, "c4-legacy"), _ones(8, 2)
    prefill, decode = Call(op.PlanPrefill([0], [5], [5]), name="p"), Call(op.StepPlanDecode([0, 1], [4, 1]), name="d")
    wrong = [
        op.Compress("p", _ones(4, 8), ape),
        op.Compress("d", _ones(1, 8), ape),
        op.Compress("p", _ones(5, 4), ape),
        op.Compress("d", _ones(2, 8), _ones(4, 2)),
        op.Compress("d", _ones(2, 8, dtype=torch.int32), ape),
    ]
    yield legacy.illegal("wrong-tensors", prefill, decode, *wrong, size=8, head_dim=2)
    saves_nothing = Call(op.PlanPrefill([0], [128], [128]), name="p")
    wrong = [op.Compress("p", _ones(127, 4), _ones(128, 2))]
    yield examples(STEP, "c128-legacy").illegal("window-past-the-input", saves_nothing, *wrong, size=128, head_dim=2)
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
        yield legacy.illegal(name, *named, *wrong, size=8, head_dim=2)


def _nearly_illegal_cases() -> Iterator[Case]:
    """Legal calls. Slot 0 is a slot like any other, and a hole is no fault before the tokens that a plan reads."""
    tables = op.SetTables([[-1, 0, 1, 2, 3, 4]], [0, 1, 2, 3, 4])
    for component, plan in ((DECODE_PLAN, op.PlanDecode([0], [6])), (PREFILL_PLAN, op.PlanPrefill([0], [6], [1]))):
        yield examples(component, "c4-page8-ring8").edge("slot-0-after-a-hole", tables, plan, debug=True)
    scattered = op.SetTables([[0, 1, 2]], [0, 9, 18]), op.PlanDecode([0], [3])
    yield examples(DECODE_PLAN, "c4-page8-ring8").edge("each-token-in-another-page", *scattered)
    padded = examples(STEP, "c4-legacy").but(opening=[Call(op.PlanPrefill([0], [16], [16], True), name="p")])
    compress = op.Compress("p", _ones(16, 8), _ones(8, 2))
    yield padded.edge("padding-repeats-no-slot", compress, size=8, head_dim=2, debug=True)
