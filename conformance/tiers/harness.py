"""A tiered cache with its surroundings in the scenario's hands."""

from typing import Any

from kvconform.conformance.pools.fields import Fields
from kvconform.conformance.pools.host import layout
from kvconform.conformance.tiers.scripted import Disk, HeldWork, Peer
from kvconform.conformance.tiers.token_kv import Marks
from kvconform.contract import Backend
from kvconform.contract.tiers import TieredCache
from kvconform.contract.tiers.configs import TieredConfig
from kvconform.contract.tiers.group import KV
from kvconform.engine.errors import BadInputError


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
        self.config, self.has_failed = config, False
        self.fields = self._fields()
        self.marks = Marks({name: field for name, field in self.fields.items() if name.startswith("device_")})

    def _fields(self) -> Fields:
        return layout.fields(self.cache.host_pool, self.config.host_pool())

    def await_layer(self, layer: int, pool: str = KV) -> None:
        """Calls a getter of this layer, as a model does before it reads the layer."""
        self.cache.host_pool.device_pool.get_kv_buffer(self.config.start_layer + layer)

    def __getattr__(self, name: str) -> Any:
        if self.has_failed:
            raise BadInputError("a cache cannot be used after a job has failed")
        return getattr(self.cache, name)
