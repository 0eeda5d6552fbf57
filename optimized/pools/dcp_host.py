"""pool.dcp_host_mla: a host pool of this rank's rows, behind a queue of the slots of all ranks."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kvconform.contract.pools import KvPool
from kvconform.contract.pools.dcp import DcpHostMlaConfig, share_of
from kvconform.optimized.checks import check, check_unique, check_vectors
from kvconform.optimized.kernels import Kernels
from kvconform.optimized.pools.dcp import rows_in_turn
from kvconform.optimized.pools.host import HostPool
from kvconform.optimized.pools.host_slots import HostSlots


class DcpHostPool:
    """What takes no slots, such as the sizes and the buffers, is the inner host pool's."""

    def __init__(
        self,
        config: DcpHostMlaConfig,
        kernels: Kernels,
        device: torch.device,
        create: Callable[..., KvPool],
        device_pool: KvPool | None = None,
    ) -> None:
        self._rows = HostPool(config, kernels, device, create, device_pool)
        self._share, self._debug = share_of(config), config.debug
        self._num_device_slots = (config.size + config.page_size) * config.dcp_size
        self.logical_size = self._rows.size * config.dcp_size
        self.logical_page_size = config.page_size * config.dcp_size
        self._slots = HostSlots(self.logical_size, self.logical_page_size)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._rows, name)

    def available_size(self) -> int:
        return self._slots.available_size()

    def alloc(self, need_size: int) -> Tensor | None:
        return self._slots.alloc(need_size)

    def free(self, indices: Tensor) -> int:
        return self._slots.free(indices)

    def clear(self) -> None:
        self._slots.clear()

    def backup_from_device_all_layer(
        self, device_pool: KvPool, host_indices: Tensor, device_indices: Tensor, io_backend: str = "kernel"
    ) -> None:
        rows = self._own_pairs(host_indices, device_indices)
        if self._debug:
            check_unique(host_indices, "host slot")
        self._rows.backup_from_device_all_layer(device_pool, *rows, io_backend)

    def load_to_device_per_layer(
        self,
        device_pool: KvPool,
        host_indices: Tensor,
        device_indices: Tensor,
        layer_id: int,
        io_backend: str = "kernel",
    ) -> None:
        rows = self._own_pairs(host_indices, device_indices)
        if self._debug:
            check_unique(device_indices[device_indices > 0], "target slot")
        self._rows.load_to_device_per_layer(device_pool, *rows, layer_id, io_backend)

    def get_data_page(self, index: int, flat: bool = True) -> Tensor:
        return self._rows.get_data_page(self._first_row(index), flat)

    def set_from_flat_data_page(self, index: int, data_page: Tensor) -> None:
        self._rows.set_from_flat_data_page(self._first_row(index), data_page)

    def _own_pairs(self, host_indices: Tensor, device_indices: Tensor) -> tuple[Tensor, Tensor]:
        count = check_vectors(host_indices, device_indices)
        check(count % self._share.span == 0, "a transfer needs as many slots for each rank")
        return (
            rows_in_turn(host_indices, self._share, self.logical_size, self._debug),
            rows_in_turn(device_indices, self._share, self._num_device_slots, self._debug),
        )

    def _first_row(self, index: int) -> int:
        check(index % self.logical_page_size == 0, f"no widened host page starts at slot {index}")
        return index // self._share.span


CLASSES = {"pool.dcp_host_mla": DcpHostPool}
