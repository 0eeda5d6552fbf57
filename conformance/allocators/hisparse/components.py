"""The HiSparse allocators as the engine sees them."""

from typing import Any

from kvconform.conformance.allocators import rules
from kvconform.conformance.allocators.components import AllocatorComponent, SwaComponent, check_slots
from kvconform.conformance.allocators.hisparse import joined
from kvconform.conformance.allocators.hisparse import operations as op
from kvconform.conformance.allocators.hisparse.invariants import DsaInvariants, Dsv4Invariants
from kvconform.conformance.allocators.hisparse.rules import JOINED
from kvconform.conformance.allocators.relocation import Numbering
from kvconform.contract import Backend
from kvconform.contract.allocators.hisparse import HiSparseConfig, HiSparseDsv4Config
from kvconform.contract.rules import Rule
from kvconform.engine.component import Invariants, Operation, State
from kvconform.engine.values import Mapping


class _TwoPools(Numbering):
    def __init__(self, ratio: int) -> None:
        self._ratio = ratio

    def gives(self, operation: Operation) -> str | None:
        return "device" if isinstance(operation, op.AllocBuffer) else super().gives(operation)

    def takes(self, operation: Operation) -> tuple[str, int]:
        if isinstance(operation, op.FreeBuffer):
            return "device", 1
        pool, _ = super().takes(operation)
        return pool, self._ratio if isinstance(operation, op.AllocBuffer | op.FreeCompressed) else 1


class _HiSparseComponent(AllocatorComponent):
    def build(self, backend: Backend, config: Any) -> Any:
        return joined.build(backend, config) if config.kv_pool else backend.create(config)

    def observe(self, subject: Any, config: Any, backend: Backend) -> State:
        mapping = subject.full_to_hisparse_device_index_mapping.to("cpu", copy=True)
        return {
            "logical_available_size": subject.logical_attn_allocator.available_size(),
            "hisparse_available_size": subject.hisparse_attn_allocator.available_size(),
            **super().observe(subject, config, backend),
            "compress_ratio": subject.compress_ratio,
            "hisparse_mapping": Mapping(mapping, "index {}".format, config.page_size // op.ratio_of(config)),
            **(joined.observe(subject, config, backend.device) if config.kv_pool else {}),
        }

    def blame(self, config: Any, operation: Operation, observation: str, index: tuple[int, ...]) -> Rule:
        if observation in ("compress_ratio", "hisparse_page_size"):
            return rules.SIZES
        if observation == "hisparse_mapping":
            return rules.HISPARSE_MAPPING
        if observation in joined.SEEN_BY_THE_POOL:
            return JOINED
        return super().blame(config, operation, observation, index)


class DsaComponent(_HiSparseComponent):
    numbering = _TwoPools(1)

    def check_size(self, config: Any) -> None:
        check_slots("size * host_to_device_ratio", config.size * config.host_to_device_ratio)
        joined.check_size(config)

    def invariants(self, config: Any) -> Invariants:
        return DsaInvariants(config)


class Dsv4Component(_HiSparseComponent, SwaComponent):
    numbering = _TwoPools(4)

    def check_size(self, config: Any) -> None:
        super().check_size(config)
        check_slots("size_hisparse", config.size_hisparse)
        joined.check_size(config)

    def observe(self, subject: Any, config: Any, backend: Backend) -> State:
        return {**super().observe(subject, config, backend), "hisparse_page_size": subject.hisparse_page_size}

    def invariants(self, config: Any) -> Invariants:
        return Dsv4Invariants(config)


DSA = DsaComponent(HiSparseConfig, op.DSA)
DSV4 = Dsv4Component(HiSparseDsv4Config, op.DSV4)
