"""Writes of KV rows through Ascend's two operators. All other device work is the portable kernels'.

Neither operator can skip a row, so padding rows land in slot 0, whose content is undefined.
"""

from dataclasses import replace
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from kvconform.contract.pools import Scale
from kvconform.optimized.kernels import Kernels, portable
from kvconform.optimized.kernels.portable.rows import cast


class Operators(Protocol):
    """The module torch_npu, or stand-ins for it."""

    def npu_scatter_nd_update_(self, target: Tensor, indices: Tensor, updates: Tensor, /) -> Tensor: ...

    def _npu_reshape_and_cache(
        self, key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slot_indices: Tensor
    ) -> None: ...


def kernels(operators: Operators) -> Kernels:
    return replace(portable.KERNELS, store=partial(_store, operators))


def _store(operators: Operators, buffer: Tensor, slots: Tensor, rows: Tensor, scale: Scale) -> None:
    """A layer is scattered as `[slots, heads, dim]`: one CANN release rejects an update through the 4-D FIA view.

    So the operator would restore a backup with a call per layer. Plain indexing does that at once.
    """
    if len(buffer) > 1:
        portable.KERNELS.store(buffer, slots, rows, scale)
    else:
        updates = _operand(cast(rows[0], buffer.dtype, scale))
        operators.npu_scatter_nd_update_(_operand(buffer[0]), slots.contiguous().view(-1, 1), updates)


def store_pair(operators: Operators, page_size: int, slots: Tensor, *parts: tuple[Tensor, Tensor, Scale]) -> None:
    """Stores K and V in one call. Each part is `(buffer, rows, scale)`, as `Kernels.store` takes them, of one layer."""
    key, value = (_narrow_operand(cast(rows[0], buffer.dtype, scale)) for buffer, rows, scale in parts)
    key_cache, value_cache = (_narrow_operand(buffer.view(-1, page_size, *buffer.shape[2:])) for buffer, _, _ in parts)
    operators._npu_reshape_and_cache(
        key=key, value=value, key_cache=key_cache, value_cache=value_cache, slot_indices=slots.int().contiguous()
    )


def _operand(values: Tensor) -> Tensor:
    """Contiguous, as a pool's layer is already. Neither operator lists fp8 or uint8, so those bytes go as int8."""
    return (values.view(torch.int8) if values.itemsize == 1 else values).contiguous()


def _narrow_operand(values: Tensor) -> Tensor:
    """`_npu_reshape_and_cache` does not list float32 either."""
    operand = _operand(values)
    if operand.dtype != torch.float32:
        return operand
    # A view as bytes needs a last stride of 1, which a contiguous tensor may lack where its last size is 1.
    return operand.as_strided((operand.numel(),), (1,)).view(torch.int8).view(*operand.shape[:-1], -1)
