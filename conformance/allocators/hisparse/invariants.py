"""What holds for any correct HiSparse allocator. Device pages are followed through the mapping, as a caller would."""

from dataclasses import replace
from typing import Any

import torch

from kvconform.conformance.allocators import operations as op
from kvconform.conformance.allocators import rules
from kvconform.conformance.allocators.hisparse import joined
from kvconform.conformance.allocators.hisparse import operations as hisparse
from kvconform.conformance.allocators.invariants import PlainInvariants, SwaInvariants, slots_of
from kvconform.conformance.allocators.ledger import Ledger, Numbers, Span
from kvconform.contract.allocators.hisparse import HiSparseConfig, HiSparseDsv4Config
from kvconform.engine.component import Operation, State
from kvconform.engine.errors import BrokenRuleError, expect
from kvconform.engine.values import Value, difference, within


class _DeviceInvariants(PlainInvariants):
    """Adds the device pool to the invariants of a logical side."""

    def __init__(self, config: Any, device_size: int) -> None:
        super().__init__(config)
        self._ratio = hisparse.ratio_of(config)
        self.device = Ledger("device pool", device_size, config.page_size // self._ratio)
        self._freed: list[int] = []
        self._freeing: list[type[Operation]] = [op.Free, op.FreeSegment, op.FreeSegments]
        self._freeing += [op.FreeFull, op.FreeFullSegments] * (config.free_rule == "page_start")
        self._mapping = torch.empty(0)  # What it must be after the call.

    def check(self, operation: Operation, name: str | None, result: Value, before: State, after: State) -> None:
        self._mapping = before["hisparse_mapping"].tensor.clone()
        if isinstance(operation, hisparse.AllocBuffer):
            self._check_buffer(operation, result.tensor.tolist())
        elif isinstance(operation, hisparse.LastCompressed):
            keys = [(slot + 1) // self._ratio - 1 for slot in operation.indices]
            due = self._mapping[keys].tolist() if isinstance(operation, hisparse.LastOnDevice) else keys
            expect(rules.HISPARSE_LAST_LOC, "result", due, result.tensor.tolist())
        super().check(operation, name, result, before, after)
        if isinstance(operation, op.Clear):
            self.pool.clear()
            self._mapping.zero_()
        self._mapping[0], self._mapping[-1] = 0, -1
        seen = after["hisparse_mapping"]
        if found := difference(replace(seen, tensor=self._mapping), seen):
            raise BrokenRuleError(rules.HISPARSE_MAPPING, within("hisparse_mapping", found))
        self.check_cap("available_size", after["logical_available_size"], after)
        joined.check(after)

    def check_cap(self, observation: str, uncapped: int, state: State) -> None:
        expect(
            rules.HISPARSE_CAPPED, observation, min(uncapped, self.device.available() * self._ratio), state[observation]
        )

    def fits(self, operation: Operation, spans: list[Span]) -> bool:
        return super().fits(operation, spans) and self.device.fits(self._on_device(operation, spans))

    def allocate(self, operation: Operation, spans: list[Span], slots: Numbers, before: State, after: State) -> None:
        super().allocate(operation, spans, slots, before, after)
        if device_spans := self._on_device(operation, spans):
            keys = hisparse.keys_of([*map(int, slots)], self._ratio)
            self._mapping[keys] = peers = after["hisparse_mapping"].tensor[keys]
            self.device.hand_out(device_spans, peers.tolist())

    def _on_device(self, operation: Operation, spans: list[Span]) -> list[Span]:
        ratio = self._ratio
        if type(operation) not in (op.Alloc, op.AllocExtend):
            return []
        return [Span(a // ratio, b // ratio, int(self._mapping[(last + 1) // ratio - 1])) for a, b, last in spans]

    def release(self, operation: Operation, before: State) -> None:
        slots = slots_of(operation)
        if isinstance(operation, hisparse.FreeBuffer):
            self.device.give_back([slot for slot in slots if slot > 0], hold=False)
        elif isinstance(operation, hisparse.FreeHiSparse):
            self.device.give_back(self._unmap(hisparse.keys_of(slots, self._ratio)), hold=False)
        elif isinstance(operation, hisparse.FreeCompressed):
            self.device.give_back(self._unmap(slots), hold=False)
        elif type(operation) in self._freeing:
            self._freed += slots
        super().release(operation, before)
        if not self.in_group:
            self._unmap_freed()

    def end_group(self, before: State) -> None:
        super().end_group(before)
        self.pool.release_held()
        self._unmap_freed()

    def _unmap_freed(self) -> None:
        self.device.give_back(self._unmap(hisparse.keys_of(self._freed, self._ratio)), hold=False)
        self._freed = []

    def _unmap(self, keys: list[int]) -> list[int]:
        peers = [peer for peer in self._mapping[keys].tolist() if peer > 0]
        self._mapping[keys] = 0
        return peers

    def _check_buffer(self, operation: hisparse.AllocBuffer, buffer: list[int]) -> None:
        size, page_size, own = operation.need_size, self.device.page_size, self._unmap(operation.indices)
        expect(rules.HISPARSE_BUFFER, "slots, and distinct slots", (size, size), (len(buffer), len(set(buffer))))
        kept = min(len(own), size)
        if self._ratio > 1 and 0 <= size - page_size < len(own):
            kept = size - page_size
            expect(rules.HISPARSE_NEWEST, f"buffer place {kept}", own[-1], buffer[kept])
        expect(rules.HISPARSE_BUFFER, "the row's first slots", own[:kept], buffer[:kept])
        self.device.give_back(own, hold=False)
        self.device.own([*{slot // page_size for slot in buffer}])


class DsaInvariants(_DeviceInvariants):
    def __init__(self, config: HiSparseConfig) -> None:
        super().__init__(config, config.size)
        self.pool = Ledger("logical pool", config.size * config.host_to_device_ratio, config.page_size)
        self.ledgers = {"logical_available_size": self.pool, "hisparse_available_size": self.device}

    def check(self, operation: Operation, name: str | None, result: Value, before: State, after: State) -> None:
        super().check(operation, name, result, before, after)
        self.in_group = False  # Groups have no effect.


class Dsv4Invariants(_DeviceInvariants, SwaInvariants):
    group_holds_peers = False

    def __init__(self, config: HiSparseDsv4Config) -> None:
        super().__init__(config, config.size_hisparse)
        self.ledgers = {"swa_available_size": self.window, "hisparse_available_size": self.device}

    def check(self, operation: Operation, name: str | None, result: Value, before: State, after: State) -> None:
        super().check(operation, name, result, before, after)
        self.check_cap("full_available_size", self.pool.available(), after)
        self.check_cap("available_size", min(self.pool.available(), self.window.available()), after)
