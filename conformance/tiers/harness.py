"""A tiered cache with its surroundings in the scenario's hands."""

from typing import Any

from kvconform.conformance.pools.host import layout
from kvconform.conformance.tiers.scripted import Disk, HeldWork, Peer
from kvconform.conformance.tiers.token_kv import Marks
from kvconform.contract import Backend
from kvconform.contract.tiers import TieredCache
from kvconform.contract.tiers.configs import TieredConfig


class Harness:
    """It passes other calls on to the cache, so the operations of cache.radix work on it."""

    def __init__(self, backend: Backend, config: TieredConfig, **real: Any) -> None:
        """`real` are parts that replace the scripted ones. None leaves a part to the cache."""
        self.backend, self.now = backend, 0.0
        self.work, self.peer, self.disk = HeldWork(), Peer(), Disk()
        parts = {"background": self.work, "ranks": self.peer, "clock": lambda: self.now}
        parts |= {"store": self.disk, "model": "marks"} if config.storage else {}
        parts = {name: part for name, part in (parts | real).items() if part is not None}
        self.threaded = "background" not in parts
        self.cache: TieredCache = backend.create(config, **parts)
        self.fields = layout.fields(self.cache.host_pool, config.host_pool())
        self.marks = Marks({name: field for name, field in self.fields.items() if name.startswith("device_")})

    def __getattr__(self, name: str) -> Any:
        return getattr(self.cache, name)
