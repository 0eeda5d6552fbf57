"""Short stories with literal numbers. They bind the reference too. The illegal calls follow them."""

from collections.abc import Iterator
from typing import Any

import msgspec

from kvconform.conformance.kit import Examples
from kvconform.conformance.pools import operations as pool_op
from kvconform.conformance.pools import queries
from kvconform.conformance.pools.components import MHA, MLA
from kvconform.conformance.pools.mla_indexed import operations as op
from kvconform.conformance.pools.mla_indexed.components import INDEXED
from kvconform.conformance.pools.stories import read, rows
from kvconform.contract import MhaConfig
from kvconform.contract.configs import DTYPE_NAMES, DtypeName
from kvconform.engine.component import Operation
from kvconform.engine.scenario import Call, Case
from kvconform.engine.tensors import TensorRecord

MLA_SHAPE: dict[str, Any] = {
    "size": 8,
    "page_size": 4,
    "layer_num": 2,
    "start_layer": 3,
    "kv_lora_rank": 2,
    "qk_rope_head_dim": 1,
}
_MLA, _INDEXED = Examples(MLA, MLA_SHAPE), Examples(INDEXED, MLA_SHAPE | {"index_head_dim": 3})


def cases() -> Iterator[Case]:
    """The MHA and MLA stories are calls that SGLang's Ascend classes get wrong, or once did."""
    yield from _mha_stories()
    yield from _mla_stories()
    yield from _indexed_stories()


def _mha_stories() -> Iterator[Case]:
    half: DtypeName = "float16"
    config = MhaConfig(size=4, page_size=2, dtype=half, layer_num=1, head_num=1, head_dim=1, v_head_dim=2)
    write = Call(pool_op.SetKv(0, [2, 5], rows(half, [1], [2]), rows(half, [3, 4], [5, 6])))
    stories = {
        "an-item-is-one-page": [
            Call(queries.BufferInfos(), {"lens": [12, 24], "item_lens": [4, 8]}),
            Call(queries.ReadPage(2), {"k": _page(half, [[0], [2]]), "v": _page(half, [[0, 0], [5, 6]])}),
        ],
        "a-backup-keeps-a-wider-v": [
            Call(pool_op.Backup([5]), name="b"),
            Call(pool_op.Restore("b", [3])),
            read(pool_op.Read(0, [3]), k=rows(half, [2]), v=rows(half, [5, 6])),
        ],
    }
    for name, steps in stories.items():
        yield Examples(MHA, config).story(name, write, *steps)


def _mla_stories() -> Iterator[Case]:
    for dtype in DTYPE_NAMES:
        yield _MLA.story(
            f"whole-rows-without-cache-v-{dtype}",
            Call(pool_op.SetRow(4, [11], rows(dtype, [1, 2, 3]))),
            Call(pool_op.SetRow(4, [5], rows("float16" if dtype == "bfloat16" else "bfloat16", [4, 5, 6]))),
            read(pool_op.Read(4, [5, 11]), k=rows(dtype, [4, 5, 6], [1, 2, 3]), v=rows(dtype, [4, 5], [1, 2])),
            level="smoke" if dtype == "float8_e4m3fn" else "standard",
            dtype=dtype,
        )
    half: DtypeName = "float16"
    yield _MLA.story(
        "a-move-carries-both-parts",
        Call(pool_op.SetRow(4, [11], rows(half, [1, 2, 3]))),
        Call(pool_op.MoveSlots([4], [11])),
        read(pool_op.Read(4, [4]), k=rows(half, [1, 2, 3]), v=rows(half, [1, 2])),
        dtype=half,
    )
    e5m2: DtypeName = "float8_e5m2"
    zeros = read(pool_op.Read(3, [4]), k=rows(e5m2, [0, 0, 0]), v=rows(e5m2, [0, 0]))
    yield _MLA.story("views-of-fp8-are-not-bytes", zeros, dtype=e5m2)


def _page(dtype: DtypeName, values: list[list[float]]) -> Any:
    """Of a pool with one layer and one head."""
    return msgspec.to_builtins(TensorRecord.of(rows(dtype, *values).tensor()[None]))


def _read_index(layer_id: int, loc: list[int], due: TensorRecord) -> Call:
    return Call(op.ReadIndexK(layer_id, loc), msgspec.to_builtins(due))


def _indexed_stories() -> Iterator[Case]:
    brain: DtypeName = "bfloat16"
    e4m3: DtypeName = "float8_e4m3fn"
    yield _INDEXED.story(
        "the-key-is-latent-and-the-value-is-rope",
        Call(op.SetKv(3, [4], rows(brain, [1, 2]), rows(brain, [3]))),
        Call(op.SetKv(3, [5], rows(brain, [4, 5, 6]))),
        read(pool_op.GetParts(3, [4, 5]), nope=rows(e4m3, [1, 2], [4, 5]), rope=rows(e4m3, [3], [6])),
        dtype=e4m3,
    )
    flat = TensorRecord.of(rows(brain, [17, 19, 500]).tensor()[:, 0])
    yield _INDEXED.story(
        "index-k-is-cast-and-has-no-scales",
        Call(op.SetIndexK(4, [11], flat)),
        _read_index(4, [11, 10], rows(e4m3, [16, 20, 448], [0, 0, 0])),
        _read_index(3, [11], rows(e4m3, [0, 0, 0])),
        dtype=e4m3,
    )
    yield _INDEXED.story(
        "moves-and-backups-carry-index-k",
        Call(op.SetIndexK(4, [4, 0, 5, 0], rows(brain, [1, 2, 3], [9, 9, 9], [4, 5, 6], [8, 8, 8]))),
        Call(pool_op.Backup([4]), name="b"),
        Call(pool_op.MoveSlots([4, 5], [5, 4])),
        Call(pool_op.Restore("b", [8])),
        _read_index(4, [4, 5, 8], rows(brain, [4, 5, 6], [1, 2, 3], [1, 2, 3])),
        dtype=brain,
    )
    widths = {"get_key_buffer": 2, "get_value_buffer": 1, "get_index_k_buffer": 3}
    yield _INDEXED.story(
        "three-paged-buffers",
        Call(queries.SizeBytes(), 144),
        Call(op.BufferInfos(), {"lens": [24, 24, 12, 12, 36, 36], "item_lens": [8, 8, 4, 4, 12, 12]}),
        Call(op.StateInfos(), {"lens": [36, 36], "item_lens": [12, 12]}),
        Call(op.Views(4), {name: {"dtype": e4m3, "shape": [3, 4, 1, x], "waits": [1]} for name, x in widths.items()}),
        dtype=e4m3,
    )


def illegal() -> Iterator[Case]:
    one, two, three, four = (rows("float16", [1] * width, [2] * width) for width in (1, 2, 3, 4))
    wrong: dict[str, list[Operation]] = {
        "slot-out-of-range": [
            *(op.SetIndexK(3, [4, slot], four) for slot in (12, -2)),
            *(op.SetKv(3, [4, slot], two, one) for slot in (12, -2)),
        ],
        "repeated-slot": [op.SetIndexK(3, [5, 5], four), op.SetKv(3, [5, 5], three)],
        "layer-out-of-range": [op.SetIndexK(2, [4, 5], four), op.SetIndexK(5, [4, 5], four), op.ReadIndexK(2, [4])],
        "wrong-shape": [
            *(op.SetIndexK(3, [4, 5], three), op.SetIndexK(3, [4], four)),
            *(op.SetKv(3, [4, 5], two), op.SetKv(3, [4, 5], two, two), op.SetKv(3, [4, 5], three, one)),
        ],
    }
    yield from Examples(INDEXED, MLA_SHAPE | {"dtype": "float16", "index_head_dim": 4}, fill=0).each_illegal(wrong)
