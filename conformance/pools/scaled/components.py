"""The block-scaled pools as the engine sees them."""

from typing import Any

from kvconform.conformance.pools import operations as pool_op
from kvconform.conformance.pools import queries
from kvconform.conformance.pools import rules as pool_rules
from kvconform.conformance.pools.components import MAX_LAYERS
from kvconform.conformance.pools.fields import FieldComponent, Fields
from kvconform.conformance.pools.scaled import layout, rules
from kvconform.conformance.pools.scaled import operations as op
from kvconform.conformance.pools.scaled.invariants import ScaledInvariants, rule_of
from kvconform.contract.pools.scaled import ScaledMhaConfig, ScaledMlaConfig
from kvconform.contract.rules import Rule
from kvconform.engine.component import Invariants, Operation, State
from kvconform.engine.errors import BadInputError
from kvconform.engine.scenario import Level
from kvconform.engine.tensors import MAX_TENSOR_BYTES

_FACTS = ("size", "page_size", "layer_num", "start_layer", "end_layer")
_MAX_BYTES = MAX_TENSOR_BYTES // 16
"""The reference dequantizes a whole layer in float64, which takes 16 bytes for each of its value bytes."""


class ScaledComponent(FieldComponent):
    def check_size(self, config: Any) -> None:
        if config.layer_num > MAX_LAYERS:
            raise BadInputError(f"layer_num {config.layer_num} is past the limit of {MAX_LAYERS}")
        limit = min(_MAX_BYTES * config.layer_num, MAX_TENSOR_BYTES) if layout.dequantizes(config) else MAX_TENSOR_BYTES
        if (size := layout.num_bytes(config)) > limit:
            raise BadInputError(f"a pool of {size} bytes is past the limit of {limit}")

    def fields(self, subject: Any, config: Any) -> Fields:
        return layout.fields(subject, config)

    def facts(self, subject: Any, config: Any) -> State:
        return {name: getattr(subject, name) for name in _FACTS}

    def invariants(self, config: Any) -> Invariants:
        return ScaledInvariants(config)

    def trace_level(self, number: int) -> Level:
        """The traces repeat generated cases, so one is enough at the standard level."""
        return "deep" if number else "standard"

    def blame(self, config: Any, operation: Operation, observation: str, index: tuple[int, ...]) -> Rule:
        if observation in _FACTS:
            return pool_rules.SIZES
        if observation not in layout.byte_shapes(config):
            return super().blame(config, operation, observation, index)
        if index and layout.num_bytes(config) <= MAX_TENSOR_BYTES:  # A larger pool is not observed from slot 1 on.
            layer_id, slot = config.start_layer + index[0], index[1] + 1
            is_target = any(slot in getattr(operation, name) for name in operation.target_fields)
            if not is_target or layer_id != getattr(operation, "layer_id", layer_id):
                stray = rules.LAYOUT if observation.endswith("_scale") else pool_rules.STRAY_WRITE
                return pool_rules.MINUS_ONE if operation.pads_with(-1) else stray
        return rule_of(operation, config, observation)

    def rules_of(self, config: Any, operation: Operation) -> list[Rule]:
        return [*super().rules_of(config, operation), rules.LAYOUT, pool_rules.STRAY_WRITE]


_COMMON: list[type[Operation]] = [
    *(op.Read, op.ReadKeys, op.ReadBytes, pool_op.MoveSlots, pool_op.Backup, pool_op.Restore),
    *(op.SizeBytes, op.Infos, op.ScaleInfos, queries.LayerWaits),
]
MHA = ScaledComponent(ScaledMhaConfig, [op.SetKv, op.SetQuantized, op.ReadScales, *_COMMON])
MLA = ScaledComponent(ScaledMlaConfig, [op.SetRow, op.SetParts, op.GetParts, *_COMMON])
