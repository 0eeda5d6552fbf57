"""A layer's value bytes or scale bytes, and the orders in which they can lie."""

from typing import Literal

import torch
from torch import Tensor

Order = Literal["slots", "interleaved", "heads", "swizzled"]


class Buffer:
    """Each slot has `width` bytes for each head. In every order, a page's bytes lie together, and pages in turn."""

    def __init__(self, num_slots: int, page_size: int, heads: int, width: int, order: Order = "slots") -> None:
        self.memory = torch.zeros(num_slots, heads, width, dtype=torch.uint8)
        self.heads, self.width = heads, width
        self._page_size, self._order = page_size, order

    def read(self, slots: list[int]) -> Tensor:
        """Copies the bytes of these slots, as `[tokens, heads, width]`. Rules: scaled.layout."""
        return self.memory.view(-1)[self._places(slots)]

    def write(self, slots: list[int], rows: Tensor) -> None:
        """Stores row `i` in slot `slots[i]`, unless that is padding. Rules: pool.padding, pool.stray-write."""
        live = [row for row, slot in enumerate(slots) if slot > 0]
        self.memory.view(-1)[self._places([slots[row] for row in live])] = rows[live]

    def _places(self, slots: list[int]) -> Tensor:
        """Gives the place in memory of each byte of these slots. Rules: scaled.layout."""
        slot = torch.tensor(slots, dtype=torch.int64).view(-1, 1, 1)
        head, byte = torch.arange(self.heads).view(-1, 1), torch.arange(self.width)
        page, offset = slot // self._page_size, slot % self._page_size
        start_of_head = (page * self.heads + head) * self._page_size * self.width
        match self._order:
            case "slots":
                return (slot * self.heads + head) * self.width + byte
            case "heads":
                return start_of_head + offset * self.width + byte
            case "interleaved":
                return start_of_head + (offset % 32 * 4 + offset // 32) * self.width + byte
            case "swizzled":
                return start_of_head + (offset // 4 * self.width + byte) * 4 + offset % 4
