"""A plan that a CUDA graph has captured, and that `copy_` refills before each replay."""

from collections.abc import Iterator

import torch

from kvconform.conformance.compressor import operations as op
from kvconform.conformance.compressor.components import DECODE_PLAN, PREFILL_PLAN, STEP
from kvconform.conformance.compressor.layouts import examples
from kvconform.conformance.compressor.moves import Tables
from kvconform.conformance.compressor.plans import COMPRESS, DECODE, WRITE
from kvconform.conformance.compressor.stories import NO_COMPRESS, NO_WRITE, SHIFTED, recorded
from kvconform.conformance.kit import step
from kvconform.engine.scenario import Case
from kvconform.engine.tensors import TensorRecord

_REFILL = op.CopyPlan("graph", "next")


def cases() -> Iterator[Case]:
    yield from _stories()
    yield from _sweeps()
    yield from _illegal()


def _stories() -> Iterator[Case]:
    yield examples(DECODE_PLAN, "c4-page8-ring8").story(
        "a-refill-has-the-next-batch",
        *(SHIFTED, step(op.PlanDecode([0], [1], captured=True), name="graph")),
        step(op.PlanDecode([1], [10]), name="next"),
        step(_REFILL, {"plan_d": recorded(DECODE.write([(10, 17, 3, 4)]))}),
        level="standard",
    )
    # The captured batch finishes a row and saves four tokens. The next one finishes none, and saves two.
    shorter = {
        "plan_c": recorded(COMPRESS.write([NO_COMPRESS] * 4)),
        "plan_w": recorded(WRITE.write([(0, 16), (1, 17), NO_WRITE, NO_WRITE])),
    }
    yield examples(PREFILL_PLAN, "c4-page8-ring8").story(
        "a-refill-leaves-no-old-entry",
        *(SHIFTED, step(op.PlanOnDevice([1], [4], [4], 4, captured=True), name="graph")),
        *(step(op.PlanOnDevice([1], [10], [2], 4), name="next"), step(_REFILL, shorter)),
        level="standard",
    )


def _sweeps() -> Iterator[Case]:
    """A refill in each layout, and refills of and from a refilled plan. The step then runs by the new entries."""
    for layout in ("c4-legacy", "c128-page256-ring128"):
        decodes = [op.PlanDecode([2, 0], [length, 128], captured=True) for length in (1, 131, 256)]
        prefills = [op.PlanPrefill([2, 0], [128, end], [6, 3], True, captured=True) for end in (3, 129, 70)]
        for planner, plans in ((DECODE_PLAN, decodes), (PREFILL_PLAN, prefills)):
            made = [step(plan, name=name) for name, plan in zip("abc", plans, strict=True)]
            refills = [step(op.CopyPlan(*names)) for names in ("ab", "bc", "ca", "aa")]
            yield examples(planner, layout).sweep(f"refills-{layout}", Tables(3, 256), *made, *refills)
    tokens, ape = (TensorRecord.of(torch.arange(8.0 * width).view(8, width).sin()) for width in (4 * 128, 128))
    yield examples(STEP, "c4-legacy").sweep(
        "a-step-by-a-refilled-plan",
        step(op.PlanPrefill([0], [8], [8], True, captured=True), name="graph"),
        step(op.PlanPrefill([1, 0], [5, 3], [5, 3], True), name="next"),
        *(step(_REFILL), step(op.Compress("graph", tokens, ape))),
        size=16,
        head_dim=128,
    )


def _illegal() -> Iterator[Case]:
    """A plan of one entry would fit a larger one by broadcasting."""
    one, two = op.PlanDecode([0], [4]), op.PlanDecode([0, 1], [1, 2], captured=True)
    named = step(two, name="graph"), step(one, name="next")
    yield examples(DECODE_PLAN, "c4-legacy").illegal("refill-of-another-size", *named, _REFILL)
    # Both plans have one compress entry, so only their write entries differ in number.
    four, five = op.PlanPrefill([0], [4], [4], captured=True), op.PlanPrefill([1], [5], [5])
    named, unchanged = (step(four, name="graph"), step(five, name="next")), step(op.CopyPlan("graph", "graph"))
    yield examples(PREFILL_PLAN, "c4-legacy").illegal("refill-of-another-size", *named, _REFILL, unchanged)
