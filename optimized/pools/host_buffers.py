"""The host pool for any buffers that are not rows of K and V. To the copy kernel, a page of bytes is one token."""

from typing import Any

import torch
from torch import Tensor

from kvconform.contract.tiers.group import Buffers
from kvconform.optimized.checks import check
from kvconform.optimized.kernels import Kernels, Rows
from kvconform.optimized.pools.host import Link, Mirror


class BufferHostPool(Mirror):
    """Each host page is one run of memory, in the order in which it is stored. So a flat page is a single copy."""

    dtype, layout = torch.uint8, "page_first"

    def __init__(
        self, device_pool: Any, buffers: Buffers, size: int, page_size: int, kernels: Kernels, device: torch.device
    ) -> None:
        super().__init__(size, page_size, len(buffers[0]), kernels, device)
        self.device_pool = device_pool
        width = sum(layer.shape[1] for buffer in buffers for layer in buffer)
        self._memory = torch.zeros(self.page_num, width, dtype=torch.uint8, pin_memory=device.type != "cpu")
        self.size_per_token, start = width // page_size, 0
        for buffer in buffers:
            links = {}
            for at, layer in enumerate(buffer):
                if length := layer.shape[1]:
                    host = self._memory[:, start : (start := start + length)]
                    links[at] = Link(host[None, :, None, None], layer[None, :, None, None])
            self._add_links(links)

    def backup_from_device_all_layer(
        self, device_pool: Any, host_indices: Tensor, device_indices: Tensor, io_backend: str = "kernel"
    ) -> None:
        if len(host_indices):
            host_pages, device_pages = self._pages(host_indices), self._pages(device_indices)
            for host, device in self._all_links:
                self._kernels.copy(Rows(host, host_pages), Rows(device, device_pages), False)
            self._note_transfer()

    def load_to_device_per_layer(
        self, device_pool: Any, host_indices: Tensor, device_indices: Tensor, layer_id: int, io_backend: str = "kernel"
    ) -> None:
        if len(host_indices) and self._layer_links[layer_id]:
            host_pages, device_pages = self._pages(host_indices), self._pages(device_indices)
            for host, device in self._layer_links[layer_id]:
                self._kernels.copy(Rows(device, device_pages), Rows(host, host_pages), False)
            self._note_transfer()

    def get_data_page(self, index: int, flat: bool = True) -> Tensor:
        return self._memory[self._settled_page(index)].clone()

    def get_dummy_flat_data_page(self) -> Tensor:
        return torch.zeros(self._memory.shape[1], dtype=torch.uint8)

    def set_from_flat_data_page(self, index: int, data_page: Tensor) -> None:
        fits = (data_page.dtype, data_page.numel()) == (self.dtype, width := self._memory.shape[1])
        check(fits, f"a page of this pool is {width} bytes, as uint8")
        self._memory[self._settled_page(index)] = data_page.flatten()

    def _pages(self, slots: Tensor) -> Tensor:
        return slots if self.page_size == 1 else slots[:: self.page_size] // self.page_size
