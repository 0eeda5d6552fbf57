"""The SWA pool as the engine sees it, and its invariants."""

from typing import Any

from kvconform.conformance.pools import mapping, rules
from kvconform.conformance.pools import operations as pool_op
from kvconform.conformance.pools.components import MHA
from kvconform.conformance.pools.expectation import Expectation, FieldInvariants, Rows, one_layer
from kvconform.conformance.pools.fields import FieldComponent, Fields
from kvconform.conformance.pools.swa import operations as op
from kvconform.contract.pools.swa import SwaPoolConfig
from kvconform.engine.component import Invariants, Operation, State
from kvconform.engine.errors import expect
from kvconform.engine.values import Value


class SwaPoolInvariants(FieldInvariants):
    def __init__(self, config: SwaPoolConfig) -> None:
        super().__init__()
        self._config = config
        self._backups: dict[tuple[str | None, str], tuple[Rows, Rows, list[int]]] = {}

    def _layer(self, layer_id: int) -> tuple[str, slice]:
        if layer_id in self._config.swa_attention_layer_ids:
            return "swa", one_layer(self._config.swa_attention_layer_ids.index(layer_id))
        return "full", one_layer(self._config.full_attention_layer_ids.index(layer_id))

    def predict(self, operation: Operation, name: str | None, result: Value, due: Expectation) -> None:
        if isinstance(operation, op.Translate):
            expect(rules.TRANSLATE, "result", self.mapped(operation.loc), result.tensor.tolist())
        for part in "kv":
            full, window = f"full_{part}", f"swa_{part}"
            match operation:
                case op.SetKv(layer_id, loc, k, v, k_scale, v_scale, swa_loc):
                    side, layer = self._layer(layer_id)
                    given, scale = (k, k_scale) if part == "k" else (v, v_scale)
                    slots = swa_loc if side == "swa" and swa_loc is not None else loc
                    due.write(f"{side}_{part}", slots, Rows.cast(given, self._config.dtype, scale), layer)
                case op.Read(layer_id, loc):
                    side, layer = self._layer(layer_id)
                    due.read(f"{side}_{part}", loc, layer).check(rules.READ, "result", result[part])
                case op.MoveSlots(targets, sources):
                    due.write(full, targets, due.read(full, sources))
                    due.write(window, self.mapped(targets), due.read(window, self.mapped(sources)))
                case pool_op.Backup(indices):
                    peers = self.mapped(indices)
                    self._backups[name, part] = due.read(full, indices), due.read(window, peers), peers
                case op.Restore(backup, indices):
                    full_rows, window_rows, peers = self._backups[backup, part]
                    due.write(full, indices, full_rows)
                    both = [now if then else 0 for then, now in zip(peers, self.mapped(indices), strict=True)]
                    due.write(window, both, window_rows)


class SwaPoolComponent(FieldComponent):
    def check_size(self, config: Any) -> None:
        for part in config.parts():
            MHA.check_size(part)

    def fields(self, subject: Any, config: Any) -> Fields:
        return op.fields(subject, config)

    def facts(self, subject: Any, config: Any) -> State:
        facts = {name: getattr(subject, name) for name in ("size", "size_swa", "page_size", "layer_num")}
        return facts | {"mapping": mapping.observe(subject.full_to_swa_index_mapping)}

    def invariants(self, config: Any) -> Invariants:
        return SwaPoolInvariants(config)


SWA_POOL = SwaPoolComponent(SwaPoolConfig, op.ALL)
