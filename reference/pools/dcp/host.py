"""pool.dcp_host_mla: a host pool that hands out the slots of all ranks, and holds its own rank's rows."""

from collections.abc import Callable

from torch import Tensor

from kvconform.contract.pools import KvPool
from kvconform.contract.pools.dcp import DcpHostMlaConfig, share_of
from kvconform.reference.indices import as_list
from kvconform.reference.pools import preconditions as plain_preconditions
from kvconform.reference.pools.dcp import preconditions
from kvconform.reference.pools.dcp.device import own_rows
from kvconform.reference.pools.host import HostPool


class DcpHostPool(HostPool):
    """One rank's host pool. Every rank gets the same calls, so all of them hand out the same slots."""

    def __init__(
        self, config: DcpHostMlaConfig, create: Callable[..., KvPool], device_pool: KvPool | None = None
    ) -> None:
        self._share = share_of(config)
        self._num_device_slots = (config.size + config.page_size) * config.dcp_size
        super().__init__(config, create, device_pool)

    @property
    def logical_size(self) -> int:
        """Counts the host slots of all ranks together. Rules: dcp.host-slots."""
        return self.size * self._share.span

    @property
    def logical_page_size(self) -> int:
        """Counts the slots of a widened page, which is one page of rows on every rank. Rules: dcp.host-slots."""
        return self.page_size * self._share.span

    def clear(self) -> None:
        """Frees the slots of all ranks, in ascending order. Rules: dcp.host-slots."""
        super().clear()
        self._free = list(range(self.logical_size))

    def alloc(self, need_size: int) -> Tensor | None:
        """Takes whole widened pages from the front of the queue. Rules: dcp.host-slots."""
        plain_preconditions.host_alloc(need_size, self.logical_page_size)
        return super().alloc(need_size)

    def backup_from_device_all_layer(
        self, device_pool: KvPool, host_indices: Tensor, device_indices: Tensor, io_backend: str = "kernel"
    ) -> None:
        """Copies this rank's device rows to its host rows, in every layer. Rules: dcp.host-transfer."""
        rows = self._own_pairs(host_indices, device_indices)
        preconditions.host_targets(as_list(host_indices))
        super().backup_from_device_all_layer(device_pool, *rows, io_backend)

    def load_to_device_per_layer(
        self,
        device_pool: KvPool,
        host_indices: Tensor,
        device_indices: Tensor,
        layer_id: int,
        io_backend: str = "kernel",
    ) -> None:
        """Copies this rank's host rows to its device rows, in one layer. Rules: dcp.host-transfer."""
        rows = self._own_pairs(host_indices, device_indices)
        preconditions.targets(as_list(device_indices), self._num_device_slots)
        super().load_to_device_per_layer(device_pool, *rows, layer_id, io_backend)

    def get_data_page(self, index: int, flat: bool = True) -> Tensor:
        """Copies this rank's share of the widened page that starts at slot `index`. Rules: dcp.host-page."""
        preconditions.host_page(index, self.logical_page_size)
        return super().get_data_page(index // self._share.span, flat)

    def set_from_flat_data_page(self, index: int, data_page: Tensor) -> None:
        """Writes this rank's share of the widened page that starts at slot `index`. Rules: dcp.host-page."""
        preconditions.host_page(index, self.logical_page_size)
        super().set_from_flat_data_page(index // self._share.span, data_page)

    def _own_pairs(self, host_indices: Tensor, device_indices: Tensor) -> tuple[Tensor, Tensor]:
        host, device, span = as_list(host_indices), as_list(device_indices), self._share.span
        preconditions.host_transfer(host, device, span)
        preconditions.in_turn(host, self.logical_size, span)
        preconditions.in_turn(device, self._num_device_slots, span)
        return own_rows(self._share, host), own_rows(self._share, device)


CLASSES = {"pool.dcp_host_mla": DcpHostPool}
