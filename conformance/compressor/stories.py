"""Short stories with literal numbers. They bind the reference too."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import torch

from kvconform.conformance.compressor import operations as op
from kvconform.conformance.compressor.components import DECODE_PLAN, PREFILL_PLAN, STEP, WINDOWS
from kvconform.conformance.compressor.layouts import examples
from kvconform.conformance.compressor.plans import COMPRESS, DECODE, WRITE
from kvconform.engine.scenario import Call, Case
from kvconform.engine.tensors import TensorRecord

Tuples = Sequence[tuple[int, ...]]

NO_COMPRESS, NO_WRITE = (0xFFFFFFFF, 0, 0, -1, -1), (0xFFFFFFFF, -1)
SHIFTED = Call(op.SetTables([[0] * 16, list(range(16))], list(range(8, 24))))
"""The window slot of row 1's position `p` is `p + 8`."""
SWAPPED = Call(op.SetTables([list(range(512))], [*range(768, 1024), *range(256, 512)]))
"""Row 0 has the SWA pages 3 and 1, of 256 slots."""


def recorded(tensor: torch.Tensor) -> Any:
    return msgspec.to_builtins(TensorRecord.of(tensor))


def _prefill(operation: op.Prefill, compress: Tuples, write: Tuples) -> Call:
    return Call(operation, {"plan_c": recorded(COMPRESS.write(compress)), "plan_w": recorded(WRITE.write(write))})


def _decode(rows: list[int], seq_lens: list[int], *entries: tuple[int, ...]) -> Call:
    return Call(op.PlanDecode(rows, seq_lens), {"plan_d": recorded(DECODE.write(list(entries)))})


def cases() -> Iterator[Case]:
    yield from _decode_stories()
    yield from _prefill_stories()
    yield from _step_stories()


def _decode_stories() -> Iterator[Case]:
    yield examples(DECODE_PLAN, "c4-legacy").story(
        "two-pages-take-turns",
        _decode([1, 0, 1], [8, 1, 9], (8, 15, 2, 3), (1, 0, 0, 0), (9, 8, 3, 2)),
    )
    yield examples(DECODE_PLAN, "c4-page8-ring8").story("a-ring-per-page", SHIFTED, _decode([1], [10], (10, 17, 3, 4)))
    by_row = _decode([2], [256], (256, 767, 4, 5))
    yield examples(DECODE_PLAN, "c128-page256-ring256").story("by-request-row", by_row, c128_slot_rule="request_row")
    by_tables = _decode([0], [258], (258, 129, 3, 1))
    yield examples(DECODE_PLAN, "c128-page256-ring128-tables").story("through-the-tables", SWAPPED, by_tables)
    largest = _decode([2**28 - 1], [2**31 - 1], (2**31 - 1, 2**31 - 2, 2**29 - 2, 2**29 - 1))
    yield examples(DECODE_PLAN, "c4-legacy").story("largest-row-and-length", largest)


def _prefill_stories() -> Iterator[Case]:
    eleven, first_two = op.PlanPrefill([1], [14], [11]), [(4, 0, 7, 2, 2), (8, 4, 3, 2, 3)]
    yield examples(PREFILL_PLAN, "c4-legacy").story(
        "the-next-window-is-saved",
        _prefill(eleven, [*first_two, (12, 8, 0, 3, 2)], [(token, token + 3) for token in range(5, 11)]),
    )
    yield examples(PREFILL_PLAN, "c4-page8-ring8").story(
        "page-ends-are-saved",
        SHIFTED,
        _prefill(eleven, [*first_two, (12, 8, 0, -1, 0)], [(token, token + 11) for token in range(1, 11)]),
    )
    yield examples(PREFILL_PLAN, "c128-page256-ring128").story(
        "by-request-row",
        _prefill(op.PlanPrefill([2], [130], [5]), [(128, 2, 125, 2, 2)], [(3, 256), (4, 257)]),
        _prefill(op.PlanPrefill([5], [129], [2]), [(128, 0, 127, 5, 5)], [(1, 640)]),
        _prefill(op.PlanPrefill([5, 3], [1, 128], [1, 128]), [(128, 128, 0, -1, 1)], [(0, 640)]),
        _prefill(op.PlanPrefill([3], [256], [1]), [(256, 0, 127, 3, 3)], []),
        c128_slot_rule="request_row",
    )
    yield examples(PREFILL_PLAN, "c128-page256-ring128-tables").story(
        "through-the-tables",
        SWAPPED,
        _prefill(op.PlanPrefill([0], [258], [3]), [(256, 0, 127, 3, 3)], [(1, 128), (2, 129)]),
        _prefill(op.PlanPrefill([0], [384], [2]), [(384, 1, 126, 3, 1)], []),
    )
    compress, write = [(4, 1, 6, 2, 2)], [(0, 10), (1, 11)]
    yield examples(PREFILL_PLAN, "c4-page8-ring8").story(
        "padding",
        SHIFTED,
        _prefill(op.PlanPrefill([1], [4], [2], use_cuda_graph=True), [*compress, NO_COMPRESS], write),
        _prefill(op.PlanOnDevice([1], [4], [2], 3), [*compress, NO_COMPRESS, NO_COMPRESS], [*write, NO_WRITE]),
        _prefill(
            op.PlanOnDevice([0, 1, 0], [0, 4, 3], [0, 2, 0], 3), [*compress, *[NO_COMPRESS] * 2], [*write, NO_WRITE]
        ),
    )
    compress, write = [(128, 4, 123, 0, 0)], [(token, 123 + token) for token in range(6)]
    for rule, on_host, on_device in (("ring", write, write), ("four_on_device", write[5:], write[2:] + [NO_WRITE] * 2)):
        yield examples(PREFILL_PLAN, "c128-page256-ring256").story(
            f"draft-tokens-pad-{rule.replace('_', '-')}",
            Call(op.SetTables([list(range(256))], list(range(256)))),  # Both slot rules give the same.
            _prefill(op.PlanPrefill([0], [129], [6]), compress, on_host),
            _prefill(op.PlanOnDevice([0], [129], [6], 6), compress + [NO_COMPRESS] * 5, on_device),
            write_pad_rule=rule,
        )


def _floats(rows: Sequence[Any]) -> TensorRecord:
    return TensorRecord.of(torch.tensor(rows, dtype=torch.float32))


def _step(
    plan: op.Prefill | op.PlanDecode, tokens: Sequence[Sequence[float]], ape: Sequence[float], *out: float
) -> list[Call]:
    compress = op.Compress("plan", _floats(tokens), _floats([[bias] for bias in ape]))
    return [Call(plan, name="plan"), Call(compress, recorded(torch.tensor(out, dtype=torch.float32).view(-1, 1)))]


def _step_stories() -> Iterator[Case]:
    """The head size is 1, so a token of ratio 4 is: overlap value, own value, overlap score, own score."""
    tokens = [[10 * number, number, 0, 0] for number in range(1, 9)]
    yield examples(STEP, "c4-legacy").story(
        "equal-scores-give-the-mean",
        *_step(op.PlanPrefill([0], [7], [7]), tokens[:7], [0] * 8, (1 + 2 + 3 + 4) / 4),
        *_step(op.StepPlanDecode([0], [8]), tokens[7:], [0] * 8, (10 + 20 + 30 + 40 + 5 + 6 + 7 + 8) / 8),
        size=8,
        head_dim=1,
    )
    scored: list[Any] = [[1, 2, -math.inf, 500], [3, 4, 0, 500], *[[5, 6, -math.inf, -500]] * 2, *[[7, 8, 900, 0]] * 4]
    yield examples(STEP, "c4-legacy").story(
        "scores-and-bias-give-the-weights",
        *_step(
            op.PlanPrefill([0], [8], [8]), scored, [0, 0, 0, 0, math.log(3), 0, 0, 0], (3 * 2 + 4) / 4, (3 + 6 * 8) / 7
        ),
        size=8,
        head_dim=1,
    )
    rounded, kept = [[0, 257, 0, 0]], [[0, 1, 0, 0]]  # bfloat16 has 256 and 258.
    yield examples(STEP, "c4-legacy").story(
        "only-decode-rounds-its-newest-token",
        *_step(op.PlanPrefill([0, 1], [3, 3], [3, 3]), kept * 6, [0] * 8),
        *_step(op.PlanPrefill([0], [4], [1]), rounded, [0] * 8, (3 + 257) / 4),
        *_step(op.StepPlanDecode([1], [4]), rounded, [0] * 8, (3 + 256) / 4),
        size=16,
        head_dim=1,
        dtype="bfloat16",
    )
    yield examples(STEP, "c128-legacy").story(
        "prefill-reads-a-slot-before-it-writes-it",
        *_step(op.PlanPrefill([0], [127], [127]), [[1, 0]] * 127, [0] * 128),
        *_step(op.PlanPrefill([0], [130], [3]), [[129, 0], [999, 0], [999, 0]], [0] * 128, (127 + 129) / 128),
        size=128,
        head_dim=1,
    )
    pool = torch.zeros(3, 4, 4)
    pool[2, 3, 2:] = -math.inf
    new_pool = Call(op.StepPlanDecode([0], [1]), state={"state_pool": recorded(pool)})
    unfilled = examples(STEP, "c4-legacy").but(fill=None)
    yield unfilled.story("the-last-row-is-slot-minus-one", new_pool, level="standard", size=3, head_dim=1)

    missing, own = [[[0], [-math.inf]]] * 4, [[[number], [0]] for number in range(1, 9)]
    overlap = [[[10 * number], [0]] for number in range(1, 5)]
    windows = recorded(torch.tensor([missing + own[:4], overlap + own[4:]], dtype=torch.float32))
    yield examples(WINDOWS, "c4-legacy").story(
        "a-token-is-in-two-windows",
        Call(op.PlanPrefill([0], [8], [8]), name="plan"),
        Call(op.Gather("plan", _floats(tokens)), windows),
        size=8,
        head_dim=1,
    )
