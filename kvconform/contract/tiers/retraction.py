"""The configs for retraction to host pools: a window tree and a Mamba tree that have them, and a whole stack.

With neither a window nor states the cache is `cache.tiered`. All three have the calls of `lifecycle.HostRetraction`.
"""

from typing import Any

from msgspec.structs import asdict

from kvconform.contract.caches.configs import CacheConfig, MambaRadixConfig, SwaRadixConfig
from kvconform.contract.configs import Config, MhaConfig
from kvconform.contract.lifecycle import LifecycleConfig
from kvconform.contract.pools.host import HostMhaConfig, MhaLayout
from kvconform.contract.pools.hybrid_table import HybridReqToTokenConfig
from kvconform.contract.pools.swa import SwaPoolConfig
from kvconform.contract.tiers.configs import TieredConfig
from kvconform.contract.tiers.group import KV, SWA, PoolEntry, entry_of_rows, entry_of_states, parts_of


class SwaHostConfig(SwaRadixConfig, frozen=True, kw_only=True):
    """A window tree with a host pool for each side of its KV pool. They hold retracted requests, and no nodes.

    Its factory also takes `group=`, `group_timeout=`, `ranks=` and `background=`, as that of `cache.tiered` does.
    """

    component = "cache.swa_host"
    kv_pool: SwaPoolConfig
    host_size: int
    host_size_swa: int
    layout: MhaLayout = "layer_first"

    def __post_init__(self) -> None:
        super().__post_init__()
        page, pool = self.page_size, self.kv_pool
        if (pool.page_size, pool.size, pool.size_swa) != (page, self.size // page * page, self.size_swa // page * page):
            raise ValueError("kv_pool must have the cache's page_size, size and size_swa")
        self.host_pools()

    def parts(self) -> tuple[Config, ...]:
        return (self.allocator(), self.kv_pool, *self.host_pools())

    def host_pools(self) -> list[HostMhaConfig]:
        """Gives the configs of the full side's host pool and of the window's."""
        sides = zip(self.kv_pool.parts(), (self.host_size, self.host_size_swa), strict=True)
        return [HostMhaConfig(**asdict(pool), host_size=size, layout=self.layout) for pool, size in sides]

    def pool_entries(self) -> list[PoolEntry]:
        return [*map(entry_of_rows, (KV, SWA), self.host_pools())]


class MambaHostConfig(MambaRadixConfig, frozen=True, kw_only=True):
    """A Mamba tree with a host pool for its KV and one for its states. They hold retracted requests, and no nodes.

    `kv_pool` describes the layers with full attention. The factory takes what that of `cache.swa_host` takes.
    """

    component = "cache.mamba_host"
    kv_pool: MhaConfig
    table: HybridReqToTokenConfig
    host_size: int
    host_size_mamba: int
    layout: MhaLayout = "layer_first"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._at_least(1, "host_size_mamba")
        page, pool = self.page_size, self.kv_pool
        if (pool.page_size, pool.size, self.table.mamba_size) != (page, self.size // page * page, self.mamba_size):
            raise ValueError("kv_pool must have the cache's page_size and size, and table its mamba_size")
        self.pool_entries()

    def parts(self) -> tuple[Config, ...]:
        return (self.allocator(), *parts_of(self.pool_entries()))

    def pool_entries(self) -> list[PoolEntry]:
        rows = HostMhaConfig(**asdict(self.kv_pool), host_size=self.host_size, layout=self.layout)
        return [entry_of_rows(KV, rows), entry_of_states(self.table, self.host_size_mamba)]


class HostLifecycleConfig(LifecycleConfig, frozen=True, kw_only=True):
    """The config of a stack that retracts requests to a host pool.

    With neither a window nor states, its cache is tiered under write-back. Backups then compete with nodes for
    host slots.
    """

    component = "lifecycle.host_pool"
    host_size: int
    host_size_swa: int | None = None
    host_size_mamba: int | None = None

    def __post_init__(self) -> None:
        if self.cache != "radix" or self.unified:
            raise ValueError("host_pool needs a tree, and does not support the unified allocator")
        if (self.host_size_mamba is None) != (self.mamba_size is None):
            raise ValueError("host_size_mamba and mamba_size go together")
        if (self.host_size_swa is None) != (self.size_swa is None):
            raise ValueError("host_size_swa and size_swa go together")
        super().__post_init__()

    def options(self) -> tuple[str, ...]:
        return super().options() + ("lock_rule", "host_lock_rule") * (self.size_swa is None and self.mamba_size is None)

    def prefix_cache(self) -> CacheConfig:
        fields = {name: getattr(self, name) for name in (*CacheConfig.__struct_fields__, "host_size")}
        pool: Any = self.pool()
        if self.host_size_swa is not None:
            return SwaHostConfig(**fields, kv_pool=pool, host_size_swa=self.host_size_swa)
        if self.host_size_mamba is not None:
            table: Any = self.table()
            return MambaHostConfig(**fields, kv_pool=pool, table=table, host_size_mamba=self.host_size_mamba)
        return TieredConfig(**asdict(pool) | fields, write_policy="write_back")
