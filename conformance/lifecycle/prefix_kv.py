"""The stand-in for a model's KV. A position's *mark* is its token id as K, and a hash of its whole prefix as V."""

import zlib
from abc import ABC, abstractmethod
from array import array
from collections.abc import Iterable
from itertools import accumulate
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from kvconform.contract.allocators.unified import UnifiedSwaConfig

FULL, WINDOW = 0, 1
"""The two sides, and the ids of their layers."""


class Marks:
    """Those of one request. Each is an int64, with K in its low half."""

    def __init__(self, namespace: object) -> None:
        self._values = array("q", [zlib.crc32(ascii(namespace).encode()) >> 1 << 32])

    def __len__(self) -> int:
        return len(self._values) - 1

    def extend(self, tokens: Iterable[int]) -> None:
        self._values.extend(accumulate(tokens, _next_mark, initial=self._values.pop()))

    def between(self, start: int, end: int) -> list[int]:
        return self._values[start + 1 : end + 1].tolist()


def _next_mark(mark: int, token: int) -> int:
    return (((mark >> 32) * 1_000_003 + token) % 2_147_483_629 + 1) << 32 | token & 0xFFFFFFFF


def token_of(mark: int) -> int:
    return (mark + 2**31) % 2**32 - 2**31


class Store(ABC):
    """Where marks are kept. Each call takes full slots, and translates them for the window."""

    allocator: Any

    def places(self, side: int, slots: Tensor) -> Tensor:
        """0 where a slot has no window slot."""
        return (self.allocator.translate_loc_from_full_to_swa(slots) if side == WINDOW else slots).long()

    def write(self, side: int, slots: Tensor, marks: list[int]) -> None:
        self._store(side, slots, torch.tensor(marks, dtype=torch.int64, device=slots.device).view(torch.int32))

    def read(self, side: int, slots: Tensor) -> list[int]:
        return self._load(side, slots).flatten().view(torch.int64).tolist() if slots.numel() else []

    @abstractmethod
    def _store(self, side: int, slots: Tensor, words: Tensor) -> None:
        """K and V alternate in `words`."""

    @abstractmethod
    def _load(self, side: int, slots: Tensor) -> Tensor:
        """`[slots, 2]`, four bytes each."""


class PoolStore(Store):
    """The allocator's KV pool."""

    def _store(self, side: int, slots: Tensor, words: Tensor) -> None:
        k, v = words.view(torch.float32).view(-1, 2).T.contiguous()[:, :, None, None]
        self.allocator.get_kvcache().set_kv_buffer(SimpleNamespace(layer_id=side), self.places(side, slots), k, v)

    def _load(self, side: int, slots: Tensor) -> Tensor:
        places, buffers = self.places(side, slots), self.allocator.get_kvcache().get_kv_buffer(side)
        return torch.stack([each.take(places) for each in buffers], dim=1)


class BufferStore(Store):
    """The unified allocator's buffer. It is also that allocator's `kvcache`, so that backups work."""

    def __init__(self, config: UnifiedSwaConfig) -> None:
        self._page_size, self._full_layers = config.page_size, config.full_layers

    def _addresses(self, side: int, slots: Tensor) -> Tensor:
        """In words. A page has a block of K and a block of V for each layer, and marks go to the first layer."""
        if side == WINDOW:
            k = self.places(side, slots)
        else:
            at = self.allocator.translate_kv_loc(slots)
            k = (at - at % self._page_size) * 2 * self._full_layers + at % self._page_size
        return torch.stack([k, k + self._page_size], dim=1)

    def _store(self, side: int, slots: Tensor, words: Tensor) -> None:
        self.allocator.buffer.view(torch.int32)[self._addresses(side, slots)] = words.view(-1, 2)

    def _load(self, side: int, slots: Tensor) -> Tensor:
        words: Tensor = self.allocator.buffer.view(torch.int32)[self._addresses(side, slots)]
        return words

    def get_cpu_copy(self, indices: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return self._load(FULL, indices), self._load(WINDOW, indices), self.places(WINDOW, indices) > 0

    def load_cpu_copy(self, kv_cache_cpu: tuple[Tensor, Tensor, Tensor], indices: Tensor) -> None:
        full, window, was_bound = kv_cache_cpu
        both = was_bound & (self.places(WINDOW, indices) > 0)
        self._store(FULL, indices, full)
        self._store(WINDOW, indices[both], window[both])
