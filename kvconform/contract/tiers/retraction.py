"""The configs for retraction to host pools: a window tree that has them, and a whole stack.

Without a window the cache is `cache.tiered`. Both have the calls of `lifecycle.HostRetraction`.
"""

from typing import Any

from msgspec.structs import asdict

from kvconform.contract.caches.configs import CacheConfig, SwaRadixConfig
from kvconform.contract.configs import Config
from kvconform.contract.lifecycle import LifecycleConfig
from kvconform.contract.pools.host import HostMhaConfig, MhaLayout
from kvconform.contract.pools.swa import SwaPoolConfig
from kvconform.contract.tiers.configs import TieredConfig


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


class HostLifecycleConfig(LifecycleConfig, frozen=True, kw_only=True):
    """The config of a stack that retracts requests to a host pool.

    Without a window its cache is tiered under write-back, so backups compete with nodes for host slots.
    """

    component = "lifecycle.host_pool"
    host_size: int
    host_size_swa: int | None = None

    def __post_init__(self) -> None:
        if self.cache != "radix" or self.unified or self.mamba_size is not None:
            raise ValueError("host_pool needs a tree, and supports neither Mamba states nor the unified allocator")
        if (self.host_size_swa is None) != (self.size_swa is None):
            raise ValueError("host_size_swa and size_swa go together")
        super().__post_init__()

    def options(self) -> tuple[str, ...]:
        return super().options() + ("lock_rule", "host_lock_rule") * (self.size_swa is None)

    def prefix_cache(self) -> CacheConfig:
        fields = {name: getattr(self, name) for name in (*CacheConfig.__struct_fields__, "host_size")}
        pool: Any = self.pool()
        if self.host_size_swa is not None:
            return SwaHostConfig(**fields, kv_pool=pool, host_size_swa=self.host_size_swa)
        return TieredConfig(**asdict(pool) | fields, write_policy="write_back")
