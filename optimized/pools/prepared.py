"""What a pool keeps from call to call, so that a store or a move makes no views and looks nothing up twice."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor

from kvconform.contract.pools import Scale
from kvconform.optimized.kernels import Kernels, Move


class LayerStores:
    """A `Store` for each layer of one or two blocks, which are `[layers, slots, heads, dim]`."""

    def __init__(self, kernels: Kernels, *blocks: Tensor) -> None:
        self.blocks = blocks
        self.heads, self.first_dim, self.second_dim = blocks[0].shape[2], blocks[0].shape[3], blocks[-1].shape[3]
        layers = [[block[at : at + 1] for block in blocks] for at in range(len(blocks[0]))]
        prepare = kernels.prepare_store
        self.by_layer = [prepare(*each) if prepare else partial(_store_apart, kernels, each) for each in layers]


def _store_apart(
    kernels: Kernels, buffers: list[Tensor], slots: Tensor, first: Tensor, second: Tensor, *scales: Scale
) -> None:
    for buffer, rows, scale in zip(buffers, (first, second), scales, strict=False):
        kernels.store(buffer, slots, rows[None], None if rows.dtype == buffer.dtype else scale)


def short_move(kernels: Kernels, blocks: Sequence[Tensor], lanes: Sequence[Tensor] = ()) -> Move | None:
    """Gives the kernels' `Move`, if they have one, for blocks by slot and for lanes, which have an axis of pages."""
    buffers = [pages for pages in (*(block.unsqueeze(2) for block in blocks), *lanes) if pages.numel()]
    return kernels.prepare_move(buffers) if kernels.prepare_move and buffers else None
