"""The tiered cache as the engine sees it."""

import zlib
from collections.abc import Callable, Sequence
from typing import Any

from kvconform.conformance.caches.observations import check_pool_sizes, observe_sizes
from kvconform.conformance.pools.fields import FieldComponent, Fields
from kvconform.conformance.tiers import rules
from kvconform.conformance.tiers.harness import Harness
from kvconform.conformance.tiers.invariants import TierInvariants
from kvconform.conformance.tiers.sizes import check_entry_sizes
from kvconform.contract import Backend
from kvconform.contract.rules import Rule
from kvconform.contract.tiers.configs import TieredConfig
from kvconform.engine.component import Invariants, Operation, State
from kvconform.engine.values import Value

_RULES = {
    "collectives": rules.RANKS,
    "in_flight": rules.BACKGROUND,
    "storage_scopes": rules.STORED,
    "storage_checksum": rules.STORED,
}


class TieredComponent(FieldComponent):
    shows_free_order = True

    def __init__(
        self,
        operations: Sequence[type[Operation]],
        make_harness: Callable[..., Harness] = Harness,
        config_type: type[TieredConfig] = TieredConfig,
    ) -> None:
        super().__init__(config_type, operations)
        self._make_harness = make_harness

    def check_size(self, config: Any) -> None:
        check_pool_sizes(config)
        check_entry_sizes(config.pool_entries())

    def build(self, backend: Backend, config: Any) -> Harness:
        return self._make_harness(backend, config)

    def fields(self, subject: Harness, config: Any) -> Fields:
        return {} if subject.threaded or subject.has_failed else subject.fields

    def facts(self, subject: Harness, config: Any) -> State:
        if subject.has_failed:
            return {}
        state: dict[str, Value] = observe_sizes(subject.cache, config)
        state["host_available_size"] = subject.host_pool.available_size()
        state["queues"] = subject.queue_lengths()
        state["tree"] = _observe_tree(subject, config)
        if config.storage:
            state["prefetch_tokens_occupied"] = subject.prefetch_tokens_occupied
        if subject.threaded:
            return state
        state["in_flight"] = {lane: len(jobs) for lane, jobs in subject.work.waiting.items()}
        if (self.name, "set_peer") not in subject.backend.left_out:  # Otherwise it has collectives of its own.
            state["collectives"] = dict(sorted(subject.peer.collectives.items()))
        if config.storage:
            pages = sorted(subject.disk.pages.items())
            state["storage_pages"] = len(pages)
            state["storage_scopes"] = [list(scope) for scope in dict.fromkeys(scope for (scope, _), _ in pages)]
            state["storage_checksum"] = zlib.crc32(b"".join(key.encode() + page for (_, key), page in pages))
        return state

    def invariants(self, config: Any) -> Invariants:
        return TierInvariants(config)

    def blame(self, config: Any, operation: Operation, observation: str, index: tuple[int, ...]) -> Rule:
        holds_kv = observation.startswith(("device_", "host_")) and observation != "host_available_size"
        return rules.CONTENT if holds_kv else _RULES.get(observation, operation.rule)


def _observe_tree(harness: Harness, config: TieredConfig) -> list[dict[str, Value]]:
    """By first slot. Host-only nodes come last, by first host slot."""
    names = ["start", "slots", "locks", "host_slots", "host_locks"]
    names += ["stored"] if config.store_rule == "later_hit" else []
    nodes = sorted(
        harness.describe_tiers(), key=lambda node: (not node.slots, (node.slots or node.host_slots or [])[:1])
    )
    return [{name: getattr(node, name) for name in names} for node in nodes]
