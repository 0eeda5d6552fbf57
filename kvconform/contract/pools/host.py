"""Pools in host memory, which hold copies of a device pool's rows."""

from typing import Any, Literal, Protocol, get_args

import torch
from torch import Tensor

from kvconform.contract.configs import MhaConfig, MlaConfig
from kvconform.contract.pools import KvPool

MhaLayout = Literal["layer_first", "page_first", "page_first_direct", "page_head"]
MlaLayout = Literal["layer_first", "page_first", "page_first_direct", "page_first_kv_split"]
_MAX_RATIO = 1024


class HostMhaConfig(MhaConfig, frozen=True, kw_only=True):
    """The config of a host pool for an MHA pool. It has the device pool's fields, and three of its own.

    The factory takes an existing device pool as `device_pool=`.
    """

    component = "pool.host_mha"
    layout: MhaLayout = "layer_first"
    host_to_device_ratio: float = 2.0
    """The host pool has `int(size * ratio) // page_size + 1` pages."""
    host_size: int | None = None
    """The number of host slots, in place of the ratio."""

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_host(self, get_args(MhaLayout))

    def parts(self) -> tuple[MhaConfig]:
        return (MhaConfig(**{name: getattr(self, name) for name in MhaConfig.__struct_fields__}),)


class HostMlaConfig(MlaConfig, frozen=True, kw_only=True):
    """The config of a host pool for an MLA pool. Its own three fields mean what they do in `HostMhaConfig`."""

    component = "pool.host_mla"
    layout: MlaLayout = "layer_first"
    host_to_device_ratio: float = 2.0
    host_size: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_host(self, get_args(MlaLayout))

    def parts(self) -> tuple[MlaConfig]:
        return (MlaConfig(**{name: getattr(self, name) for name in MlaConfig.__struct_fields__}),)


HostConfig = HostMhaConfig | HostMlaConfig


def _check_host(config: HostConfig, layouts: tuple[Any, ...]) -> None:
    if config.layout not in layouts:
        raise ValueError(f"layout must be one of {', '.join(layouts)}, not {config.layout!r}")
    if not 0 < config.host_to_device_ratio <= _MAX_RATIO:
        raise ValueError(f"host_to_device_ratio must be in (0, {_MAX_RATIO}], not {config.host_to_device_ratio}")
    if config.host_size is not None and (config.host_size < 1 or config.host_size % config.page_size):
        raise ValueError(f"host_size {config.host_size} is not one or more pages of {config.page_size}")


class HostPool(Protocol):
    """A pool in host memory with slots 0 to `size - 1`, of which none is padding. Its transfers copy bytes.

    A transfer may still be running on the device's current stream when it returns. The calls on pages wait for it. Its
    index tensors may be on the host or on the device. `io_backend` changes no result.
    """

    size: int
    page_num: int
    page_size: int
    layer_num: int
    size_per_token: int
    """The bytes of one slot, over all layers."""
    layout: str
    dtype: torch.dtype
    """The device pool's `store_dtype`."""
    device_pool: KvPool

    def available_size(self) -> int: ...

    def alloc(self, need_size: int) -> Tensor | None:
        """Takes a multiple of `page_size` slots from the front of the free list, as int64 on the host."""

    def free(self, indices: Tensor) -> int:
        """Appends the slots to the free list, and gives their number. A double free is always refused."""

    def clear(self) -> None:
        """Frees every slot, in rising order. The bytes stay."""

    def backup_from_device_all_layer(
        self, device_pool: KvPool, host_indices: Tensor, device_indices: Tensor, io_backend: str = "kernel"
    ) -> None:
        """Copies each device slot to its host slot, in every layer."""

    def load_to_device_per_layer(
        self,
        device_pool: KvPool,
        host_indices: Tensor,
        device_indices: Tensor,
        layer_id: int,
        io_backend: str = "kernel",
    ) -> None:
        """Copies each host slot to its device slot in one layer. Device slot 0 is padding, as in any write.

        `layer_id` counts from 0, whatever the pool's `start_layer`.
        """

    def get_data_page(self, index: int, flat: bool = True) -> Tensor:
        """Gives a copy of the page that starts at slot `index`, in the layout's own order, buffer after buffer."""

    def get_dummy_flat_data_page(self) -> Tensor:
        """Gives a flat page of zeros."""

    def set_from_flat_data_page(self, index: int, data_page: Tensor) -> None:
        """Writes a flat page, as `get_data_page` gives it, to the page that starts at slot `index`."""
