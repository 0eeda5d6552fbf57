"""Where a token's state lives."""

from dataclasses import dataclass

import torch
from torch import Tensor

from kvconform.contract.compressor import C128SlotRule
from kvconform.reference.indices import as_list
from kvconform.reference.preconditions import require, require_within

INT32_MAX = 2**31 - 1


def window_of(ratio: int) -> int:
    """How many tokens go into one row. The windows of ratio 4 overlap."""
    require(ratio in (4, 128), f"compress_ratio must be 4 or 128, not {ratio}")
    return 8 if ratio == 4 else 128


@dataclass(frozen=True)
class RingPerRequest:
    ring_size: int

    def slots(self, row: int, positions: range) -> dict[int, int]:
        require(row >= 0, f"request row {row} is negative")
        require((row + 1) * self.ring_size - 1 <= INT32_MAX, f"the slots of request row {row} do not fit in int32")
        return {position: row * self.ring_size + position % self.ring_size for position in positions}


@dataclass(frozen=True)
class RingPerPage:
    """Each page of the sliding-window pool has a ring."""

    req_to_token: Tensor
    full_to_state: Tensor
    swa_page_size: int
    ring_size: int

    def slots(self, row: int, positions: range) -> dict[int, int]:
        num_rows, width = self.req_to_token.shape
        require_within([row], 0, num_rows - 1, "request row")
        require(positions.stop <= width, f"seq_len {positions.stop} is more than req_to_token's {width} columns")
        full_slots = as_list(self.req_to_token[row, positions.start : positions.stop])
        require_within(full_slots, 0, len(self.full_to_state) - 1, "full slot")
        window_slots = as_list(self.full_to_state[torch.tensor(full_slots, dtype=torch.int64)])
        require_within(window_slots, 0, INT32_MAX, "window slot")
        return {
            position: slot // self.swa_page_size * self.ring_size + slot % self.ring_size
            for position, slot in zip(positions, window_slots, strict=True)
        }


Layout = RingPerRequest | RingPerPage


def paged_layout(
    ratio: int,
    req_to_token: Tensor,
    full_to_state: Tensor,
    swa_page_size: int,
    ring_size: int,
    c128_slot_rule: C128SlotRule | None,
) -> Layout:
    window_of(ratio)
    require(
        ring_size > 0 and ring_size % ratio == 0,
        f"ring_size {ring_size} is not a positive multiple of compress_ratio {ratio}",
    )
    require(
        0 < swa_page_size <= INT32_MAX and swa_page_size % ring_size == 0,
        f"swa_page_size {swa_page_size} is not a positive int32 multiple of ring_size {ring_size}",
    )
    require(c128_slot_rule in (None, "request_row", "tables"), f"unknown c128_slot_rule {c128_slot_rule!r}")
    if ratio == 128 and c128_slot_rule != "tables":
        return RingPerRequest(ring_size)
    require(req_to_token.dim() == 2 and full_to_state.dim() == 1, "req_to_token must be 2-D and full_to_state 1-D")
    return RingPerPage(req_to_token, full_to_state, swa_page_size, ring_size)
