"""The three kinds of entry in a plan, and their bytes: little-endian, with no gaps."""

import struct
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from kvconform.reference.compressor import preconditions

INVALID = 0xFFFFFFFF
"""The first field of an entry that only fills the plan."""


class DecodeEntry(NamedTuple):
    """One request of a decode: its length, the slot for its new token, and the two pages of its window."""

    seq_len: int
    write_loc: int
    read_page_0: int
    read_page_1: int


class CompressEntry(NamedTuple):
    """A token that finishes a row. `ragged_id` is its row in the input, and `seq_len` its position plus 1.

    The first `buffer_len` tokens of its window are in the state pool, in the two read pages.
    """

    seq_len: int
    ragged_id: int
    buffer_len: int
    read_page_0: int
    read_page_1: int


class WriteEntry(NamedTuple):
    """A token that is saved: its row in the input, and its slot in the state pool."""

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
    """Turns entries into a uint8 tensor with one row for each."""
    data = bytearray().join(_FORMATS[kind].pack(*entry) for entry in entries)
    flat = torch.frombuffer(data, dtype=torch.uint8) if data else torch.empty(0, dtype=torch.uint8)
    return flat.view(len(entries), _FORMATS[kind].size).to(device, copy=True)


def unpack(kind: type[Entry], plan: Tensor) -> list[Entry]:
    """Reads the entries out of a plan's tensor, invalid ones included."""
    preconditions.plan_bytes(plan, _FORMATS[kind].size)
    return [kind(*fields) for fields in _FORMATS[kind].iter_unpack(plan.cpu().numpy().tobytes())]
