"""The slots that a pool may read, write and translate, and the buffers that it reports."""

from torch import Tensor

from kvconform.contract import IllegalCallError
from kvconform.contract.pools import BufferInfos
from kvconform.reference.indices import as_list, as_tensor
from kvconform.reference.preconditions import require_distinct, require_within


def sources(loc: Tensor, num_slots: int) -> list[int]:
    slots = as_list(loc)
    require_within(slots, 0, num_slots - 1, "slot")
    return slots


def targets(loc: Tensor, num_slots: int) -> list[int]:
    """Only slot 0, the padding slot, may repeat."""
    slots = sources(loc, num_slots)
    require_distinct([slot for slot in slots if slot != 0], "target slot")
    return slots


def look_up(mapping: Tensor | None, loc: Tensor) -> Tensor:
    """The mapping's last element is no slot's: it is there so that -1 maps to -1. `loc` may have any shape."""
    if mapping is None:
        raise IllegalCallError("no mapping is registered")
    slots = as_list(loc.flatten())
    require_within(slots, -1, len(mapping) - 2, "slot")
    return as_tensor(int(mapping[slot]) for slot in slots).view(loc.shape)


def buffer_infos(buffers: list[Tensor], rows_per_item: int = 1) -> BufferInfos:
    return (
        [buffer.data_ptr() for buffer in buffers],
        [buffer.nbytes for buffer in buffers],
        [buffer[:rows_per_item].nbytes for buffer in buffers],
    )
