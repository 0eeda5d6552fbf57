"""Bytes between two paged buffers, each in a layout of its own."""

import math

from torch import Tensor

from kvconform.optimized.device import to_device
from kvconform.optimized.kernels import Rows
from kvconform.optimized.kernels.portable.rows import CARRIERS


def copy(target: Rows, source: Rows, skip_padding: bool) -> None:
    """Copies rows. Between devices they cross in one piece, and a copy to the host waits for that."""
    into, out_of = _as_words(target.pages, source.pages)
    rows = out_of.flatten(1, 2) if source.slots is None else out_of[_places(out_of, source.slots)]
    padding = into[:, 0, 0].clone() if skip_padding else None
    if target.slots is None:
        into.copy_(rows.view(into.shape))
    else:
        into[_places(into, target.slots.clamp(min=0) if skip_padding else target.slots)] = rows.to(into.device)
    if padding is not None:
        into[:, 0, 0] = padding


def _places(pages: Tensor, slots: Tensor) -> tuple[slice, Tensor, Tensor]:
    slots, page_size = to_device(slots, pages.device).long(), pages.shape[2]
    return slice(None), slots >> (page_size.bit_length() - 1), slots & (page_size - 1)


def _as_words(*sides: Tensor) -> list[Tensor]:
    """Views both sides as the widest elements that their layouts allow, since indexing works element by element."""
    width = sides[0].itemsize
    if all(side.stride(-1) == 1 for side in sides):
        counts = [count for side in sides for count in (side.shape[-1], side.storage_offset(), *side.stride()[:-1])]
        width *= math.gcd(8 // width, *counts)
    return [side.view(CARRIERS[width]) for side in sides]
