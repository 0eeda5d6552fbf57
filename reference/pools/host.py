"""pool.host_mha and pool.host_mla: a queue of slots, and buffers in one of five layouts."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kvconform.contract.pools import KvPool
from kvconform.contract.pools.host import HostConfig, HostMhaConfig
from kvconform.reference.indices import as_list
from kvconform.reference.pools import preconditions
from kvconform.reference.pools.host_slots import HostSlots


class HostPool(HostSlots):
    """A pool in host memory that holds copies of a device pool's rows, and hands out its own slots.

    Rules: pool.sizes.
    """

    def __init__(self, config: HostConfig, create: Callable[..., KvPool], device_pool: KvPool | None = None) -> None:
        self.device_pool = pool = device_pool or create(*config.parts())
        self.page_size = config.page_size
        self.layer_num = config.layer_num
        self.layout: str = config.layout
        self.dtype = pool.store_dtype
        if config.host_size is None:
            self.page_num = int(config.size * config.host_to_device_ratio) // self.page_size + 1
        else:
            self.page_num = config.host_size // self.page_size
        self.size = self.page_num * self.page_size

        # For each host buffer, the `[slots, heads, dim]` rows of every device layer that it mirrors.
        self._mirrored: list[list[Tensor]] = []
        layers = range(pool.start_layer, pool.start_layer + pool.layer_num)
        keys = [pool.get_key_buffer(layer).view(self.dtype) for layer in layers]
        self._buffers: list[Tensor] = []
        self.kv_buffer: Any
        if isinstance(config, HostMhaConfig):
            self.k_buffer = self._add_buffer(keys)
            self.v_buffer = self._add_buffer([pool.get_value_buffer(layer).view(self.dtype) for layer in layers])
            self.kv_buffer = (self.k_buffer, self.v_buffer)
        elif self.layout == "page_first_kv_split":
            self.k_buffer = self._add_buffer([rows[..., : config.kv_lora_rank] for rows in keys])
            self.v_buffer = self._add_buffer([rows[..., config.kv_lora_rank :] for rows in keys])
        else:
            self.kv_buffer = self._add_buffer(keys)
        self.size_per_token = sum(buffer.nbytes for buffer in self._buffers) // self.size
        self.clear()

    def _add_buffer(self, device_layers: list[Tensor]) -> Tensor:
        _, heads, dim = device_layers[0].shape
        shape = {
            "layer_first": (self.layer_num, self.size, heads, dim),
            "page_first": (self.size, self.layer_num, heads, dim),
            "page_first_direct": (self.page_num, self.layer_num, self.page_size, heads, dim),
            "page_first_kv_split": (self.page_num, self.layer_num, self.page_size, heads, dim),
            "page_head": (self.page_num, heads, self.page_size, self.layer_num, dim),
        }[self.layout]
        self._mirrored.append(device_layers)
        self._buffers.append(torch.zeros(shape, dtype=self.dtype))
        return self._buffers[-1]

    def _row(self, buffer: Tensor, layer: int, slot: int) -> Tensor:
        """Gives a `[heads, dim]` view of the place that the layout has for one slot of one layer."""
        page, offset = divmod(slot, self.page_size)
        match self.layout:
            case "layer_first":
                return buffer[layer, slot]
            case "page_first":
                return buffer[slot, layer]
            case "page_head":
                return buffer[page, :, offset, layer]
        return buffer[page, layer, offset]

    def _page(self, index: int) -> list[Tensor]:
        """Gives a view, in each buffer, of the page that starts at slot `index`."""
        preconditions.host_page(self, index)
        page = index // self.page_size
        match self.layout:
            case "layer_first":
                return [buffer[:, index : index + self.page_size] for buffer in self._buffers]
            case "page_first":
                return [buffer[index : index + self.page_size] for buffer in self._buffers]
        return [buffer[page : page + 1] for buffer in self._buffers]

    def backup_from_device_all_layer(
        self, device_pool: KvPool, host_indices: Tensor, device_indices: Tensor, io_backend: str = "kernel"
    ) -> None:
        """Copies each device slot to its host slot, in every layer. Rules: host.backup."""
        preconditions.host_backup(self, device_pool, host_indices, device_indices)
        pairs = list(zip(as_list(host_indices), as_list(device_indices), strict=True))
        for buffer, device_layers in zip(self._buffers, self._mirrored, strict=True):
            for layer, rows in enumerate(device_layers):
                for host_slot, device_slot in pairs:
                    self._row(buffer, layer, host_slot).copy_(rows[device_slot])

    def load_to_device_per_layer(
        self,
        device_pool: KvPool,
        host_indices: Tensor,
        device_indices: Tensor,
        layer_id: int,
        io_backend: str = "kernel",
    ) -> None:
        """Copies each host slot to its device slot, in one layer. Rules: host.load, pool.padding."""
        preconditions.host_load(self, device_pool, host_indices, device_indices, layer_id)
        pairs = list(zip(as_list(host_indices), as_list(device_indices), strict=True))
        for buffer, device_layers in zip(self._buffers, self._mirrored, strict=True):
            for host_slot, device_slot in pairs:
                if device_slot not in preconditions.PADDING_SLOTS:
                    device_layers[layer_id][device_slot] = self._row(buffer, layer_id, host_slot)

    def get_data_page(self, index: int, flat: bool = True) -> Tensor:
        """Copies the page that starts at slot `index`, buffer after buffer. Rules: host.flat-page."""
        parts = self._page(index)
        if flat:
            return torch.cat([part.flatten() for part in parts])
        preconditions.stacked_page(parts)
        return torch.stack(parts) if len(parts) > 1 else parts[0].clone()

    def get_dummy_flat_data_page(self) -> Tensor:
        """Gives a flat page of zeros. Rules: host.flat-page."""
        return torch.zeros_like(self.get_data_page(0))

    def set_from_flat_data_page(self, index: int, data_page: Tensor) -> None:
        """Writes a flat page to the page that starts at slot `index`. Rules: host.flat-page."""
        parts = self._page(index)
        lengths = [part.numel() for part in parts]
        preconditions.flat_page(data_page, self.dtype, sum(lengths))
        for part, values in zip(parts, torch.split(data_page.flatten(), lengths), strict=True):
            part.copy_(values.reshape(part.shape))


CLASSES = {"pool.host_mha": HostPool, "pool.host_mla": HostPool}
