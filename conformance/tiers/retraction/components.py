"""A stack with host pools as the engine sees it, and its invariants."""

from typing import Any

from kvconform.conformance.caches import operations as cache_op
from kvconform.conformance.caches.components import CacheComponent
from kvconform.conformance.lifecycle import operations as op
from kvconform.conformance.lifecycle.components import LifecycleComponent
from kvconform.conformance.lifecycle.invariants import LifecycleInvariants
from kvconform.conformance.lifecycle.prefix_kv import WINDOW
from kvconform.conformance.lifecycle.server import Server, num_tokens
from kvconform.conformance.tiers import rules
from kvconform.conformance.tiers.sizes import check_entry_sizes
from kvconform.contract import Backend
from kvconform.contract.rules import Rule
from kvconform.contract.tiers.retraction import HostLifecycleConfig, MambaHostConfig, SwaHostConfig
from kvconform.engine.component import Invariants, Operation, State
from kvconform.engine.errors import expect
from kvconform.engine.values import Value

_POOLS = {"host_available_size": "host_size", "swa_host_available_size": "host_size_swa"}
_POOLS["mamba_host_available_size"] = "host_size_mamba"


def _saved_window(config: HostLifecycleConfig, length: int) -> range:
    start = max(length - (config.sliding_window_size or 0), 0)
    return range(start - start % config.page_size, length)


class HostServer(Server):
    config: HostLifecycleConfig

    def note_backup(self, name: str) -> None:
        """A host pool saves only the last window, so the window slots before it need not read back."""
        super().note_backup(name)
        if WINDOW in self.sides and self.requests[name].kv.retraction_backup is not None:
            start = _saved_window(self.config, num_tokens(self.requests[name]) - 1).start
            self._saved[name][WINDOW].intersection_update(self._due(name, start))


class HostInvariants(LifecycleInvariants):
    _config: HostLifecycleConfig

    def __init__(self, config: HostLifecycleConfig) -> None:
        super().__init__(config)
        self._backups: dict[str, int] = {}
        """The saved length of each."""

    def check(self, operation: Operation, name: str | None, result: Value, before: State, after: State) -> None:
        super().check(operation, name, result, before, after)
        match operation:
            case op.Backup(req, "host_pool") if result:
                self._backups[req] = after["num_tokens"][req] - 1
            case op.Restore(req, "host_pool") | op.Discard(req, "host_pool"):
                self._backups.pop(req, None)
        config, lengths = self._config, list(self._backups.values())
        windows = [len(_saved_window(config, length)) for length in lengths]
        dues = [sum(length + -length % config.page_size for length in side) for side in (lengths, windows)]
        for (available, size), due in zip(_POOLS.items(), [*dues, len(lengths)], strict=True):
            if available in after:
                in_nodes = sum(map(len, after.get("host_nodes", [])))
                expect(
                    rules.RETRACTION_HOST_SLOTS,
                    f"slots of {size} in backups",
                    due,
                    getattr(config, size) - after[available] - in_nodes,
                )


class HostLifecycleComponent(LifecycleComponent):
    def check_size(self, config: Any) -> None:
        super().check_size(config)
        check_entry_sizes(config.prefix_cache().pool_entries())

    def build(self, backend: Backend, config: Any) -> Server:
        return HostServer(backend, config)

    def observe(self, subject: Server, config: Any, backend: Backend) -> State:
        state, cache = dict(super().observe(subject, config, backend)), subject.cache
        state["num_tokens"] = {name: num_tokens(req) for name, req in subject.live.items()}
        state["host_available_size"] = cache.host_pool.available_size()
        if config.host_size_mamba is not None:
            state["mamba_host_available_size"] = cache.mamba_host_pool.available_size()
            state["states_to_clear"] = [name for name, req in subject.live.items() if req.kv.mamba_needs_clear]
        elif config.host_size_swa is None:
            state["host_nodes"] = sorted(node.host_slots for node in cache.describe_tiers() if node.host_slots)
        else:
            state["swa_host_available_size"] = cache.swa_host_pool.available_size()
        return state

    def invariants(self, config: Any) -> Invariants:
        return HostInvariants(config)

    def blame(self, config: Any, operation: Operation, observation: str, index: tuple[int, ...]) -> Rule:
        retracts = isinstance(operation, op.Backup | op.Restore | op.Discard)
        return (
            rules.RETRACTION_HOST_SLOTS
            if retracts and "host" in observation
            else super().blame(config, operation, observation, index)
        )


class HostTreeComponent(CacheComponent):
    def check_size(self, config: Any) -> None:
        super().check_size(config)
        check_entry_sizes(config.pool_entries())


HOST_LIFECYCLE = HostLifecycleComponent(HostLifecycleConfig, op.ALL)
SWA_HOST = HostTreeComponent(SwaHostConfig, [*cache_op.COMMON, cache_op.FreeSwa, cache_op.DecSwaLockOnly])
MAMBA_HOST = HostTreeComponent(MambaHostConfig, [*cache_op.COMMON, cache_op.MambaAlloc, cache_op.MambaFree])
