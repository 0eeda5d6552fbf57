"""The three kinds of entry, and their bytes: little-endian, with no gaps."""

import struct
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from kvconform.reference.preconditions import require

INVALID = 0xFFFFFFFF
"""The first field of an entry that only fills the plan."""


class DecodeEntry(NamedTuple):
    seq_len: int
    write_loc: int
    read_page_0: int
    read_page_1: int


class CompressEntry(NamedTuple):
    seq_len: int
    ragged_id: int
    buffer_len: int
    read_page_0: int
    read_page_1: int


class WriteEntry(NamedTuple):
    ragged_id: int
    write_loc: int


INVALID_COMPRESS = CompressEntry(INVALID, 0, 0, -1, -1)
INVALID_WRITE = WriteEntry(INVALID, -1)

Entry = TypeVar("Entry", DecodeEntry, CompressEntry, WriteEntry)
_FORMATS = {
    DecodeEntry: struct.Struct("<Iiii"),
    CompressEntry: struct.Struct("<IHHii"),
    WriteEntry: struct.Struct("<Ii"),
}


def pack(kind: type[Entry], entries: Sequence[Entry], device: torch.device) -> Tensor:
    data = bytearray().join(_FORMATS[kind].pack(*entry) for entry in entries)
    flat = torch.frombuffer(data, dtype=torch.uint8) if data else torch.empty(0, dtype=torch.uint8)
    return flat.view(len(entries), _FORMATS[kind].size).to(device, copy=True)


def unpack(kind: type[Entry], plan: Tensor) -> list[Entry]:
    size = _FORMATS[kind].size
    require(
        plan.dtype == torch.uint8 and plan.shape[1:] == (size,),
        f"a plan must be uint8 with {size} bytes per entry, not {plan.dtype} {list(plan.shape)}",
    )
    return [kind(*fields) for fields in _FORMATS[kind].iter_unpack(plan.cpu().numpy().tobytes())]
