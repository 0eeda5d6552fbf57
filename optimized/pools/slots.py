"""Checks on a pool's slots, the lookup in an allocator's mapping, and a buffer's description."""

from collections.abc import Sequence

from torch import Tensor

from kvconform.contract import IllegalCallError
from kvconform.contract.pools import BufferInfos
from kvconform.optimized.checks import check_range, check_unique, check_vectors


def check_slots(loc: Tensor, num_slots: int, written: bool, debug: bool) -> None:
    check_vectors(loc)
    if debug:
        check_range(loc, -1 if written else 0, num_slots, "slot")
        if written:
            check_unique(loc[loc > 0], "target slot")


def check_move(tgt_loc: Tensor, src_loc: Tensor, num_slots: int, debug: bool) -> None:
    """Checks both sides of a move. A source may be -1 only if its target is padding."""
    check_vectors(tgt_loc, src_loc)
    if debug:
        check_slots(tgt_loc, num_slots, True, debug)
        check_range(src_loc[(tgt_loc > 0) | (src_loc != -1)], 0, num_slots, "slot")


def translate(mapping: Tensor | None, loc: Tensor, debug: bool) -> Tensor:
    """Reads the mapping at these slots. Slot -1 reads the -1 at the mapping's end."""
    if mapping is None:
        raise IllegalCallError("register_mapping has not been called")
    if debug:
        check_range(loc, -1, len(mapping) - 1, "slot")
    return mapping[loc]


def describe(buffers: Sequence[Tensor], item_rows: int = 1) -> BufferInfos:
    """Gives the buffer infos, for items of `item_rows` entries of the first axis. An empty buffer has no item."""
    return (
        [buffer.data_ptr() for buffer in buffers],
        [buffer.nbytes for buffer in buffers],
        [buffer.nbytes // max(len(buffer), 1) * item_rows for buffer in buffers],
    )
