"""The base class of the KV pools whose rows are `[heads, dim]` values of one dtype."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from kvconform.contract.configs import KvPoolConfig
from kvconform.contract.pools import BufferInfos, TransferCounter
from kvconform.reference.indices import as_list
from kvconform.reference.pools import preconditions
from kvconform.reference.pools.cast import as_bits
from kvconform.reference.pools.slots import buffer_infos, without_padding


class KvPool(ABC):
    """A KV pool has one or more buffers for each layer, and each buffer has one row for each slot.

    Rules: pool.sizes.
    """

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
        """Adds a `[slots, heads, dim]` buffer of zeros for each layer, and gives the new buffers."""
        buffers = [torch.zeros(self._num_slots, heads, dim, dtype=self.dtype) for _ in range(self.layer_num)]
        self._buffers += buffers
        return buffers

    @abstractmethod
    def get_key_buffer(self, layer_id: int) -> Tensor: ...

    @abstractmethod
    def get_value_buffer(self, layer_id: int) -> Tensor: ...

    def get_kv_buffer(self, layer_id: int) -> tuple[Tensor, Tensor]:
        """Gives views of one layer's keys and values. Rules: pool.read, pool.layer-wait."""
        return self.get_key_buffer(layer_id), self.get_value_buffer(layer_id)

    def register_layer_transfer_counter(self, layer_transfer_counter: TransferCounter | None) -> None:
        """Sets the counter on which each getter waits for its layer. Rules: pool.layer-wait."""
        self._counter = layer_transfer_counter

    def move_kv_cache(self, tgt_loc: Tensor, src_loc: Tensor) -> None:
        """Copies whole slots in every layer, by way of a snapshot of the sources. Rules: pool.move."""
        preconditions.move(tgt_loc, src_loc, self._num_slots)
        tgt_loc, src_loc = without_padding(tgt_loc, src_loc)
        self.load_cpu_copy(self.get_cpu_copy(src_loc), tgt_loc)

    def get_cpu_copy(self, indices: Tensor) -> list[Tensor]:
        """Copies the rows of these slots out of every buffer. Rules: pool.backup."""
        return [self._read(buffer, indices) for buffer in self._buffers]

    def load_cpu_copy(self, kv_cache_cpu: list[Tensor], indices: Tensor) -> None:
        """Writes row `i` of a snapshot to slot `indices[i]` of every buffer. Rules: pool.backup."""
        preconditions.load_cpu_copy(kv_cache_cpu, self._buffers)
        self._write(indices, *zip(self._buffers, kv_cache_cpu, strict=True))

    def get_contiguous_buf_infos(self) -> BufferInfos:
        """Gives each buffer's address, its bytes, and the bytes of one page. Rules: pool.buffer-infos."""
        return buffer_infos(self._buffers, self.page_size)

    def _layer_index(self, layer_id: int) -> int:
        preconditions.layer(layer_id, self.start_layer, self.layer_num)
        return layer_id - self.start_layer

    def _wait_for_layer(self, layer_id: int) -> int:
        """Waits until the layer has been loaded, and gives its index in this pool. Rules: pool.layer-wait."""
        index = self._layer_index(layer_id)
        if self._counter is not None:
            self._counter.wait_until(index)
        return index

    def _read(self, buffer: Tensor, loc: Tensor) -> Tensor:
        preconditions.sources(loc, self._num_slots)
        return as_bits(buffer)[as_list(loc)].view(self.dtype)

    def _write(self, loc: Tensor, *writes: tuple[Tensor, Tensor]) -> None:
        """Stores row `i` of each `(buffer, rows)` in slot `loc[i]`, unless that is a padding slot.

        Rules: pool.padding, pool.padding-minus-one, pool.stray-write.
        """
        preconditions.write(loc, self._num_slots, writes)
        for buffer, rows in writes:
            for slot, row in zip(as_list(loc), as_bits(rows), strict=True):
                if slot not in preconditions.PADDING_SLOTS:
                    as_bits(buffer)[slot] = row
