"""The controller that moves a prefix between the tiers, with every pool that the prefix has slots in."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from kvconform.contract.configs import AllocatorConfig, Config, PagedConfig, TokenConfig
from kvconform.contract.tiers.group import HostPoolGroup, PoolEntry, PoolSpec, Slots, entries_of, parts_of


class ControllerConfig(Config, frozen=True, kw_only=True):
    """The config of a controller. The first of `pools` is the KV, and is named "kv"."""

    component = "tiers.controller"
    page_size: int
    pools: tuple[PoolSpec, ...]
    layout: str = "layer_first"
    debug: bool = False

    def __post_init__(self) -> None:
        self._at_least(1, "page_size")
        self.parts()

    def parts(self) -> tuple[Config, ...]:
        return (*parts_of(self.pool_entries()), *self.allocators().values())

    def pool_entries(self) -> list[PoolEntry]:
        return entries_of(self.pools, self.page_size, self.layout, self.debug)

    def allocators(self) -> dict[str, AllocatorConfig]:
        """Gives an allocator for each pool that has slots of its own. That of the states is part of their table."""
        config_type = TokenConfig if self.page_size == 1 else PagedConfig
        return {
            spec.name: config_type(size=spec.size, page_size=self.page_size, debug=self.debug)
            for spec in self.pools
            if spec.indices_from_pool is None and spec.kind != "mamba"
        }


class Controller(Protocol):
    """What a tree calls to move a prefix. It keeps no record of what it has moved, and it evicts nothing.

    Its factory takes these, all optional: `device_pools=` and `allocators=`, which have existing parts by their pools'
    names; and `store=` (a PageStore) together with `model=` (a name for the weights and the rank).
    A copy may still be running on the device's current stream when its call returns.
    """

    host_pool_group: HostPoolGroup
    allocators: Mapping[str, Any]
    """The allocator of each device pool that has slots of its own."""

    def write(self, device_indices: Slots) -> Slots | None:
        """Copies these slots to new host slots, and gives those. If any pool is short, it gives None and takes none.

        A pool may be left out, as for a node that has lost its window slots. Its sidecars are then left out too.
        """

    def load(self, host_indices: Slots) -> Slots | None:
        """Copies these slots to new device slots, and gives those. In all else it is as `write`."""

    def write_storage(self, host_indices: Slots, keys: Sequence[str]) -> None:
        """Stores the pages. `keys` has a digest for each page of the KV, and a pool of n pages takes the last n."""

    def batch_exists(self, keys: Sequence[str]) -> int:
        """Counts the pages of the longest prefix for which the store has all that each pool needs."""

    def read_storage(self, host_indices: Slots, keys: Sequence[str]) -> int:
        """Reads a prefix into host slots, and counts its leading pages that are usable. Each pool has what it needs.

        If any pool has `trailing_pages`, a shorter prefix would need other pages, so the count is all or none.
        """
