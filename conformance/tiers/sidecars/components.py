"""The tiered cache with sidecars as the engine sees it. It has the steps and the invariants of any tiered cache."""

from types import SimpleNamespace
from typing import Annotated, Any

import torch

from kvconform.conformance.pools.fields import Fields
from kvconform.conformance.tiers import operations as op
from kvconform.conformance.tiers import rules
from kvconform.conformance.tiers.components import TieredComponent
from kvconform.conformance.tiers.harness import Harness
from kvconform.conformance.tiers.invariants import TierInvariants
from kvconform.conformance.tiers.token_kv import device_fields
from kvconform.contract import Backend
from kvconform.contract.caches.requests import Req
from kvconform.contract.configs import Config
from kvconform.contract.pools.dsa import DsaConfig
from kvconform.contract.rules import Rule
from kvconform.contract.tiers.configs import TieredConfig
from kvconform.contract.tiers.group import KV
from kvconform.contract.tiers.sidecars import SidecarTieredConfig
from kvconform.engine.component import Int, Invariants, Operation, State
from kvconform.engine.context import Context
from kvconform.engine.errors import BadInputError, expect
from kvconform.engine.scenario import Level
from kvconform.engine.values import Int64, Value


class SidecarHarness(Harness):
    """Its marks cover every pool. The cache also gets a request table of one row, for a retraction."""

    def __init__(self, backend: Backend, config: TieredConfig, **real: Any) -> None:
        self._entries = config.pool_entries()
        rows = torch.zeros(2, config.size, dtype=torch.int32, device=backend.device)
        self.table = SimpleNamespace(req_to_token=rows, size=1, max_context_len=config.size)
        super().__init__(backend, config, req_to_token_pool=self.table, **real)

    def _fields(self) -> Fields:
        pools = self.host_pool_group.device_pools
        return {
            name: field
            for entry in self._entries
            for name, field in device_fields(entry, pools[entry.device_name]).items()
        }

    def await_layer(self, layer: int, pool: str = KV) -> None:
        """If that pool has fewer layers, it calls the getter of the first pool that has this one."""
        devices: dict[str, Any] = {entry.name: entry.device for entry in self._entries}
        having = [entry for entry in self._entries if layer < devices[entry.name].layer_num]
        entry = min(having, key=lambda each: each.name != pool)
        getter = "get_kv_buffer"
        if not isinstance(entry.host, Config) and entry.name.endswith("indexer"):
            getter = "get_index_k_with_scale_buffer" if isinstance(entry.device, DsaConfig) else "get_index_k_buffer"
        getattr(self.host_pool_group.device_pools[entry.device_name], getter)(devices[entry.name].start_layer + layer)


class Retract(Operation, frozen=True):
    """A request computes `tokens` in the caller's slots `source`, is retracted to the host, and resumes in `target`.

    Both are overwritten meanwhile. It gives the ids that then read back, or null if the host had no room.
    """

    op, rule, returns = "retract_and_resume", rules.SIDES_TRAVEL, True
    tokens: list[Annotated[int, Int64]]
    source: list[Int]
    target: list[Int]

    def run(self, subject: SidecarHarness, context: Context) -> Value:
        self._check(subject, context.config.page_size)
        marks, req, length = subject.marks, Req([*self.tokens, 0], []), len(self.tokens)
        req.kv.req_pool_idx, req.kv.kv_committed_len, req.kv.kv_allocated_len = 1, length, length
        row = subject.table.req_to_token[1, :length]
        row.copy_(torch.tensor(self.source))
        marks.write(self.source, marks.of(self.tokens))
        if (backup := subject.retraction_backup(req)) is None:
            return None
        for slots in (self.source, self.target):
            marks.write(slots, marks.of([-1] * length))
        row.copy_(torch.tensor(self.target))
        subject.retraction_restore(req, backup)
        return marks.ids(marks.read_all(self.target))

    def _check(self, subject: SidecarHarness, page_size: int) -> None:
        free_to_use = set(range(page_size, subject.marks.num_slots))
        free_to_use -= {slot for node in subject.describe_nodes() for slot in node.slots}
        for slots in (self.source, self.target):
            row = [first // page_size * page_size + at for first in slots[::page_size] for at in range(page_size)]
            is_a_row = row[: len(self.tokens)] == slots and len(set(slots)) == len(self.tokens) > 0
            if not is_a_row or not free_to_use.issuperset(slots):
                raise BadInputError("source and target must each be a row outside the tree, with a slot for each token")


class SidecarInvariants(TierInvariants):
    def check(self, operation: Operation, name: str | None, result: Value, before: State, after: State) -> None:
        if isinstance(operation, Retract) and result is not None:
            expect(rules.SIDES_TRAVEL, "the ids after the restore", operation.tokens, result)
        super().check(operation, name, result, before, after)


class SidecarComponent(TieredComponent):
    def trace_level(self, number: int) -> Level:
        """The cases that were recorded run at the lower levels themselves."""
        return "deep" if number else "standard"

    def invariants(self, config: Any) -> Invariants:
        return SidecarInvariants(config)

    def blame(self, config: Any, operation: Operation, observation: str, index: tuple[int, ...]) -> Rule:
        if observation.startswith("device_") and not observation.startswith(f"device_{KV}_"):
            return rules.SIDES_TRAVEL
        if observation.startswith("storage_"):
            return rules.SIDES_STORED
        return super().blame(config, operation, observation, index)


SIDECARS = SidecarComponent([*op.ALL, Retract], SidecarHarness, SidecarTieredConfig)
