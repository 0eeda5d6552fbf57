"""Short stories with literal numbers, which bind the reference too, and illegal calls."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import msgspec
import torch

from kvconform.conformance.kit import Examples
from kvconform.conformance.pools.host import operations as op
from kvconform.conformance.pools.host.components import HOST_MHA, HOST_MLA
from kvconform.engine.component import Operation
from kvconform.engine.scenario import Call, Case
from kvconform.engine.tensors import TensorRecord

_SMALL: dict[str, Any] = {"size": 2, "page_size": 2, "dtype": "float8_e4m3fn", "layer_num": 2, "start_layer": 5}
_MHA = Examples(HOST_MHA, _SMALL | {"head_num": 1, "head_dim": 1})
_MLA = Examples(HOST_MLA, _SMALL | {"kv_lora_rank": 1, "qk_rope_head_dim": 1})

# A byte's two digits are its layer and its offset in the page. The second head, or the rope part, has 4 added to
# the first digit. V has 8 added to it.
_MHA_PAGES = {
    "layer_first": ([2, 6, 2, 1], "00 40 01 41 10 50 11 51  80 c0 81 c1 90 d0 91 d1"),
    "page_first": ([6, 2, 2, 1], "00 40 10 50 01 41 11 51  80 c0 90 d0 81 c1 91 d1"),
    "page_first_direct": ([3, 2, 2, 2, 1], "00 40 01 41 10 50 11 51  80 c0 81 c1 90 d0 91 d1"),
    "page_head": ([3, 2, 2, 2, 1], "00 10 01 11 40 50 41 51  80 90 81 91 c0 d0 c1 d1"),
}
_MLA_PAGES = {
    "layer_first": ([2, 6, 1, 2], "00 40 01 41 10 50 11 51"),
    "page_first": ([6, 2, 1, 2], "00 40 10 50 01 41 11 51"),
    "page_first_direct": ([3, 2, 2, 1, 2], "00 40 01 41 10 50 11 51"),
    "page_first_kv_split": ([3, 2, 2, 1, 1], "00 01 10 11  40 41 50 51"),
}


def _page(hexadecimal: str) -> TensorRecord:
    data = bytes.fromhex(hexadecimal)
    return TensorRecord("uint8", [len(data)], data)


def _on_device(layers: list[list[list[int]]]) -> Any:
    """Device slots 1 to 3 of both layers, given the heads of slots 2 and 3."""
    content = torch.tensor([[[0] * len(slots[0]), *slots] for slots in layers], dtype=torch.uint8)
    return msgspec.to_builtins(TensorRecord.of(content[..., None].view(torch.float8_e4m3fn)))


def _round_trip(page: str, shapes: list[list[int]], device: dict[str, Any]) -> list[Call]:
    return [
        Call(op.SetPage(4, _page(page)), state={"shapes": shapes, "size": 6, "dtype": "uint8"}),
        Call(op.Load([4, 5], [2, 3], 0)),
        Call(op.Load([4, 5], [2, 3], 1), state=device),
        Call(op.Backup([0, 1], [2, 3])),
        Call(op.GetPage(0), msgspec.to_builtins(_page(page))),
        Call(op.GetPage(0, flat=False)),
        Call(op.DummyPage(), msgspec.to_builtins(_page("00" * len(page.split())))),
    ]


def cases() -> Iterator[Case]:
    for order, (shape, page) in _MHA_PAGES.items():
        device = {
            "device_k": _on_device([[[0x00, 0x40], [0x01, 0x41]], [[0x10, 0x50], [0x11, 0x51]]]),
            "device_v": _on_device([[[0x80, 0xC0], [0x81, 0xC1]], [[0x90, 0xD0], [0x91, 0xD1]]]),
        }
        yield _MHA.story(f"{order}-round-trip", *_round_trip(page, [shape] * 2, device), head_num=2, layout=order)
    for order, (shape, page) in _MLA_PAGES.items():
        device = {
            "device_latent": _on_device([[[0x00], [0x01]], [[0x10], [0x11]]]),
            "device_rope": _on_device([[[0x40], [0x41]], [[0x50], [0x51]]]),
        }
        shapes = [shape] * (2 if order == "page_first_kv_split" else 1)
        yield _MLA.story(f"{order}-round-trip", *_round_trip(page, shapes, device), layout=order)

    queue = [
        Call(op.Alloc(4), [0, 1, 2, 3], {"available_size": 2}),
        Call(op.Alloc(4), None),
        Call(op.Free([3, 0]), 2),
        Call(op.Alloc(0), []),
        Call(op.Alloc(4), [4, 5, 3, 0], {"available_size": 0}),
        Call(op.Clear(), state={"available_size": 6}),
        Call(op.Alloc(2), [0, 1]),
    ]
    yield _MHA.story("slots-form-a-queue-from-zero", *queue)


def illegal() -> Iterator[Case]:
    wrong: dict[str, list[Operation]] = {
        "slot-out-of-range": [
            *(op.Backup([0, 4], [2, 3]), op.Backup([0, 1], [2, 4]), op.Load([0, -1], [2, 3], 0)),
            *(op.Load([0, 1], [2, -2], 0), op.GetPage(4), op.GetPage(-2), op.Free([0, 4]), op.Free([-1])),
            op.Free([0, 99]),
        ],
        "repeated-slot": [op.Backup([0, 0], [2, 3]), op.Load([0, 1], [3, 3], 0)],
        "double-free": [op.Free([0, 2]), op.Free([1, 1])],
        "layer-out-of-range": [op.Load([0], [2], 5), op.Load([0], [2], -1)],
        "not-whole-pages": [op.Alloc(1), op.Alloc(-2), op.GetPage(1), op.SetPage(1, _page("00" * 8))],
        "wrong-shape": [
            *(op.Backup([0, 1], [2]), op.Load([0], [2, 3], 0), op.SetPage(0, _page("00" * 7))),
            op.SetPage(0, TensorRecord("int8", [8], bytes(8))),
        ],
    }
    closing = Call(op.Free([1, 0])), Call(op.Alloc(4), [2, 3, 1, 0])
    for examples, (name, operations) in product((_MHA, _MLA), wrong.items()):
        yield examples.but(fill=0).illegal(name, Call(op.Alloc(2)), *operations, *closing, host_size=4)
    for name, k, v in (("narrower", 2, 1), ("wider", 1, 2)):
        steps = op.GetPage(0, flat=False), Call(op.GetPage(0))
        yield _MHA.but(fill=0).illegal(f"shaped-page-with-a-{name}-v", *steps, head_dim=k, v_head_dim=v)
