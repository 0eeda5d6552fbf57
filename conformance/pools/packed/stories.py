"""Short stories with literal numbers, byte offsets included. They bind the reference too."""

from collections.abc import Iterator
from typing import Any

import msgspec
import torch

from kvconform.conformance.kit import Examples
from kvconform.conformance.pools import operations as pool_op
from kvconform.conformance.pools import queries
from kvconform.conformance.pools.mapping import SetEntries
from kvconform.conformance.pools.packed import operations as op
from kvconform.conformance.pools.packed.components import BY_NAME
from kvconform.conformance.pools.stories import read, rows
from kvconform.contract.pools.dsa import DsaConfig, HiSparseDsaConfig
from kvconform.contract.pools.dsv4 import Dsv4Config, Dsv4IndexConfig, Dsv4KvConfig, HiSparseC4Config
from kvconform.engine.scenario import Call, Case
from kvconform.engine.tensors import TensorRecord

PACKED: dict[str, Any] = {"dtype": "float8_e4m3fn", "kv_lora_rank": 512, "qk_rope_head_dim": 64, "packed": True}
_NARROW: dict[str, Any] = {"size": 128, "dtype": "bfloat16", "kv_lora_rank": 1, "qk_rope_head_dim": 1, "layer_num": 2}
DSA = DsaConfig(**_NARROW, start_layer=4, skip_topk_layers=(True, False))
PACKED_DSA = DsaConfig(**PACKED, size=64, layer_num=1)
HISPARSE_DSA = HiSparseDsaConfig(**_NARROW)
INDEX = Dsv4IndexConfig(size=128, page_size=64, layer_num=1)
KEYS = Dsv4KvConfig(size=8, page_size=4, layer_num=1)
HISPARSE_C4 = HiSparseC4Config(size=8, page_size=4, layer_num=1)
DSV4 = Dsv4Config(
    compression_ratios=(4, 0, 128, 4),
    start_layer=2,
    swa_page_size=4,
    swa_size=8,
    c4_size=64,
    c128_size=2,
    c4_state_pool_size=8,
    c128_state_pool_size=128,
    state_dtype="bfloat16",
)


def filled(dtype: torch.dtype, width: int, *values: float) -> TensorRecord:
    """One row of each value."""
    return TensorRecord.of(torch.tensor(values, dtype=torch.float32)[:, None].expand(-1, width).to(dtype))


def index_keys(layer_id: int, loc: list[int], *values: float) -> op.SetIndex:
    return op.SetIndex(layer_id, loc, filled(torch.float8_e4m3fn, 128, *values), filled(torch.float32, 1, *values))


def pack(*values: float) -> tuple[TensorRecord, TensorRecord, TensorRecord]:
    kinds = (torch.float8_e4m3fn, 448), (torch.bfloat16, 64), (torch.uint8, 7)
    nope, rope, scales = (filled(dtype, width, *values) for dtype, width in kinds)
    return nope, rope, scales


def sparse_row(shape: tuple[int, ...], values: dict[int, float]) -> TensorRecord:
    row = torch.zeros(shape, dtype=torch.bfloat16)
    row[..., list(values)] = torch.tensor(list(values.values()), dtype=torch.bfloat16)
    return TensorRecord.of(row)


def has_bytes(part: str, layer_id: int, page: int, start: int, hexadecimal: str) -> Call:
    return Call(op.ReadBytes(part, layer_id, page, start, start + len(hexadecimal.split())), hexadecimal)


def examples(config: Any, *opening: Call, fill: int | None = None) -> Examples:
    return Examples(BY_NAME[config.component], config, opening, fill=fill)


def _index_stories() -> Iterator[Case]:
    # In e4m3fn, 1 is 38 and 2 is 40.
    for config, layer in ((DSA, 5), (INDEX, 0)):
        keys, scales = filled(torch.uint8, 128, 0, 0x38, 0x40), torch.tensor([[0.0], [1.0], [2.0]]).view(torch.uint8)
        yield examples(config).story(
            "an-index-page-has-keys-then-scales",
            Call(index_keys(layer, [65, 128], 1, 2)),
            has_bytes("index", layer, 1, 127, "00 38"),
            has_bytes("index", layer, 1, 8196, "00 00 80 3f 00"),
            Call(
                op.GetIndex(layer, [2, 1], [[1], [2]]),
                msgspec.to_builtins({"k": keys, "scale": TensorRecord.of(scales)}),
            ),
        )
    written = Call(index_keys(5, [64, 65], 1, 2))
    yield examples(DSA).story(
        "a-move-carries-one-index-key",
        *(written, Call(op.MoveSlots([130], [65]))),
        has_bytes("index", 5, 2, 255, "00 40"),
        has_bytes("index", 5, 2, 8196, "00 00 00 00 00 00 00 40"),
    )
    yield examples(DSA).story(
        "a-backup-carries-whole-index-pages",
        *(written, Call(pool_op.Backup([64]), name="b"), Call(index_keys(5, [64], 4)), Call(op.Restore("b", [128]))),
        has_bytes("index", 5, 2, 127, "38 40"),
    )
    yield examples(DSA).story(
        "a-layer-that-skips-top-k-has-no-pages",
        Call(op.StateInfos(), {"starts": [None, "index_k 5"], "lens": [0, 25344], "item_lens": [0, 8448]}),
        Call(op.Infos(), {"starts": ["kv 4", "kv 5"], "lens": [768, 768], "item_lens": [256, 256]}),
        Call(queries.SizeBytes(), 26880),
        Call(op.LayerWaits(4), {"get_key_buffer": [0]}),
    )


def _row_stories() -> Iterator[Case]:
    peaks: dict[int, float] = {0: 448, 1: -1, 128: 7, 129: 1, 256: 896, 384: 448}
    yield examples(PACKED_DSA).story(
        "a-packed-row",
        Call(op.SetParts(0, [64], sparse_row((1, 1, 512), peaks), sparse_row((1, 1, 64), {0: 1}))),
        *(has_bytes("kv", 0, 64, 0, "7e b8 00"), has_bytes("kv", 0, 64, 128, "7e 68 00")),
        has_bytes("kv", 0, 64, 512, "00 00 80 3f 00 00 80 3c 00 00 00 40 00 00 80 3f 80 3f 00 00"),
    )
    yield examples(PACKED_DSA).story(
        "a-group-of-zeros-stays-zeros",
        Call(op.SetParts(0, [64], sparse_row((1, 1, 512), {128: 448}), sparse_row((1, 1, 64), {0: 1}))),
        *(has_bytes("kv", 0, 64, 126, "00 00 7e"), has_bytes("kv", 0, 64, 512, "00 00 00 00 00 00 80 3f")),
    )
    yield examples(KEYS).story(
        "a-packed-page",
        Call(op.SetPack(0, [5], *pack(1))),
        *(
            has_bytes("key", 0, 1, 575, "00 38"),
            has_bytes("key", 0, 1, 1023, "38 80 3f"),
            has_bytes("key", 0, 1, 1151, "3f 00"),
        ),
        *(has_bytes("key", 0, 1, 2311, "00 01 01 01 01 01 01 01 00"), has_bytes("key", 0, 1, 2879, "00")),
    )
    for floor, code in ((1e-4, "69"), (1e-8, "5c")):
        yield examples(msgspec.structs.replace(KEYS, scale_floor=floor)).story(
            f"scales-are-powers-of-two-floor{floor}",
            Call(op.SetFused(0, [4], sparse_row((1, 512), {0: 448, 64: -450, 128: 1, 448: 2}))),
            has_bytes("key", 0, 1, 2304, f"7f 80 77 {code} {code} {code} {code} 00"),
            *(has_bytes("key", 0, 1, 63, "00 f6"), has_bytes("key", 0, 1, 448, "00 40")),
        )


def _hisparse_stories() -> Iterator[Case]:
    one, two = rows("bfloat16", [1], [3]), rows("bfloat16", [2], [4])
    yield examples(HISPARSE_DSA).story(
        "rows-translate-and-index-keys-do-not",
        *(Call(op.Register(320)), Call(SetEntries([(300, 64)]))),
        Call(op.FullToDevice([300, 301, -1]), [64, 0, -1]),
        *(Call(op.SetParts(1, [300, 301], one, two)), has_bytes("kv", 1, 64, 0, "80 3f 00 40")),
        read(pool_op.GetParts(1, [300]), nope=rows("bfloat16", [1]), rope=rows("bfloat16", [2])),
        *(Call(index_keys(1, [300], 1)), has_bytes("index", 1, 4, 5631, "00 38")),
    )
    yield examples(HISPARSE_C4).story(
        "every-fourth-slot-has-a-row",
        *(Call(op.Register(16)), Call(SetEntries([(4, 9), (5, 4)]))),
        Call(op.Compress([18, 19, 20, 23, -1, 27]), [4, 5, -1, 6]),
        Call(op.FullToDevice([18, 19, 20, 23, -1, 27]), [9, 4, -1, 0]),
        *(Call(op.ToDevice([5, 6, -1]), [4, 0, -1]), Call(op.ToDeviceWide([4]), [9])),
        *(Call(op.SetPack(0, [4, 6], *pack(1, 2))), has_bytes("key", 0, 2, 575, "00 38")),
    )


def _dsv4_stories() -> Iterator[Case]:
    yield examples(DSV4).story(
        "each-layer-finds-its-parts",
        *(Call(op.SetExtraPack(5, [64], *pack(1))), has_bytes("c4", 5, 1, 0, "38")),
        *(Call(op.SetExtraPack(4, [2], *pack(2))), has_bytes("c128", 4, 1, 575, "40 00")),
        *(
            Call(op.SetWindowPack(3, [4], *pack(1))),
            Call(index_keys(5, [95], 2)),
            has_bytes("index", 5, 1, 4095, "40 00"),
        ),
        Call(op.ClearRing(0), state={"rings": {"c4": [8, 8], "c128": [128], "index": [8, 8]}}),
        level="standard",
    )
    starts = ["c4_nope 2", "c4_nope 5", "index_k 2", "index_k 5", "c128_nope 4"]
    item_lens = [37440, 37440, 8448, 8448, 1728]
    lens = [5 * 37440, 5 * 37440, 5 * 8448, 5 * 8448, 129 * 1728]
    yield examples(msgspec.structs.replace(DSV4, spare_page_rule="model_page")).story(
        "room-for-a-page-of-the-model",
        Call(op.Infos(), {"starts": starts, "lens": lens, "item_lens": item_lens}),
        level="standard",
    )
    window, states = [f"swa_nope {layer}" for layer in range(2, 6)], ["c4_state 2", "c4_state 5"]
    yield examples(msgspec.structs.replace(DSV4, spare_page_rule="own_page")).story(
        "buffer-lists",
        Call(op.Infos(), {"starts": starts, "lens": [2 * page for page in item_lens], "item_lens": item_lens}),
        Call(
            op.StateInfos(),
            {
                "starts": [*window, *states, "index_state 2", "index_state 5"],
                "lens": [*[8640] * 4, 81920, 81920, 20480, 20480],
                "item_lens": [*[2880] * 4, 32768, 32768, 8192, 8192],
            },
        ),
        Call(op.RingInfos(), {"starts": ["c128_state 4"], "lens": [786432], "item_lens": [262144]}),
    )


def cases() -> Iterator[Case]:
    for kind in (_index_stories, _row_stories, _hisparse_stories, _dsv4_stories):
        yield from kind()
