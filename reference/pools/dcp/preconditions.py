"""What makes a call on one rank's pool legal. Whether slots are legal never depends on the rank."""

from typing import Any

import torch
from torch import Tensor

from kvconform.reference.indices import as_list
from kvconform.reference.preconditions import require, require_distinct, require_same_length, require_within


def sources(slots: list[int], num_slots: int) -> None:
    require_within(slots, 0, num_slots - 1, "slot")


def slots_or_padding(slots: list[int], num_slots: int) -> None:
    require_within(slots, -1, num_slots - 1, "slot")


def targets(slots: list[int], num_slots: int) -> None:
    """The slots lie in the pools of all ranks, and only the padding slots 0 and -1 repeat."""
    slots_or_padding(slots, num_slots)
    require_distinct([slot for slot in slots if slot > 0], "target slot")


def lengths(lens: list[int], starts: list[int]) -> None:
    require_same_length(lens=lens, start=starts)
    require(min([0, *lens, *starts]) == 0, "a length or a start is negative")


def mask(loc: Tensor, dcp_kv_mask: Tensor) -> None:
    fits = dcp_kv_mask.dtype == torch.bool and list(dcp_kv_mask.shape) == [len(as_list(loc))]
    require(fits, "dcp_kv_mask needs one bool for each row")


def move(tgt_slots: list[int], src_slots: list[int], num_slots: int, span: int) -> None:
    """A move between two ranks would need a collective, and a pool has none."""
    require_same_length(tgt_loc=tgt_slots, src_loc=src_slots)
    targets(tgt_slots, num_slots)
    slots_or_padding(src_slots, num_slots)
    for target, source in zip(tgt_slots, src_slots, strict=True):
        if target > 0:
            sources([source], num_slots)
            require(target % span == source % span, f"slots {target} and {source} have different owners")


def in_turn(slots: list[int], num_slots: int, span: int) -> None:
    """The ranks own the slots in turn from rank 0 on, as they do a request's."""
    sources(slots, num_slots)
    for at, slot in enumerate(slots):
        require(slot % span == at % span, f"slot {slot} is at place {at}, which is the turn of rank {at % span}")


def load_cpu_copy(saved_length: int, slots: list[int], num_slots: int) -> None:
    require(saved_length == len(slots), f"the backup has {saved_length} slots, not {len(slots)}")
    targets(slots, num_slots)


def backup_of(kind: type, backup: Any) -> None:
    require(isinstance(backup, kind), "the backup is of another kind of pool")


def host_transfer(host_slots: list[int], device_slots: list[int], span: int) -> None:
    require_same_length(host_indices=host_slots, device_indices=device_slots)
    require(len(host_slots) % span == 0, f"{len(host_slots)} slots are not as many for each of {span} ranks")


def host_targets(slots: list[int]) -> None:
    require_distinct(slots, "host slot")


def host_page(index: int, logical_page_size: int) -> None:
    require(index % logical_page_size == 0, f"host slot {index} does not start a widened page")
