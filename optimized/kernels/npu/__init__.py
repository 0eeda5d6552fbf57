"""Writes of KV rows through Ascend's two operators. All other device work is the portable kernels'.

Padding rows land in slot 0, whose content is undefined. `npu_scatter_nd_update_` cannot skip a row.
`_npu_reshape_and_cache` skips a negative slot in its source, but no document promises that, so -1 goes as 0.
"""

import math
from dataclasses import replace
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from kvconform.contract.pools import Scale
from kvconform.optimized.kernels import Kernels, Rows, portable
from kvconform.optimized.kernels.portable.rows import cast


class Operators(Protocol):
    """The module torch_npu, or stand-ins for it."""

    def npu_scatter_nd_update_(self, target: Tensor, indices: Tensor, updates: Tensor, /) -> Tensor: ...

    def _npu_reshape_and_cache(
        self, key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slot_indices: Tensor
    ) -> None: ...


def kernels(operators: Operators) -> Kernels:
    return replace(portable.KERNELS, store=partial(_store, operators), copy=partial(_copy, operators))


def _store(operators: Operators, buffer: Tensor, slots: Tensor, rows: Tensor, scale: Scale) -> None:
    """Stores one layer through the operator. A backup of many layers uses plain indexing, which takes one call."""
    if len(buffer) > 1:
        portable.KERNELS.store(buffer, slots, rows, scale)
    else:
        _scatter(operators, buffer[0, :, None], slots, cast(rows[0], buffer.dtype, scale))


def _copy(operators: Operators, target: Rows, source: Rows, skip_padding: bool) -> None:
    """Writes new rows to one layer of a packed pool through the operator. Other copies use plain indexing."""
    if target.slots is None or source.slots is not None or len(target.pages) > 1:
        portable.KERNELS.copy(target, source, skip_padding)
    else:
        _scatter(operators, target.pages[0], target.slots, _listed(source.pages[0]).flatten(0, 1))


def _scatter(operators: Operators, pages: Tensor, slots: Tensor, rows: Tensor) -> None:
    """Stores `[tokens, heads, dim]` in a layer's `[pages, page_size, heads, dim]`, with a contiguous target.

    A dense layer goes as `[slots, heads, dim]`: one CANN release rejects an update through the 4-D FIA view.
    A layer whose rows have gaps between them, such as the rope columns of wider rows, goes as a list of equal
    pieces that tile both the rows and the gaps. All pieces of a padding row land on the first piece of slot 0.
    """
    pages, updates = _listed(pages), _operand(rows)
    if pages.is_contiguous():
        operators.npu_scatter_nd_update_(pages.flatten(0, 1), slots.clamp(min=0).view(-1, 1), updates)
        return
    (num_pages, page_size), width = pages.shape[:2], pages[0, 0].numel()
    piece = math.gcd(width, *pages.stride()[:2])
    per_page, per_slot, per_row = (count // piece for count in (*pages.stride()[:2], width))
    target = pages.as_strided(((num_pages - 1) * per_page + (page_size - 1) * per_slot + per_row, piece), (piece, 1))
    slots = slots.long()[:, None]
    firsts = slots // page_size * per_page + slots % page_size * per_slot
    places = (firsts + torch.arange(per_row, device=slots.device)) * (slots > 0)
    operators.npu_scatter_nd_update_(target, places.view(-1, 1), updates.view(-1, piece))


def store_pair(operators: Operators, page_size: int, slots: Tensor, *parts: tuple[Tensor, Tensor, Scale]) -> None:
    """Stores K and V in one call. Each part is `(buffer, rows, scale)`, as `Kernels.store` takes them, of one layer."""
    key, value = (_narrow_operand(cast(rows[0], buffer.dtype, scale)) for buffer, rows, scale in parts)
    key_cache, value_cache = (_narrow_operand(buffer.view(-1, page_size, *buffer.shape[2:])) for buffer, _, _ in parts)
    operators._npu_reshape_and_cache(
        key=key, value=value, key_cache=key_cache, value_cache=value_cache, slot_indices=slots.int().clamp(min=0)
    )


def _listed(values: Tensor) -> Tensor:
    """Views one-byte values as int8, since neither operator lists fp8 or uint8 among its dtypes."""
    return values.view(torch.int8) if values.itemsize == 1 else values


def _operand(values: Tensor) -> Tensor:
    """Gives contiguous data of a listed dtype. A dense layer of a pool is not copied."""
    return _listed(values).contiguous()


def _narrow_operand(values: Tensor) -> Tensor:
    """Gives an operand for `_npu_reshape_and_cache`, which also needs float32 to go as int8."""
    operand = _operand(values)
    if operand.dtype != torch.float32:
        return operand
    # A view as bytes needs a last stride of 1, which a contiguous tensor may lack where its last size is 1.
    return operand.as_strided((operand.numel(),), (1,)).view(torch.int8).view(*operand.shape[:-1], -1)
