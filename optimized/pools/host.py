"""pool.host_mha and pool.host_mla. A layout is an order of five axes, so one strided copy serves them all."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvconform.contract import IllegalCallError
from kvconform.contract.pools import KvPool
from kvconform.contract.pools.host import HostConfig, HostMhaConfig
from kvconform.optimized.checks import check, check_range, check_unique, check_vectors
from kvconform.optimized.kernels import Kernels, Rows
from kvconform.optimized.pools.host_slots import HostSlots
from kvconform.optimized.pools.slots import check_slots

_AXES = "LGPHD"
"""Layer, page, offset in the page, head and element: the order that the kernel takes."""
_ORDERS = {
    "layer_first": "LGPHD",
    "page_first": "GPLHD",
    "page_first_direct": "GLPHD",
    "page_first_kv_split": "GLPHD",
    "page_head": "GHPLD",
}


class Link(NamedTuple):
    """A view of host memory and the view of device memory that it mirrors, both in the kernel's order of axes."""

    host: Tensor
    device: Tensor


class Mirror(HostSlots):
    """What every host pool has: the links between its memory and the device's, and a wait for its last transfer."""

    def __init__(self, size: int, page_size: int, layer_num: int, kernels: Kernels, device: torch.device) -> None:
        super().__init__(size, page_size)
        self.page_num, self.layer_num = size // page_size, layer_num
        self._kernels, self._device = kernels, device
        self._last_transfer: Any = None
        self._layer_links: list[list[Link]] = [[] for _ in range(layer_num)]
        self._all_links: list[Link] = []

    def _add_links(self, links: Mapping[int, Link]) -> None:
        """Adds one buffer, by layer. If it can, a backup copies all of its layers in one launch."""
        for at, link in links.items():
            self._layer_links[at].append(link)
        if links:
            host, device = map(_as_block, zip(*links.values(), strict=True))
            self._all_links += links.values() if host is None or device is None else [Link(host, device)]

    def _note_transfer(self) -> None:
        if self._device.type != "cpu":
            self._last_transfer = torch.get_device_module(self._device).current_stream(self._device).record_event()

    def _settled_page(self, index: int) -> int:
        """Gives the number of the page that starts at slot `index`, once no transfer can touch it."""
        if index % self.page_size or not 0 <= index < self.size:
            raise IllegalCallError(f"no host page starts at slot {index}")
        if self._last_transfer is not None:
            self._last_transfer.synchronize()
        return index // self.page_size


class HostPool(Mirror):
    def __init__(
        self,
        config: HostConfig,
        kernels: Kernels,
        device: torch.device,
        create: Callable[..., KvPool],
        device_pool: KvPool | None = None,
    ) -> None:
        by_ratio = (int(config.size * config.host_to_device_ratio) // config.page_size + 1) * config.page_size
        super().__init__(config.host_size or by_ratio, config.page_size, config.layer_num, kernels, device)
        self.device_pool = device_pool or create(*config.parts())
        self.dtype = self.device_pool.store_dtype
        self.layout: str = config.layout
        self._debug = config.debug

        self.kv_buffer: Any
        if isinstance(config, HostMhaConfig):
            parts = self._allocate(config.head_num, [config.head_dim, config.v_head_dim or config.head_dim])
            self.kv_buffer = self.k_buffer, self.v_buffer = self._buffers
        elif self.layout == "page_first_kv_split":
            parts = self._allocate(1, [config.kv_lora_rank, config.qk_rope_head_dim])
            self.k_buffer, self.v_buffer = self._buffers
        else:
            parts = self._allocate(1, [config.kv_lora_rank + config.qk_rope_head_dim])
            (self.kv_buffer,) = self._buffers
        self._link(parts, config)

    def _allocate(self, heads: int, dims: list[int]) -> list[Tensor]:
        """Makes the buffers, back to back in one block, and gives them in the kernel's order."""
        order = _ORDERS[self.layout]
        sizes = {"L": self.layer_num, "G": self.page_num, "P": self.page_size, "H": heads}
        shapes = [[sizes.get(axis, dim) for axis in order] for dim in dims]
        lengths = [math.prod(shape) for shape in shapes]
        memory = torch.zeros(sum(lengths), dtype=self.dtype, pin_memory=self._device.type != "cpu")
        stored = [part.view(shape) for part, shape in zip(torch.split(memory, lengths), shapes, strict=True)]
        self.size_per_token = memory.nbytes // self.size
        self._page_length = len(memory) // self.page_num

        page_axis = order.index("G")
        by_slot = "GP" in order  # Such a layout shows one axis of slots.
        self._buffers = tuple(part.flatten(page_axis, page_axis + 1) if by_slot else part for part in stored)
        self._page_axis, self._page_extent = page_axis, self.page_size if by_slot else 1
        return [part.permute([order.index(axis) for axis in _AXES]) for part in stored]

    def _link(self, parts: list[Tensor], config: HostConfig) -> None:
        """Pairs each host buffer with the device views that it mirrors.

        It calls the device pool's getters now and never again, as later they may wait for the very load that calls
        them.
        """
        pool = self.device_pool
        layers = [pool.get_kv_buffer(pool.start_layer + at) for at in range(self.layer_num)]
        if not isinstance(config, HostMhaConfig):
            widths = [config.kv_lora_rank, config.qk_rope_head_dim]
            if layers[0][0].shape[-1] == widths[0]:  # The device keeps latent and rope apart, as key and value.
                parts = parts if len(parts) > 1 else list(torch.split(parts[0], widths, dim=-1))
            else:
                columns = [part.shape[-1] for part in parts]
                layers = [torch.split(key, columns, dim=-1) for key, _ in layers]  # type: ignore[misc]

        for host, views in zip(parts, zip(*layers, strict=True), strict=True):
            rows = [view.view(1, -1, *host.shape[2:]).view(self.dtype) for view in views]
            self._add_links({at: Link(host[at, None], layer) for at, layer in enumerate(rows)})

    def backup_from_device_all_layer(
        self, device_pool: KvPool, host_indices: Tensor, device_indices: Tensor, io_backend: str = "kernel"
    ) -> None:
        self._check_transfer(device_pool, host_indices, device_indices, to_device=False)
        if len(host_indices):
            for host, device in self._all_links:
                self._kernels.copy(Rows(host, host_indices), Rows(device, device_indices), False)
            self._note_transfer()

    def load_to_device_per_layer(
        self,
        device_pool: KvPool,
        host_indices: Tensor,
        device_indices: Tensor,
        layer_id: int,
        io_backend: str = "kernel",
    ) -> None:
        self._check_transfer(device_pool, host_indices, device_indices, to_device=True)
        if not 0 <= layer_id < self.layer_num:
            raise IllegalCallError(f"layer number {layer_id} is not in [0, {self.layer_num})")
        if len(host_indices):
            for host, device in self._layer_links[layer_id]:
                self._kernels.copy(Rows(device, device_indices), Rows(host, host_indices), True)
            self._note_transfer()

    def get_data_page(self, index: int, flat: bool = True) -> Tensor:
        parts = self._page(index)
        page = torch.empty(self._page_length, dtype=self.dtype)
        for piece, part in zip(_cut(page, parts), parts, strict=True):
            piece.copy_(part)
        if flat:
            return page
        check(parts[0].shape == parts[-1].shape, "K and V differ in width, so a page can only be flat")
        return page.view(len(parts), *parts[0].shape).squeeze(0)

    def get_dummy_flat_data_page(self) -> Tensor:
        return torch.zeros(self._page_length, dtype=self.dtype)

    def set_from_flat_data_page(self, index: int, data_page: Tensor) -> None:
        parts = self._page(index)
        if data_page.dtype != self.dtype or data_page.numel() != self._page_length:
            found = f"{data_page.dtype} {list(data_page.shape)}"
            raise IllegalCallError(f"expected a page of {self.dtype} [{self._page_length}], got {found}")
        for part, piece in zip(parts, _cut(data_page.flatten(), parts), strict=True):
            part.copy_(piece)

    def _page(self, index: int) -> list[Tensor]:
        start = self._settled_page(index) * self._page_extent
        return [buffer.narrow(self._page_axis, start, self._page_extent) for buffer in self._buffers]

    def _check_transfer(self, pool: KvPool, host_indices: Tensor, device_indices: Tensor, to_device: bool) -> None:
        check(pool is self.device_pool, "that is not this host pool's device pool")
        check_vectors(host_indices, device_indices)
        if self._debug:
            check_slots(device_indices, pool.size + self.page_size, written=to_device, debug=True)
            check_range(host_indices, 0, self.size, "host slot")
            if not to_device:
                check_unique(host_indices, "host slot")


def _cut(page: Tensor, parts: list[Tensor]) -> list[Tensor]:
    pieces = torch.split(page, [part.numel() for part in parts])
    return [piece.view(part.shape) for piece, part in zip(pieces, parts, strict=True)]


def _as_block(layers: Sequence[Tensor]) -> Tensor | None:
    """Gives one view of all layers, so that one launch serves them, if they lie evenly spaced in one allocation."""
    first = layers[0]
    step = (layers[-1].storage_offset() - first.storage_offset()) // max(len(layers) - 1, 1)
    for at, layer in enumerate(layers):
        place = layer.untyped_storage().data_ptr(), layer.storage_offset() - at * step, layer.stride()[1:]
        if step < 0 or place != (first.untyped_storage().data_ptr(), first.storage_offset(), first.stride()[1:]):
            return None
    return first.as_strided((len(layers), *first.shape[1:]), (step, *first.stride()[1:]))


CLASSES = {"pool.host_mha": HostPool, "pool.host_mla": HostPool}
