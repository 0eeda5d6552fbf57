"""Short stories with literal numbers. They bind the reference too."""

from collections.abc import Iterator
from typing import Any

import msgspec
import torch

from kvconform.conformance.kit import Examples
from kvconform.conformance.pools import operations as op
from kvconform.conformance.pools import queries
from kvconform.conformance.pools.components import MHA, MLA
from kvconform.contract import MhaConfig, MlaConfig
from kvconform.contract.configs import DtypeName
from kvconform.engine.context import IndexForm
from kvconform.engine.scenario import Call, Case
from kvconform.engine.tensors import TensorRecord

_GETTERS = ("get_key_buffer", "get_value_buffer", "get_kv_buffer")


def rows(dtype: DtypeName, *values: list[float]) -> TensorRecord:
    """Each has one head."""
    return TensorRecord.of(torch.tensor(values, dtype=torch.float32)[:, None].to(getattr(torch, dtype)))


def row_of_bytes(dtype: DtypeName, hexadecimal: str) -> TensorRecord:
    data = bytes.fromhex(hexadecimal)
    return TensorRecord(dtype, [1, 1, len(data)], data)


def read(operation: op.Read | op.GetParts, **parts: TensorRecord) -> Call:
    return Call(operation, msgspec.to_builtins(parts))


_MHA = Examples(MHA, {"size": 8, "page_size": 4, "layer_num": 2, "head_num": 1})
_MLA_SHAPE = {"size": 8, "page_size": 4, "layer_num": 2, "start_layer": 6, "kv_lora_rank": 3, "qk_rope_head_dim": 5}
_MLA = Examples(MLA, _MLA_SHAPE)


def stores_as(given: TensorRecord, stored: TensorRecord, scale: float | None = None) -> list[Call]:
    return [Call(op.SetKv(0, [5], given, given, scale, scale)), read(op.Read(0, [5]), k=stored, v=stored)]


def cases() -> Iterator[Case]:
    yield from _cast_stories()
    yield from _mha_stories()
    yield from _mla_stories()
    yield from _far_stories()


def _cast_stories() -> Iterator[Case]:
    e4m3: DtypeName = "float8_e4m3fn"
    e5m2: DtypeName = "float8_e5m2"
    ties = rows("float32", [17, 19, 2**-9, 2**-10, -0.0, 448])
    yield _MHA.story(
        "ties-go-to-even", *stores_as(ties, row_of_bytes(e4m3, "58 5a 01 00 80 7e")), dtype=e4m3, head_dim=6
    )
    large = rows("float32", [464, 465, -1e9, torch.inf])
    yield _MHA.story("e4m3fn-saturates", *stores_as(large, row_of_bytes(e4m3, "7e 7e fe 7e")), dtype=e4m3, head_dim=4)
    large = rows("float32", [57344, 61439, 61440, -torch.inf])
    yield _MHA.story("e5m2-overflows", *stores_as(large, row_of_bytes(e5m2, "7b 7b 7c fc")), dtype=e5m2, head_dim=4)
    # 5.09375 / 0.2995 is 17.0075, which would round up to 18. As a bfloat16 it is 17, a tie that goes down to 16.
    twice = stores_as(rows("bfloat16", [5.09375]), rows(e4m3, [16]), scale=0.2995)
    yield _MHA.story("a-scaled-value-is-rounded-twice", *twice, dtype=e4m3, head_dim=1)
    yield _MHA.story(
        "fp8-rows-are-not-cast-again", *stores_as(rows(e4m3, [1]), rows(e4m3, [1]), scale=0.5), dtype=e4m3, head_dim=1
    )

    drafts, kept = rows("bfloat16", [1], [2], [3], [4], [5], [6]), rows(e4m3, [1], [0], [0], [0], [5], [6])
    commit = op.SetPrefixes(1, [4, 5, 6, 7, 9, 8], drafts, drafts, commit_lens=[1, 0, 2])
    committed = read(op.Read(1, commit.loc), k=kept, v=kept)
    yield _MHA.story("committed-prefixes-are-cast-once", Call(commit), committed, dtype=e4m3, head_dim=1)
    doubled = rows("bfloat16", [2], [4], [6], [8], [10], [12])
    commit = msgspec.structs.replace(commit, cache_k=doubled, k_scale=2, override=True)
    yield _MHA.story("committed-prefixes-take-a-scale", Call(commit), committed, dtype=e4m3, head_dim=1)

    k = rows("bfloat16", [8, -2])
    yield _MHA.story(
        "k-and-v-are-one-tensor",
        Call(op.SetKv(1, [4], k, msgspec.structs.replace(k, alias_of="cache_k"), k_scale=2, v_scale=4)),
        read(op.Read(1, [4]), k=rows(e4m3, [4, -1]), v=rows(e4m3, [2, -0.5])),
        dtype=e4m3,
        head_dim=2,
    )


def _mha_stories() -> Iterator[Case]:
    half: DtypeName = "float16"
    yield _MHA.story(
        "padding-moves-and-backups",
        Call(op.SetKv(0, [4, 0, 5, 0], rows(half, [1], [9], [2], [9]), rows(half, [3, 4], [9, 9], [5, 6], [9, 9]))),
        Call(op.Backup([4]), name="b"),
        Call(op.MoveSlots([4, 5, 11], [5, 4, 4])),
        read(op.Read(0, [4, 5, 11]), k=rows(half, [2], [1], [1]), v=rows(half, [5, 6], [3, 4], [3, 4])),
        Call(op.Restore("b", [8])),
        read(op.Read(0, [8, 9]), k=rows(half, [1], [0]), v=rows(half, [3, 4], [0, 0])),
        v_head_dim=2,
        dtype=half,
        head_dim=1,
    )
    yield _MHA.story(
        "sizes-count-page-zero",
        Call(queries.SizeBytes(), [144, 240], {"store_dtype": "uint8", "end_layer": 8}),
        Call(queries.BufferInfos(), {"lens": [72, 72, 120, 120], "item_lens": [24, 24, 40, 40]}),
        head_num=2,
        v_head_dim=5,
        start_layer=7,
        dtype="float8_e5m2",
        head_dim=3,
    )
    waits = Call(queries.LayerWaits(8), {getter: [1] for getter in _GETTERS})
    yield _MHA.story("getters-wait-for-their-layer", waits, start_layer=7, dtype=half, head_dim=1)


def _mla_stories() -> Iterator[Case]:
    brain: DtypeName = "bfloat16"
    yield _MLA.story(
        "odd-widths-in-parts-and-whole",
        Call(op.SetParts(7, [11], rows(brain, [1, 2, 3]), rows(brain, [4, 5, 6, 7, 8]))),
        read(op.Read(7, [11]), k=rows(brain, [1, 2, 3, 4, 5, 6, 7, 8]), v=rows(brain, [1, 2, 3])),
        Call(op.SetRow(6, [4], rows("float32", [8, 7, 6, 5, 4, 3, 2, 257]))),
        read(op.GetParts(6, [4], "float32"), nope=rows("float32", [8, 7, 6]), rope=rows("float32", [5, 4, 3, 2, 256])),
        dtype=brain,
    )
    yield _MLA.story(
        "sizes-count-page-zero",
        Call(queries.SizeBytes(), 384),
        Call(queries.BufferInfos(), {"lens": [192, 192], "item_lens": [64, 64]}),
        dtype=brain,
    )
    waits = Call(queries.LayerWaits(7), {getter: [1] for getter in (*_GETTERS, "get_mla_kv_buffer")})
    yield _MLA.story("getters-wait-for-their-layer", waits, dtype=brain)


def _far_stories() -> Iterator[Case]:
    """Rows have 4,096 elements, so slot 2**19 starts at element 2**31. Each pool takes 2 GiB."""
    e4m3: DtypeName = "float8_e4m3fn"
    common: dict[str, Any] = {"size": 2**19 + 16, "page_size": 16, "layer_num": 1, "dtype": e4m3}
    far, form = 2**19 + 17, IndexForm(slot_dtype="int32")
    slots = [17, far, far + 1, far + 2]

    def wide(*values: float, width: int = 4096) -> TensorRecord:
        return rows(e4m3, *([value] * width for value in values))

    copies = Call(op.MoveSlots([far + 1], [far])), Call(op.Backup([far]), name="b"), Call(op.Restore("b", [far + 2]))
    mha = MhaConfig(**common, head_num=1, head_dim=4096, v_head_dim=1)
    written = Call(op.SetKv(0, [far], wide(3), wide(5, width=1)))
    held = read(op.Read(0, slots), k=wide(0, 3, 3, 3), v=wide(0, 5, 5, 5, width=1))
    yield Examples(MHA, mha, indices=form).story("an-offset-past-31-bits", written, *copies, held, level="deep")
    mla = MlaConfig(**common, kv_lora_rank=2048, qk_rope_head_dim=2048)
    written = Call(op.SetParts(0, [far], wide(3, width=2048), wide(5, width=2048)))
    held = read(op.GetParts(0, slots), nope=wide(0, 3, 3, 3, width=2048), rope=wide(0, 5, 5, 5, width=2048))
    yield Examples(MLA, mla, indices=form).story("an-offset-past-31-bits", written, *copies, held, level="deep")
