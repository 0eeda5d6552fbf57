"""The layouts of the state pool, which say in what slot a token is saved. Each reuses a *ring* of slots."""

from dataclasses import dataclass

from torch import Tensor

from kvconform.contract.compressor import C128SlotRule
from kvconform.reference.compressor import preconditions
from kvconform.reference.indices import as_list, as_tensor


def window_of(ratio: int) -> int:
    """Gives the number of tokens that go into one row. The windows of ratio 4 overlap."""
    preconditions.compress_ratio(ratio)
    return 8 if ratio == 4 else 128


@dataclass(frozen=True)
class RingPerRequest:
    """A layout in which each request row has one ring."""

    ring_size: int

    def slots(self, row: int, positions: range) -> dict[int, int]:
        """Gives the slot of each of these positions of a row. Rules: compressor.one-page, compressor.one-writer."""
        preconditions.ring_of_row(row, self.ring_size)
        return {position: row * self.ring_size + position % self.ring_size for position in positions}


@dataclass(frozen=True)
class RingPerPage:
    """A layout in which each page of the sliding-window pool has one ring."""

    req_to_token: Tensor
    full_to_state: Tensor
    swa_page_size: int
    ring_size: int

    def slots(self, row: int, positions: range) -> dict[int, int]:
        """Gives the slot of each of these positions of a row. Rules: compressor.one-page, compressor.one-writer."""
        preconditions.table_entries(self.req_to_token, self.full_to_state, row, positions)
        full_slots = as_list(self.req_to_token[row, positions.start : positions.stop])
        window_slots = as_list(self.full_to_state[as_tensor(full_slots)])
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
    """Chooses the layout of a paged plan.

    Ratio 4 always has a ring per page. At ratio 128 so has SGLang 0.5.14, where `c128_slot_rule` is "tables". Later
    releases have a ring per request there.
    """
    preconditions.paged_layout(ratio, swa_page_size, ring_size, c128_slot_rule)
    if ratio == 128 and c128_slot_rule != "tables":
        return RingPerRequest(ring_size)
    preconditions.tables(req_to_token, full_to_state)
    return RingPerPage(req_to_token, full_to_state, swa_page_size, ring_size)
