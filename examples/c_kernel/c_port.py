"""A backend whose decode kernel is in C. Build it first: cc -O2 -shared -fPIC decode.c -o libdecode.so"""

import ctypes
from pathlib import Path

import torch
from numpy.ctypeslib import ndpointer

from kvconform.backends import with_kernels
from kvconform.contract import Backend
from kvconform.optimized.kernels import Ring

ARRAY, NUMBER = ndpointer("int64", flags="C_CONTIGUOUS"), ctypes.c_int64
library = ctypes.CDLL(str(Path(__file__).with_name("libdecode.so")))
library.decode.argtypes = [ARRAY, NUMBER, NUMBER, NUMBER, ARRAY, ARRAY, NUMBER, ARRAY]
library.decode.restype = None


def decode(ring: Ring, seq_lens: torch.Tensor, last_loc: torch.Tensor, mapping: torch.Tensor | None) -> torch.Tensor:
    """An index tensor may be int32 and have any strides, so each is first made what the C code takes."""
    last_loc = last_loc if mapping is None else mapping[last_loc]
    pages, lengths, last_slots = (each.long().contiguous().numpy() for each in (ring.pages, seq_lens, last_loc))
    slots = torch.empty(len(lengths), dtype=torch.int64)
    library.decode(pages, len(pages), ring.start, ring.page_size, lengths, last_slots, len(lengths), slots.numpy())
    return slots


def backend(device: torch.device) -> Backend:
    return with_kernels("c-port", device, decode=decode).only("allocator.paged", "allocator.swa")
