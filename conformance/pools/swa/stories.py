"""Short stories with literal numbers, which bind the reference too, and illegal calls."""

from collections.abc import Iterator

import msgspec

from kvconform.conformance.kit import Examples
from kvconform.conformance.pools import queries
from kvconform.conformance.pools.mapping import Register, SetEntries
from kvconform.conformance.pools.operations import Backup
from kvconform.conformance.pools.stories import read, rows
from kvconform.conformance.pools.swa import operations as op
from kvconform.conformance.pools.swa.components import SWA_POOL
from kvconform.contract.pools.swa import SwaPoolConfig
from kvconform.engine.component import Operation
from kvconform.engine.scenario import Call, Case
from kvconform.engine.tensors import TensorRecord

_CONFIG = SwaPoolConfig(
    size=8,
    size_swa=4,
    page_size=2,
    dtype="float16",
    full_attention_layer_ids=(1,),
    swa_attention_layer_ids=(2, 0),
    head_num=1,
    head_dim=1,
)
_MAPPED = Call(Register(10)), Call(SetEntries([(6, 2), (7, 3), (9, 5)]))


def _column(*values: float) -> TensorRecord:
    return rows("float16", *([value] for value in values))


def _write(layer_id: int, loc: list[int], *values: float) -> op.SetKv:
    return op.SetKv(layer_id, loc, _column(*values), _column(*values))


def _holds(layer_id: int, loc: list[int], *values: float) -> Call:
    return read(op.Read(layer_id, loc), k=_column(*values), v=_column(*values))


def _stories() -> dict[str, list[Call]]:
    written = *_MAPPED, Call(_write(1, [5, 6, 7], 50, 60, 70)), Call(_write(0, [2, 3, 4, 5], 2, 3, 4, 5))
    return {
        "the-caller-translates-writes": [
            *_MAPPED,
            Call(op.Translate([5, 6, 7, -1]), [0, 2, 3, -1]),
            Call(msgspec.structs.replace(_write(0, [5, 6, 7], 1, 2, 3), swa_loc=[0, 2, 3])),
            _holds(0, [2, 3, 5], 2, 3, 0),
            Call(SetEntries([(5, 4), (6, 0)])),
            Call(op.Translate([5, 6]), [4, 0]),
        ],
        "a-move-translates-for-itself": [
            *written,
            Call(op.MoveSlots([9, 4], [6, 7])),
            _holds(1, [4, 9], 70, 60),
            _holds(0, [2, 3, 4, 5], 2, 3, 4, 2),
        ],
        "window-rows-return-if-mapped-then-and-now": [
            *written,
            Call(Backup([5, 6, 7]), name="b"),
            Call(SetEntries([(2, 4), (4, 5), (9, 0)])),
            Call(op.Restore("b", [2, 3, 4])),
            _holds(1, [2, 3, 4], 50, 60, 70),
            _holds(0, [2, 3, 4, 5], 2, 3, 4, 3),
        ],
        "a-backup-without-a-mapping": [
            Call(_write(1, [5], 50)),
            Call(Backup([5]), name="b"),
            Call(op.Restore("b", [6])),
            _holds(1, [6], 50),
        ],
        "each-pool-lists-its-own-buffers": [
            Call(queries.SizeBytes(), [44, 44]),
            Call(op.FullInfos(), {"starts": ["full_k 1", "full_v 1"], "lens": [20, 20], "item_lens": [4, 4]}),
            Call(
                op.WindowInfos(),
                {"starts": ["swa_k 2", "swa_k 0", "swa_v 2", "swa_v 0"], "lens": [12] * 4, "item_lens": [4] * 4},
            ),
            Call(queries.LayerWaits(2), {"get_key_buffer": [2], "get_value_buffer": [2], "get_kv_buffer": [2]}),
        ],
    }


def illegal() -> Iterator[Case]:
    # Slots 3 and 6 share a window slot, and slot 8 has one that is past the window pool's end.
    start = [*_MAPPED, Call(SetEntries([(3, 2), (8, 6)])), Call(Backup([6, 7]), name="b")]
    wrong: dict[str, list[Operation]] = {
        "slot-out-of-range": [
            *(_write(0, [6], 1), _write(1, [10], 1), op.Translate([10]), op.Translate([-2]), Backup([-1])),
            *(op.MoveSlots([8], [7]), op.MoveSlots([7], [8]), Backup([8]), op.Restore("b", [7, 8])),
        ],
        "repeated-slot": [_write(2, [3, 3], 1, 2), op.MoveSlots([3, 6], [7, 9]), op.Restore("b", [3, 6])],
        "wrong-shape": [_write(0, [2, 3], 1), op.MoveSlots([6, 7], [9]), op.Restore("b", [6])],
        "unknown-layer": [_write(3, [2], 1), op.Read(-1, [2])],
    }
    examples = Examples(SWA_POOL, _CONFIG, fill=0)
    yield from examples.but(opening=start).each_illegal(wrong)
    yield examples.illegal("no-mapping", op.Translate([2]), op.MoveSlots([2], [3]))


def cases() -> Iterator[Case]:
    return (Examples(SWA_POOL, _CONFIG).story(name, *steps) for name, steps in _stories().items())
