"""What all KV pools do alike."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from kvconform.contract.configs import KvPoolConfig
from kvconform.contract.pools import TransferCounter
from kvconform.reference.indices import as_list
from kvconform.reference.pools.cast import as_bits
from kvconform.reference.pools.slots import sources, targets
from kvconform.reference.preconditions import require, require_same_length, require_within


class KvPool(ABC):
    def __init__(self, config: KvPoolConfig) -> None:
        self.size = config.size
        self.page_size = config.page_size
        self.dtype: torch.dtype = getattr(torch, config.dtype)
        self.store_dtype = torch.uint8 if config.dtype.startswith("float8") else self.dtype
        self.layer_num = config.layer_num
        self.start_layer = config.start_layer
        self.end_layer = config.start_layer + config.layer_num - 1
        self.device = torch.device("cpu")
        self._num_slots = config.size + config.page_size
        self._buffers: list[Tensor] = []
        self._counter: TransferCounter | None = None

    def _add_buffers(self, heads: int, dim: int) -> list[Tensor]:
        """One `[slots, heads, dim]` buffer of zeros per layer."""
        buffers = [torch.zeros(self._num_slots, heads, dim, dtype=self.dtype) for _ in range(self.layer_num)]
        self._buffers += buffers
        return buffers

    @abstractmethod
    def get_key_buffer(self, layer_id: int) -> Tensor: ...

    @abstractmethod
    def get_value_buffer(self, layer_id: int) -> Tensor: ...

    def get_kv_buffer(self, layer_id: int) -> tuple[Tensor, Tensor]:
        return self.get_key_buffer(layer_id), self.get_value_buffer(layer_id)

    def register_layer_transfer_counter(self, layer_transfer_counter: TransferCounter | None) -> None:
        self._counter = layer_transfer_counter

    def move_kv_cache(self, tgt_loc: Tensor, src_loc: Tensor) -> None:
        require_same_length(tgt_loc=as_list(tgt_loc), src_loc=as_list(src_loc))
        self.load_cpu_copy(self.get_cpu_copy(src_loc), tgt_loc)

    def get_cpu_copy(self, indices: Tensor) -> list[Tensor]:
        return [self._read(buffer, indices) for buffer in self._buffers]

    def load_cpu_copy(self, kv_cache_cpu: list[Tensor], indices: Tensor) -> None:
        require(
            [rows.dtype for rows in kv_cache_cpu] == [self.dtype] * len(self._buffers),
            "the backup is of a pool with other layers or another dtype",
        )
        self._write(indices, *zip(self._buffers, kv_cache_cpu, strict=True))

    def get_contiguous_buf_infos(self) -> tuple[list[int], list[int], list[int]]:
        return (
            [buffer.data_ptr() for buffer in self._buffers],
            [buffer.nbytes for buffer in self._buffers],
            [buffer[: self.page_size].nbytes for buffer in self._buffers],
        )

    def _layer_index(self, layer_id: int) -> int:
        require_within([layer_id], self.start_layer, self.end_layer, "layer")
        return layer_id - self.start_layer

    def _loaded_layer_index(self, layer_id: int) -> int:
        index = self._layer_index(layer_id)
        if self._counter is not None:
            self._counter.wait_until(index)
        return index

    def _read(self, buffer: Tensor, loc: Tensor) -> Tensor:
        return as_bits(buffer)[sources(loc, self._num_slots)].view(self.dtype)

    def _write(self, loc: Tensor, *writes: tuple[Tensor, Tensor]) -> None:
        """For each `(buffer, rows)`, stores row `i` in slot `loc[i]`. Nothing is stored unless all of it can be."""
        slots = targets(loc, self._num_slots)
        for buffer, rows in writes:
            shape = [len(slots), *buffer.shape[1:]]
            require(list(rows.shape) == shape, f"rows have shape {list(rows.shape)}, not {shape}")
        for buffer, rows in writes:
            for slot, row in zip(slots, as_bits(rows), strict=True):
                if slot != 0:
                    as_bits(buffer)[slot] = row
