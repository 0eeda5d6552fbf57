"""How a pool translates slots through a mapping, which pairs a move skips, and how it describes its buffers."""

from torch import Tensor

from kvconform.contract.pools import BufferInfos
from kvconform.reference.indices import as_list, as_tensor
from kvconform.reference.pools import preconditions


def look_up(mapping: Tensor | None, loc: Tensor) -> Tensor:
    """Reads the mapping at slots of any shape. Its last element is no slot's, and makes -1 read -1.

    Rules: pool.translate.
    """
    preconditions.translate(mapping, loc)
    assert mapping is not None
    return as_tensor(int(mapping[slot]) for slot in as_list(loc.flatten())).view(loc.shape)


def without_padding(tgt_loc: Tensor, src_loc: Tensor) -> tuple[Tensor, Tensor]:
    """Leaves out the pairs of a move whose target is padding. Rules: pool.padding, pool.padding-minus-one."""
    kept = [at for at, slot in enumerate(as_list(tgt_loc)) if slot not in preconditions.PADDING_SLOTS]
    return tgt_loc[kept], src_loc[kept]


def buffer_infos(buffers: list[Tensor], rows_per_item: int = 1) -> BufferInfos:
    """Lists the buffers' addresses, their bytes, and the bytes of one item of each. Rules: pool.buffer-infos."""
    return (
        [buffer.data_ptr() for buffer in buffers],
        [buffer.nbytes for buffer in buffers],
        [buffer[:rows_per_item].nbytes for buffer in buffers],
    )
