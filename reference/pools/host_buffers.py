"""The host pool for any buffers that are not rows of K and V, such as index keys with their scales, or states."""

from typing import Any, cast

import torch
from torch import Tensor

from kvconform.contract.tiers.group import Buffers
from kvconform.reference.indices import as_list
from kvconform.reference.pools import preconditions
from kvconform.reference.pools.host_slots import HostSlots


class BufferHostPool(HostSlots):
    """A pool in host memory that keeps whole pages of some device buffers, and does not know what their bytes mean."""

    dtype, layout = torch.uint8, "page_first"

    def __init__(self, device_pool: Any, buffers: Buffers, size: int, page_size: int) -> None:
        self.device_pool, self.size, self.page_size = device_pool, size, page_size
        self.page_num, self.layer_num = size // page_size, len(buffers[0])
        self._device = buffers
        self._host = [[layer.new_zeros(self.page_num, layer.shape[1]) for layer in buffer] for buffer in buffers]
        self.size_per_token = len(self.get_data_page(0)) // page_size
        self.clear()

    def _pages(self, host_indices: Tensor, device_indices: Tensor) -> list[tuple[int, int]]:
        """Pairs the number of each host page with that of its device page."""
        pairs = list(zip(as_list(host_indices), as_list(device_indices), strict=True))[:: self.page_size]
        return [(host_slot // self.page_size, device_slot // self.page_size) for host_slot, device_slot in pairs]

    def backup_from_device_all_layer(
        self, device_pool: Any, host_indices: Tensor, device_indices: Tensor, io_backend: str = "kernel"
    ) -> None:
        """Copies each device page to its host page, in every buffer and layer. Rules: sides.travel."""
        for host, device in zip(self._host, self._device, strict=True):
            for layer in range(self.layer_num):
                for host_page, device_page in self._pages(host_indices, device_indices):
                    host[layer][host_page] = device[layer][device_page]

    def load_to_device_per_layer(
        self, device_pool: Any, host_indices: Tensor, device_indices: Tensor, layer_id: int, io_backend: str = "kernel"
    ) -> None:
        """Copies each host page to its device page, in one layer of every buffer. Rules: sides.travel."""
        for host, device in zip(self._host, self._device, strict=True):
            for host_page, device_page in self._pages(host_indices, device_indices):
                device[layer_id][device_page] = host[layer_id][host_page]

    def _page(self, index: int) -> list[Tensor]:
        preconditions.host_page(cast(Any, self), index)
        return [layer[index // self.page_size] for buffer in self._host for layer in buffer]

    def get_data_page(self, index: int, flat: bool = True) -> Tensor:
        """Copies the page that starts at slot `index`: each buffer in turn, layer by layer. Rules: sides.stored."""
        return torch.cat(self._page(index))

    def get_dummy_flat_data_page(self) -> Tensor:
        """Gives a flat page of zeros. Rules: sides.stored."""
        return torch.zeros_like(self.get_data_page(0))

    def set_from_flat_data_page(self, index: int, data_page: Tensor) -> None:
        """Writes a flat page to the page that starts at slot `index`. Rules: sides.stored."""
        parts = self._page(index)
        preconditions.flat_page(data_page, self.dtype, sum(map(len, parts)))
        for part, values in zip(parts, torch.split(data_page.flatten(), [len(part) for part in parts]), strict=True):
            part.copy_(values)
