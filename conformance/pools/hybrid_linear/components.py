"""The hybrid pool as the engine sees it, and its invariants."""

from typing import Any

from kvconform.conformance.pools.components import MHA
from kvconform.conformance.pools.expectation import Expectation, FieldInvariants, Rows, one_layer
from kvconform.conformance.pools.fields import FieldComponent, Fields
from kvconform.conformance.pools.hybrid_linear import operations as op
from kvconform.conformance.pools.hybrid_table.components import HYBRID
from kvconform.contract.pools.hybrid_linear import HybridLinearConfig
from kvconform.engine.component import Invariants, Operation, State
from kvconform.engine.values import Value


class HybridLinearInvariants(FieldInvariants):
    def __init__(self, config: HybridLinearConfig) -> None:
        super().__init__()
        self._config = config
        self._kv = ("nope", "rope") if config.use_mla else ("k", "v")
        self._states: list[str] = []
        self._backups: dict[str | None, dict[str, Rows]] = {}

    def check(self, operation: Operation, name: str | None, result: Value, before: State, after: State) -> None:
        self._states = [field for field in before if field.startswith(("conv", "temporal"))]
        super().check(operation, name, result, before, after)

    def predict(self, operation: Operation, name: str | None, result: Value, due: Expectation) -> None:
        config = self._config
        match operation:
            case op.SetKv(layer_id, loc) | op.SetParts(layer_id, loc):
                for field, rows in zip(self._kv, self._written(operation), strict=True):
                    due.write(field, loc, rows, one_layer(config.full_attention_layer_ids.index(layer_id)))
            case op.GetParts(layer_id, loc, None) | op.Read(layer_id, loc) if result.keys() == set(self._kv):
                for field in self._kv:
                    rows = due.read(field, loc, one_layer(config.full_attention_layer_ids.index(layer_id)))
                    rows.check(operation.rule, "result", result[field])
            case op.MoveSlots(targets, sources):
                for field in self._kv:
                    due.write(field, targets, due.read(field, sources))
            case op.Backup():
                self._backups[name] = {field: due.read(field, slots) for field, slots in self._slots(operation).items()}
            case op.Restore(backup):
                for field, slots in self._slots(operation).items():
                    if field in self._backups[backup]:
                        due.write(field, slots, self._backups[backup][field])

    def _written(self, write: op.SetKv | op.SetParts) -> list[Rows]:
        dtype, rank = self._config.dtype, self._config.kv_lora_rank
        if isinstance(write, op.SetParts):
            return [Rows.cast(write.cache_k_nope, dtype), Rows.cast(write.cache_k_rope, dtype)]
        if self._config.use_mla or write.cache_v is None:
            return [Rows.cast(write.cache_k, dtype).take((..., part)) for part in (slice(rank), slice(rank, None))]
        return [Rows.cast(write.cache_k, dtype, write.k_scale), Rows.cast(write.cache_v, dtype, write.v_scale)]

    def _slots(self, copy: op.Backup | op.Restore) -> dict[str, list[int]]:
        states = [] if copy.mamba_indices is None else self._states
        return dict.fromkeys(self._kv, copy.indices) | dict.fromkeys(states, op.state_slots(copy.mamba_indices))


class HybridLinearComponent(FieldComponent):
    def check_size(self, config: Any) -> None:
        MHA.check_size(config.full())
        HYBRID.check_size(config.table())

    def fields(self, subject: Any, config: Any) -> Fields:
        return op.kv_fields(subject, config) | op.state_fields(subject, config)

    def facts(self, subject: Any, config: Any) -> State:
        return {name: getattr(subject, name) for name in ("size", "page_size", "start_layer", "use_mla")}

    def invariants(self, config: Any) -> Invariants:
        return HybridLinearInvariants(config)


HYBRID_LINEAR = HybridLinearComponent(HybridLinearConfig, op.ALL)
