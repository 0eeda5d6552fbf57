"""The store that a server makes for each layer of each step: both parts of the new rows, in one launch.

The parts are K and V, or the latent and the rope part, and the grid's last axis chooses between them. Each has
the tiles that `rows.store` would give it. The grid fits both, so some instances of the narrower part have no work.
"""

from dataclasses import dataclass
from typing import Any

import triton.language as tl
from torch import Tensor

from kvconform.contract.pools import Scale
from kvconform.optimized.kernels.triton.cast import FORMATS, convert
from kvconform.optimized.kernels.triton.indexing import block_range, load_index
from kvconform.optimized.kernels.triton.jit import Compiled, Function, blocks, kernel
from kvconform.optimized.kernels.triton.rows import TILE, integers, scale_argument, strides, tile, tile_columns

_MOST_FORMS = 32
"""The strides of transposed rows follow their number, so there is no end to the forms that a layer may see."""


@dataclass(slots=True)
class _Form:
    """What is the same for all calls whose arguments have the same dtypes, strides and alignments."""

    strides: tuple[int | None, ...]
    constants: dict[str, int]
    compiled: Compiled | None = None


class LayerStore:
    """Stores rows in one layer. It keeps the views, the grid's shape, and the kernel compiled for each form of call."""

    def __init__(self, *buffers: Tensor) -> None:
        self._buffers = k, v = buffers[0], buffers[-1]
        self._k, self._v, self._dtype, self._device = integers(k), integers(v), k.dtype, k.device
        width = max(buffer.shape[2] * buffer.shape[3] for buffer in buffers)
        columns = tile_columns(width)
        self._tokens, self._column_blocks, self._num_parts = TILE // columns, blocks(width, columns), len(buffers)
        self._forms: dict[tuple[Any, ...], _Form] = {}

    def __call__(self, slots: Tensor, k: Tensor, v: Tensor, k_scale: Scale, v_scale: Scale) -> None:
        k_dtype, v_dtype, count = k.dtype, v.dtype, slots.numel()
        k_scale = None if k_scale is None or k_dtype is self._dtype else scale_argument(k_scale, self._device)
        v_scale = None if v_scale is None or v_dtype is self._dtype else scale_argument(v_scale, self._device)
        # The key has all that Triton specializes this kernel on, apart from what the buffers decide.
        key = (
            slots.dtype,
            (k_dtype, k.stride(), k.data_ptr() % 16, type(k_scale)),
            (v_dtype, v.stride(), v.data_ptr() % 16, type(v_scale)),
        )
        form = self._forms.get(key) or self._new_form(key, k, v)
        grid = (-(-count // self._tokens), self._column_blocks, self._num_parts)
        (slots_stride,), compiled = slots.stride(), form.compiled
        if compiled is not None and compiled.current_device() == compiled.device:
            store_layer_kernel.launches += 1
            # The launcher takes only an address from a tensor, so the rows need no view as integers.
            compiled.kernel[grid](self._k, self._v, k, v, slots, slots_stride, count, k_scale, v_scale, *compiled.rest)
        else:
            given = (self._k, self._v, integers(k), integers(v), slots, slots_stride, count, k_scale, v_scale)
            form.compiled = store_layer_kernel.launch_and_keep(grid, given, form.strides, form.constants)

    def _new_form(self, key: tuple[Any, ...], k: Tensor, v: Tensor) -> _Form:
        if len(self._forms) == _MOST_FORMS:
            self._forms.clear()
        constants = {"HEADS": k.shape[1], "DST": FORMATS[self._dtype]}
        for name, rows in (("K", k), ("V", v)):
            columns = tile_columns(rows.shape[1] * rows.shape[2])
            constants[f"{name}_DIM"], constants[f"{name}_SRC"] = rows.shape[2], FORMATS[rows.dtype]
            constants[f"{name}_TOKENS"], constants[f"{name}_COLUMNS"] = TILE // columns, columns
        of_rows = [stride for rows in (*self._buffers, k[None], v[None]) for stride in strides(rows)[1:]]
        form = self._forms[key] = _Form(tuple(of_rows), constants)
        return form


@kernel(*(f"{rows}{axis}" for rows in ("k_dst", "v_dst", "k", "v") for axis in ("", "_token", "_head", "_element")))
def store_layer_kernel(
    k_dst: tl.tensor,
    v_dst: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    slots: tl.tensor,
    slots_stride: tl.tensor,
    count: tl.tensor,
    k_scale: tl.tensor,
    v_scale: tl.tensor,
    k_dst_token: tl.tensor,
    k_dst_head: tl.tensor,
    k_dst_element: tl.tensor,
    v_dst_token: tl.tensor,
    v_dst_head: tl.tensor,
    v_dst_element: tl.tensor,
    k_token: tl.tensor,
    k_head: tl.tensor,
    k_element: tl.tensor,
    v_token: tl.tensor,
    v_head: tl.tensor,
    v_element: tl.tensor,
    HEADS: tl.constexpr,
    DST: tl.constexpr,
    K_DIM: tl.constexpr,
    K_SRC: tl.constexpr,
    K_TOKENS: tl.constexpr,
    K_COLUMNS: tl.constexpr,
    V_DIM: tl.constexpr,
    V_SRC: tl.constexpr,
    V_TOKENS: tl.constexpr,
    V_COLUMNS: tl.constexpr,
) -> None:
    # fmt: off
    if tl.program_id(2) == 0:
        _store_part(k_dst, k_dst_token, k_dst_head, k_dst_element, k, k_token, k_head, k_element, k_scale,
                    slots, slots_stride, count, HEADS, K_DIM, K_TOKENS, K_COLUMNS, K_SRC, DST)
    else:
        _store_part(v_dst, v_dst_token, v_dst_head, v_dst_element, v, v_token, v_head, v_element, v_scale,
                    slots, slots_stride, count, HEADS, V_DIM, V_TOKENS, V_COLUMNS, V_SRC, DST)
    # fmt: on


@Function
def _store_part(
    dst: tl.tensor,
    dst_token: tl.tensor,
    dst_head: tl.tensor,
    dst_element: tl.tensor,
    src: tl.tensor,
    src_token: tl.tensor,
    src_head: tl.tensor,
    src_element: tl.tensor,
    scale: tl.tensor,
    slots: tl.tensor,
    slots_stride: tl.tensor,
    count: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SRC: tl.constexpr,
    DST: tl.constexpr,
) -> None:
    first = tl.program_id(0).to(tl.int64) * TOKENS
    if first < count:
        token, column = first + tl.arange(0, TOKENS), block_range(1, COLUMNS)
        slot = load_index(slots, slots_stride, token, token < count)
        mask = (slot > 0)[:, None] & (column < HEADS * DIM)[None, :]  # Tokens past the end read as padding.
        bits = tl.load(tile(src, None, src_token, src_head, src_element, token, column, DIM), mask=mask)
        target = tile(dst, None, dst_token, dst_head, dst_element, slot, column, DIM)
        tl.store(target, convert(bits, scale, SRC, DST).to(dst.dtype.element_ty), mask=mask)
