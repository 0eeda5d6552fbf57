"""The caches as the engine sees them."""

from typing import Any

from kvconform.conformance.caches import operations as op
from kvconform.conformance.caches.invariants import CacheInvariants
from kvconform.conformance.caches.observations import check_pool_sizes, observe_sizes, observe_tree
from kvconform.contract import Backend
from kvconform.contract.caches.configs import ChunkConfig, MambaRadixConfig, RadixConfig, SwaRadixConfig
from kvconform.contract.rules import Rule
from kvconform.engine.component import Component, Invariants, Operation, State
from kvconform.engine.scenario import Level


class CacheComponent(Component):
    shows_free_order = True

    def check_size(self, config: Any) -> None:
        check_pool_sizes(config)

    def fill(self, subject: Any, config: Any, seed: int) -> None:
        """A cache has no buffer."""

    def observe(self, subject: Any, config: Any, backend: Backend) -> State:
        return observe_sizes(subject, config) | {"tree": observe_tree(subject, config)}

    def trace_level(self, number: int) -> Level:
        return "standard" if number < 4 else "deep"

    def invariants(self, config: Any) -> Invariants:
        return CacheInvariants(config)

    def blame(self, config: Any, operation: Operation, observation: str, index: tuple[int, ...]) -> Rule:
        return operation.rule


RADIX = CacheComponent(RadixConfig, [*op.COMMON, op.PathDeviceIndices])
SWA_RADIX = CacheComponent(SwaRadixConfig, [*op.COMMON, op.PathDeviceIndices, op.FreeSwa, op.DecSwaLockOnly])
MAMBA_RADIX = CacheComponent(MambaRadixConfig, [*op.COMMON, op.PathDeviceIndices, op.MambaAlloc, op.MambaFree])
CHUNK = CacheComponent(ChunkConfig, op.COMMON)
