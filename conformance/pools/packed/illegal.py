"""Calls that break a precondition. With `debug` on, each is refused, and not one byte changes."""

import math
from collections.abc import Iterator
from typing import Any

import torch

from kvconform.conformance.pools import operations as pool_op
from kvconform.conformance.pools.mapping import SetEntries
from kvconform.conformance.pools.packed import operations as op
from kvconform.conformance.pools.packed import stories
from kvconform.conformance.pools.packed.stories import filled, index_keys, pack, sparse_row
from kvconform.conformance.pools.stories import rows
from kvconform.engine.component import Operation
from kvconform.engine.scenario import Call, Case


def _refused(config: Any, *opening: Call, **wrong: list[Operation]) -> Iterator[Case]:
    return stories.examples(config, *opening, fill=0).each_illegal({key.replace("_", "-"): wrong[key] for key in wrong})


def _dsa() -> Iterator[Case]:
    one, two = rows("bfloat16", [1]), rows("bfloat16", [1], [2])
    yield from _refused(
        stories.DSA,
        Call(pool_op.Backup([64, 65]), name="b"),
        slot_out_of_range=[index_keys(5, [192], 1), op.MoveSlots([64], [192]), op.GetIndexKeys(5, 1, [3])],
        repeated_slot=[index_keys(5, [64, 64], 1, 2), op.MoveSlots([64, 64], [65, 66])],
        wrong_shape=[op.Restore("b", [128]), op.Restore("b", []), op.MoveSlots([64], [65, 66])],
        layer_without_pages=[index_keys(4, [64], 1), index_keys(6, [64], 1), op.GetIndexScales(4, 1, [1])],
        not_a_row=[pool_op.Backup([65]), pool_op.Backup([0]), op.Restore("b", [128, 130])],
    )
    nope, rope = sparse_row((1, 1, 512), {0: 1}), sparse_row((1, 1, 64), {0: 1})
    yield from _refused(
        stories.PACKED_DSA,
        packed_rows=[
            *(op.SetParts(0, [64], rope, rope), op.SetParts(0, [64], nope, nope), op.SetParts(0, [128], nope, rope)),
            op.SetParts(0, [64], sparse_row((1, 1, 512), {9: math.inf}), rope),
            *(pool_op.SetRow(0, [64], sparse_row((1, 1, 656), {0: 1})), pool_op.GetParts(0, [64])),
        ],
    )
    yield from _refused(stories.HISPARSE_DSA, no_mapping=[op.ToDevice([64]), op.SetParts(0, [64], one, one)])
    yield from _refused(
        stories.HISPARSE_DSA,
        *(Call(op.Register(320)), Call(SetEntries([(64, 70), (65, 70), (66, 192)]))),
        slot_out_of_range=[
            *(op.SetParts(0, [slot], one, one) for slot in (-2, 66, 320)),
            *(op.FullToDevice([-2]), index_keys(0, [320], 1), op.Transfer([192], [64])),
        ],
        repeated_slot=[op.SetParts(0, [64, 65], two, two), op.Transfer([64, 64], [65, 66])],
        no_cpu_copies=[op.NoBackup([64])],
    )


def _dsv4() -> Iterator[Case]:
    keys, halves = filled(torch.float8_e4m3fn, 128, 1), filled(torch.bfloat16, 128, 1)
    yield from _refused(
        stories.INDEX,
        slot_out_of_range=[index_keys(0, [-2], 1), op.GetIndex(0, [65], [[1, 3]]), op.GetIndex(0, [1], [[-1]])],
        repeated_slot=[index_keys(0, [5, 5], 1, 2)],
        wrong_shape=[
            *(index_keys(0, [5], 1, 2), op.SetIndex(0, [5], keys, filled(torch.float32, 2, 1))),
            op.SetIndex(0, [5], halves, filled(torch.float32, 1, 1)),
            *(op.GetIndex(0, [65], [[1]]), op.GetIndex(0, [-1], [[1]]), op.GetIndex(0, [1, 1], [[1]])),
        ],
    )
    nope, rope, scales = pack(1)
    row = sparse_row((1, 512), {0: 1})
    yield from _refused(
        stories.KEYS,
        slot_out_of_range=[op.SetPack(0, [12], *pack(1)), op.SetFused(0, [-2], row), op.SetFused(1, [4], row)],
        repeated_slot=[op.SetPack(0, [5, 5], *pack(1, 2))],
        wrong_shape=[
            *(op.SetPack(0, [5], nope, rope, filled(torch.uint8, 8, 1)), op.SetFused(0, [5, 6], row)),
            *(op.SetPack(0, [5], nope, filled(torch.float16, 64, 1), scales), op.SetFused(0, [5], halves)),
        ],
        not_finite=[op.SetFused(0, [5], sparse_row((1, 512), {447: value})) for value in (math.nan, -math.inf)],
    )
    yield from _refused(
        stories.HISPARSE_C4,
        *(Call(op.Register(16)), Call(SetEntries([(4, 9), (5, 9), (6, 12)]))),
        slot_out_of_range=[op.SetFused(0, [6], row), op.SetPack(0, [16], *pack(1)), op.FullToDevice([67])],
        repeated_slot=[op.SetPack(0, [4, 5], *pack(1, 2))],
        no_cpu_copies=[op.NoBackup([4])],
    )
    yield from _refused(
        stories.DSV4,
        slot_out_of_range=[op.SetExtraPack(4, [4], *pack(1)), op.SetWindowFused(2, [12], row), op.ClearRing(1)],
        layer_without_the_part=[op.SetExtraFused(3, [1], row), index_keys(4, [32], 1), op.SetWindowFused(1, [4], row)],
        no_mapping=[op.ToWindow([4])],
    )


def cases() -> Iterator[Case]:
    yield from _dsa()
    yield from _dsv4()
