"""The stand-in for a model's KV. A position's *mark* is its token id as K, and a hash of its whole prefix as V."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvconform.contract.unified import UnifiedSwaConfig

Marks = NDArray[np.int32]
"""`[positions, 2]`: the bits of K and of V."""

FULL, WINDOW = 0, 1
"""The two sides, and the ids of their layers."""


def marks_of(tokens: Sequence[int], namespace: object) -> Marks:
    ids = np.array(tokens, dtype=np.int64)
    mixed = (ids.view(np.uint64) + (np.arange(1, len(ids) + 1, dtype=np.uint64) << 32)) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> 29)) * np.uint64(0xBF58476D1CE4E5B9)
    hashes = (mixed >> 32).cumsum() + zlib.crc32(ascii(namespace).encode())
    return np.stack([ids.astype(np.int32), hashes.astype(np.int32)], axis=1)


class Store(ABC):
    """Where marks are kept. Each call takes full slots, and translates them for the window."""

    allocator: Any

    def places(self, side: int, slots: Tensor) -> Tensor:
        """0 where a slot has no window slot."""
        return (self.allocator.translate_loc_from_full_to_swa(slots) if side == WINDOW else slots).long()

    @abstractmethod
    def write(self, side: int, slots: Tensor, marks: Marks) -> None: ...

    @abstractmethod
    def read(self, side: int, slots: Tensor) -> Marks: ...


class PoolStore(Store):
    """The allocator's KV pool."""

    def write(self, side: int, slots: Tensor, marks: Marks) -> None:
        k, v = torch.from_numpy(marks.T.copy()).to(slots.device).view(torch.float32)[:, :, None, None]
        self.allocator.get_kvcache().set_kv_buffer(SimpleNamespace(layer_id=side), self.places(side, slots), k, v)

    def read(self, side: int, slots: Tensor) -> Marks:
        places, buffers = self.places(side, slots), self.allocator.get_kvcache().get_kv_buffer(side)
        return torch.stack([each.view(torch.int32).flatten()[places] for each in buffers], dim=1).cpu().numpy()


class BufferStore(Store):
    """The unified allocator's buffer. It is also that allocator's `kvcache`, so that backups work."""

    def __init__(self, config: UnifiedSwaConfig) -> None:
        self._page_size, self._full_layers = config.page_size, config.full_layers

    def _words(self, side: int, slots: Tensor) -> Tensor:
        """A page has a block of K and a block of V for each layer. Marks go to the first layer."""
        if side == WINDOW:
            k = self.places(side, slots)
        else:
            at = self.allocator.translate_kv_loc(slots)
            k = (at - at % self._page_size) * 2 * self._full_layers + at % self._page_size
        return torch.stack([k, k + self._page_size], dim=1)

    def write(self, side: int, slots: Tensor, marks: Marks) -> None:
        self.allocator.buffer.view(torch.int32)[self._words(side, slots)] = torch.from_numpy(marks).to(slots.device)

    def read(self, side: int, slots: Tensor) -> Marks:
        words: Tensor = self.allocator.buffer.view(torch.int32)[self._words(side, slots)]
        return words.cpu().numpy()

    def get_cpu_copy(self, indices: Tensor) -> tuple[Marks, Marks, Tensor]:
        return self.read(FULL, indices), self.read(WINDOW, indices), self.places(WINDOW, indices) > 0

    def load_cpu_copy(self, kv_cache_cpu: tuple[Marks, Marks, Tensor], indices: Tensor) -> None:
        full, window, was_bound = kv_cache_cpu
        both = was_bound & (self.places(WINDOW, indices) > 0)
        self.write(FULL, indices, full)
        self.write(WINDOW, indices[both], window[both.cpu().numpy()])
