"""What the KV pools share. Each of a pool's blocks is `[layers, slots, heads, dim]`."""

import math
from abc import ABC, abstractmethod
from functools import cached_property

import torch
from torch import Tensor

from kvconform.contract import IllegalCallError
from kvconform.contract.configs import ALL_DTYPE_NAMES, KvPoolConfig
from kvconform.contract.pools import Scale, TransferCounter
from kvconform.optimized.checks import INDEX_DTYPES, check
from kvconform.optimized.kernels import SHORT_MOVE, Kernels, Move
from kvconform.optimized.pools.prepared import LayerStores, short_move
from kvconform.optimized.pools.slots import check_move, check_slots

_DTYPES = frozenset(getattr(torch, name) for name in ALL_DTYPE_NAMES)


class KvPool(ABC):
    def __init__(
        self, config: KvPoolConfig, row_shapes: list[tuple[int, int]], kernels: Kernels, device: torch.device
    ) -> None:
        self.size, self.page_size = config.size, config.page_size
        self.layer_num, self.start_layer = config.layer_num, config.start_layer
        self.end_layer = self.start_layer + self.layer_num - 1
        self.dtype: torch.dtype = getattr(torch, config.dtype)
        self.store_dtype = torch.uint8 if self.dtype.itemsize == 1 else self.dtype
        self.device = device
        self._debug = config.debug
        self._kernels = kernels
        self._transfer_counter: TransferCounter | None = None
        layers_and_slots = (self.layer_num, self.size + self.page_size)
        self._blocks = [
            torch.zeros(layers_and_slots + row, dtype=self.store_dtype, device=device).view(self.dtype)
            for row in row_shapes
        ]

    @abstractmethod
    def get_key_buffer(self, layer_id: int) -> Tensor: ...

    @abstractmethod
    def get_value_buffer(self, layer_id: int) -> Tensor: ...

    def get_kv_buffer(self, layer_id: int) -> tuple[Tensor, Tensor]:
        return self.get_key_buffer(layer_id), self.get_value_buffer(layer_id)

    def register_layer_transfer_counter(self, layer_transfer_counter: TransferCounter | None) -> None:
        self._transfer_counter = layer_transfer_counter

    def move_kv_cache(self, tgt_loc: Tensor, src_loc: Tensor) -> None:
        check_move(tgt_loc, src_loc, self.size + self.page_size, self._debug)
        if self._short_move is not None and 0 < tgt_loc.numel() <= SHORT_MOVE:
            self._short_move(tgt_loc, src_loc)
        elif tgt_loc.numel():
            for block in self._blocks:
                self._kernels.move(block, tgt_loc, src_loc)

    def get_cpu_copy(self, indices: Tensor) -> list[Tensor]:
        return [rows.cpu() for rows in self._gather(self._blocks, indices, self.dtype)]

    def load_cpu_copy(self, kv_cache_cpu: list[Tensor], indices: Tensor) -> None:
        fits = len(kv_cache_cpu) == len(self._blocks) and all(rows.dtype == self.dtype for rows in kv_cache_cpu)
        check(fits, "the backup is from another kind of pool")
        parts = zip(self._blocks, kv_cache_cpu, strict=True)
        self._store(indices, *((block, rows.to(self.device), None) for block, rows in parts))

    def get_contiguous_buf_infos(self) -> tuple[list[int], list[int], list[int]]:
        layers = [layer for block in self._blocks for layer in block]
        return (
            [layer.data_ptr() for layer in layers],
            [layer.nbytes for layer in layers],
            [layer.stride(0) * layer.itemsize * self.page_size for layer in layers],
        )

    def _layer(self, layer_id: int) -> slice:
        if not self.start_layer <= layer_id <= self.end_layer:
            raise IllegalCallError(f"layer {layer_id} is not in [{self.start_layer}, {self.end_layer}]")
        return slice(layer_id - self.start_layer, layer_id - self.start_layer + 1)

    def _await_layer(self, layer_id: int) -> slice:
        layer = self._layer(layer_id)
        if self._transfer_counter is not None:
            self._transfer_counter.wait_until(layer.start)
        return layer

    @cached_property
    def _short_move(self) -> Move | None:
        return short_move(self._kernels, self._blocks)

    def _store_layer(
        self,
        stores: LayerStores,
        layer_id: int,
        loc: Tensor,
        first: Tensor,
        second: Tensor,
        first_scale: Scale = None,
        second_scale: Scale = None,
    ) -> None:
        """Stores rows in one layer of two blocks. If `stores` has only one block, `second` must be `first`.

        A server calls this for each layer of each step. So one quick test stands before the checks that name a cause.
        """
        number, count = layer_id - self.start_layer, loc.numel()
        if (
            self._debug
            or not 0 <= number < self.layer_num
            or loc.ndim != 1
            or loc.dtype not in INDEX_DTYPES
            or first.shape != (count, stores.heads, stores.first_dim)
            or second.shape != (count, stores.heads, stores.second_dim)
            or first.dtype not in _DTYPES
            or second.dtype not in _DTYPES
        ):
            at = self._layer(layer_id)
            parts = zip(stores.blocks, (first, second), (first_scale, second_scale), strict=False)
            self._check_store(loc, *((block[at], rows[None], scale) for block, rows, scale in parts))
        if count:
            stores.by_layer[number](loc, first, second, first_scale, second_scale)

    def _store(self, loc: Tensor, *parts: tuple[Tensor, Tensor, Scale]) -> None:
        """Stores each `(block, rows, scale)` in these slots. It checks all parts before it stores any."""
        self._check_store(loc, *parts)
        if loc.numel():
            for block, rows, scale in parts:
                self._kernels.store(block, loc, rows, None if rows.dtype == self.dtype else scale)

    def _check_store(self, loc: Tensor, *parts: tuple[Tensor, Tensor, Scale]) -> None:
        self._check_slots(loc, written=True)
        for block, rows, scale in parts:
            layers, _, heads, dim = block.shape
            shape = (layers, loc.numel(), heads, dim)
            if rows.shape != shape or rows.dtype not in _DTYPES:
                raise IllegalCallError(f"expected float rows {shape[1:]}, got {rows.dtype} {tuple(rows.shape[1:])}")
            if self._debug and scale is not None and rows.dtype != self.dtype:
                check(0 < torch.as_tensor(scale).float() < math.inf, "a scale must be finite and positive")

    def _gather(self, blocks: list[Tensor], loc: Tensor, dtype: torch.dtype) -> list[Tensor]:
        self._check_slots(loc, written=False)
        check(dtype in _DTYPES, "rows cannot be cast to that dtype")
        if loc.numel() == 0:
            return [block.new_empty(block[:, :0].shape, dtype=dtype) for block in blocks]
        return [self._kernels.gather(block, loc, dtype) for block in blocks]

    def _check_slots(self, loc: Tensor, written: bool) -> None:
        check_slots(loc, self.size + self.page_size, written, self._debug)
