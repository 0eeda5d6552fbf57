"""Short stories with literal bytes, which bind the reference too, and the calls that must be refused."""

from collections.abc import Iterator
from typing import Any

import msgspec
import torch

from kvconform.conformance.kit import Examples, step
from kvconform.conformance.pools.operations import Backup, MoveSlots, Restore
from kvconform.conformance.pools.scaled import moves
from kvconform.conformance.pools.scaled import operations as op
from kvconform.conformance.pools.scaled.components import MHA, MLA
from kvconform.contract.pools.scaled import KV_FORMATS
from kvconform.engine.component import Operation
from kvconform.engine.scenario import Call, Case
from kvconform.engine.tensors import TensorRecord

_MHA = Examples(MHA, {"size": 4, "page_size": 4, "layer_num": 1, "start_layer": 3, "head_num": 1, "head_dim": 32})
_MLA_SHAPE = {"size": 4, "page_size": 4, "layer_num": 1, "start_layer": 3, "kv_lora_rank": 32, "qk_rope_head_dim": 16}
_MLA = Examples(MLA, _MLA_SHAPE)
_INTERLEAVED: dict[str, Any] = {"kv_format": "mxfp8", "size": 128, "page_size": 128, "head_dim": 128}
_TIES = [6, -6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, -0.25, -0.125, -0.0, 0.125, 1, 3, -4]


def _row(*blocks: list[float], size: int = 16, heads: int = 1, dtype: torch.dtype = torch.bfloat16) -> TensorRecord:
    """Gives one token's row. Zeros fill each block."""
    numbers = [number for block in blocks for number in block + [0] * (size - len(block))]
    return TensorRecord.of(torch.tensor(numbers, dtype=torch.float32).view(1, heads, -1).to(dtype))


def _holds(field: str, start: int, hexadecimal: str) -> Call:
    return step(op.ReadBytes(field, 3, start, len(hexadecimal.split())), hexadecimal)


def _gives(read: Operation, **parts: TensorRecord) -> Call:
    return step(read, msgspec.to_builtins(parts))


def _quantizers() -> Iterator[Case]:
    yield _MHA.story(
        "fp4-mx-rounds-ties-away-from-zero",
        step(op.SetKv(3, [5], _row(_TIES, []), _row([6.5, 3], [2.0**-34, -(2.0**-36)]))),
        *(_holds("k", 80, "f7 21 43 65 97 08 20 e5 00"), _holds("k_scale", 10, "7f 5e")),
        *(_holds("v", 80, "35 00 00 00 00 00 00 00 81"), _holds("v_scale", 10, "80 5e")),
        _gives(op.ReadKeys(3, [5]), k=_row([6, -6, 0.5, 1, 1.5, 2, 3, 4, 6, -0.5, 0, 0, 0, 1, 3, -4], [])),
        kv_format="fp4_mx_block16",
    )
    yield _MHA.story(
        "fp4-e4m3-rounds-ties-to-even",
        step(op.SetKv(3, [5], _row(_TIES, []), _row([6.375, 3], [4096, -896]))),
        *(_holds("k", 80, "f7 20 42 64 06 00 20 e5 00"), _holds("k_scale", 10, "38 01")),
        *(_holds("v", 80, "57 00 00 00 00 00 00 00 c7"), _holds("v_scale", 10, "38 7e")),
        kv_format="fp4_e4m3_block16",
        level="standard",
    )
    yield _MHA.story(
        "nvfp4-divides-by-each-global-scale",
        step(op.SetKv(3, [5], _row([6, -1.5], [24, 2]), _row([6, -1.5], [24, 2]), k_scale=0.5, v_scale=4.0)),
        *(
            _holds("k", 80, "b7 00 00 00 00 00 00 00 17"),
            _holds("k_scale", 10, "40 50"),
            _holds("v_scale", 10, "28 38"),
        ),
        kv_format="nvfp4",
        level="standard",
    )
    yield _MLA.story(
        "the-rope-part-has-scales-of-its-own",
        step(op.SetParts(3, [5], _row([6, 1], [-12, 1]), _row([0.75, 0.25]))),
        *(_holds("kv_scale", 15, "7f 80 7c"), _holds("kv", 136, "47 00")),
        _gives(op.GetParts(3, [5], "bfloat16"), nope=_row([6, 1], [-12, 1]), rope=_row([0.75, 0.25])),
    )


def _layouts() -> Iterator[Case]:
    blocks: list[list[float]] = [[448, 17, 19, -0.0, 2.0**-10, 3 * 2.0**-10], [450, -2], [], [1]]
    two_heads = _row(*blocks, *blocks[::-1], size=32, heads=2)
    yield _MHA.story(
        "mxfp8-interleaves-the-scales-of-a-page",
        step(op.SetKv(3, [128 + 33], two_heads, two_heads)),
        *(_holds("k", 161 * 256, "7e 58 5a 80 00 02"), _holds("k", 161 * 256 + 32, "76 b8")),
        *(_holds("k_scale", 1024 + 20, "7f 80 13 77"), _holds("v_scale", 1024 + 512 + 20, "77 13 80 7f")),
        **_INTERLEAVED,
        head_num=2,
    )
    peaks = _row([6], [12], [24], [48], [96], [192], [384], [768], heads=2)
    yield _MHA.story(
        "nvfp4-native-swizzles-the-scales-of-v",
        step(op.SetKv(3, [8 + 5], peaks, peaks)),
        *(_holds("k_scale", 64 + 20, "38 40 48 50"), _holds("k_scale", 96 + 20, "58 60 68 70")),
        _holds("v_scale", 64 + 16, "00 38 00 00 00 40 00 00 00 48 00 00 00 50 00 00"),
        kv_format="nvfp4_native",
        size=8,
        page_size=8,
        head_num=2,
        head_dim=64,
        level="standard",
    )
    yield _MHA.story(
        "v-has-its-own-width",
        *(moves.Store([4, 7]), step(MoveSlots([5], [7])), step(op.SizeBytes(), [144, 72])),
        kv_format="fp4_mx_block16",
        v_head_dim=16,
        level="standard",
    )


def _padding() -> Iterator[Case]:
    """These run where a backend declares slot -1. Its row must not land in the last slot, or in the layer before."""
    row = _row(*[[1.0]] * 8)
    rows = TensorRecord(row.dtype, [2, 1, 128], row.base64 * 2)
    move = step(MoveSlots([-1, 5], [-1, 4]))
    for kv_format in KV_FORMATS:
        yield _MHA.but(fill=0).story(
            f"slot-minus-one-changes-no-scale-of-{kv_format}",
            *(step(op.SetKv(4, [4, -1], rows, rows)), move),
            level="standard" if kv_format in ("mxfp8", "nvfp4_native") else "deep",
            **_INTERLEAVED | {"kv_format": kv_format, "layer_num": 2},
        )
    write = step(op.SetRow(4, [4, -1], rows))
    wide: dict[str, Any] = {"layer_num": 2, "kv_lora_rank": 64, "qk_rope_head_dim": 64}
    yield _MLA.but(fill=0).story("slot-minus-one-changes-no-scale", write, move, level="standard", **wide)


def _transfers() -> Iterator[Case]:
    """A transfer copies a page of each buffer by these lists. Some releases have no list of the scale buffers."""
    per_page = {"mxfp8": (256, 8), "fp4_mx_block16": (128, 16)}
    for kv_format in KV_FORMATS:
        values, scales = per_page.get(kv_format, (128, 16))
        yield _MHA.story(
            f"a-transfer-finds-the-scales-of-{kv_format}",
            step(op.Infos(), _listed(["k 3", "k 4", "v 3", "v 4"], values)),
            step(op.ScaleInfos(), _listed(["k_scale 3", "k_scale 4", "v_scale 3", "v_scale 4"], scales)),
            kv_format=kv_format,
            layer_num=2,
            head_dim=64,
            level="standard",
        )
    interleaved = step(op.ScaleInfos(), _listed(["k_scale 3", "v_scale 3"], 512))
    yield _MHA.story("a-transfer-finds-interleaved-scales", interleaved, **_INTERLEAVED)
    yield _MLA.story("a-transfer-finds-the-scales", step(op.ScaleInfos(), _listed(["kv_scale 3"], 12)))


def _listed(starts: list[str], item_len: int) -> dict[str, Any]:
    """Gives the buffer infos of a pool of two pages."""
    return {"starts": starts, "lens": [2 * item_len] * len(starts), "item_lens": [item_len] * len(starts)}


def _illegal() -> Iterator[Case]:
    row, narrow, halves = _row([1], [2]), _row([1]), _row([1], [2], dtype=torch.float16)
    fp8 = _row([1], [2], dtype=torch.float8_e4m3fn)
    one, two = (TensorRecord("uint8", [1, 1, count], bytes(count)) for count in (1, 2))
    pair = TensorRecord(row.dtype, [2, 1, 32], row.base64 * 2)
    of_slots: list[Operation] = [
        *(MoveSlots([4], [8]), MoveSlots([8], [4]), MoveSlots([4, 4], [5, 6]), MoveSlots([4, 5], [6]), Backup([8])),
        *(Restore("b", [8]), Restore("b", [4, 5]), op.Read(2, [4]), op.ReadKeys(4, [4])),
    ]
    opening = [step(Backup([6]), name="b")]
    mha, mla = _MHA.but(fill=0), _MLA.but(fill=0, opening=opening)
    yield mha.illegal(
        "wrong-slots",
        *opening,
        *of_slots,
        *(op.SetKv(3, [8], row, row), op.SetKv(3, [5, 5], pair, pair), op.SetKv(4, [5], row, row)),
        kv_format="fp4_mx_block16",
    )
    wrong_rows = op.SetKv(3, [5], row, narrow), op.SetKv(3, [5], halves, halves), op.SetKv(3, [4, 5], row, row)
    yield mha.illegal("wrong-rows", *wrong_rows, op.ReadScales(2, [4]), kv_format="fp4_e4m3_block16")
    yield mha.illegal(
        "wrong-block-scales",
        *(op.SetKv(3, [5], fp8, fp8), op.SetKv(3, [5], fp8, fp8, 1.0, 1.0), op.SetKv(3, [5], row, row, None, 1.0)),
        *(op.SetQuantized(3, [5], row, row, one, one), op.SetQuantized(3, [5], fp8, fp8, one, two)),
        kv_format="mxfp8",
    )
    yield mha.illegal(
        "wrong-global-scale", *(op.SetKv(3, [5], row, row, 1.0, each) for each in (0.0, -1.0, 1e39)), kv_format="nvfp4"
    )
    yield mla.illegal("wrong-slots", *of_slots, op.SetParts(3, [8], row, narrow), op.GetParts(2, [4]))
    yield mla.illegal(
        "wrong-rows", op.SetParts(3, [5], narrow, row), op.SetParts(3, [5], halves, narrow), op.SetRow(3, [5], row)
    )


def cases() -> Iterator[Case]:
    for make in (_quantizers, _layouts, _padding, _transfers, _illegal):
        yield from make()
