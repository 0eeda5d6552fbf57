"""The hybrid table as the engine sees it."""

import math
from functools import partial
from typing import Any

from torch import Tensor

from kvconform.conformance.pools import rules
from kvconform.conformance.pools.fields import OBSERVED_SLOTS, Content
from kvconform.conformance.pools.hybrid_table import operations as op
from kvconform.conformance.pools.hybrid_table.invariants import HybridInvariants
from kvconform.conformance.pools.req_to_token.components import TableComponent
from kvconform.contract import Backend
from kvconform.contract.pools.hybrid_table import HybridReqToTokenConfig
from kvconform.contract.rules import Rule
from kvconform.engine.component import Invariants, Operation, State
from kvconform.engine.errors import BadInputError
from kvconform.engine.tensors import pattern
from kvconform.engine.values import Data, Indices

MAX_STATE_SLOTS = 1 << 17
MAX_STATE_ELEMENTS = 1 << 24
MAX_CONVOLUTIONS = 16


class HybridComponent(TableComponent):
    shows_free_order = True

    def check_size(self, config: Any) -> None:
        super().check_size(config)
        if config.mamba_size > MAX_STATE_SLOTS or len(config.conv_shapes) > MAX_CONVOLUTIONS:
            raise BadInputError(
                f"the table is past the limit of {MAX_STATE_SLOTS} states or {MAX_CONVOLUTIONS} convolutions"
            )
        one = sum(math.prod(size or 1 for size in shape) for shape in (*config.conv_shapes, config.temporal_shape))
        if one * len(config.mamba_layer_ids) * (config.mamba_size + 1) > MAX_STATE_ELEMENTS:
            raise BadInputError(f"the states are past the limit of {MAX_STATE_ELEMENTS} elements")

    def fill(self, subject: Any, config: Any, seed: int) -> None:
        super().fill(subject, config, seed)
        for name, tensor in _observed_states(subject, config).items():
            tensor.copy_(pattern(f"{seed} {name}", tensor.dtype, tuple(tensor.shape)))

    def observe(self, subject: Any, config: Any, backend: Backend) -> State:
        state = {
            **super().observe(subject, config, backend),
            "mamba_available_size": subject.mamba_allocator.available_size(),
            "mamba_slots": Indices(subject.req_index_to_mamba_index_mapping.to("cpu", copy=True), "row {}".format),
        }
        if config.enable_mamba_extra_buffer:
            tracks = subject.req_index_to_mamba_ping_pong_track_buffer_mapping.to("cpu", copy=True)
            state["track_slots"] = Data(tracks, "row {}, place {}".format)
        for name, tensor in _observed_states(subject, config).items():
            first = config.mamba_size + 1 - tensor.shape[1]
            state[name] = Content(tensor.to("cpu", copy=True), partial(_place_in_state, first), first)
        return state

    def invariants(self, config: Any) -> Invariants:
        return HybridInvariants(config)

    def blame(self, config: Any, operation: Operation, observation: str, index: tuple[int, ...]) -> Rule:
        if observation.startswith(("conv", "temporal")):
            return rules.MAMBA_STATES
        if observation in ("mamba_slots", "track_slots"):
            return rules.MAMBA_MAPS
        return super().blame(config, operation, observation, index)


def _observed_states(subject: Any, config: Any) -> dict[str, Tensor]:
    """Of a pool that is past the limit for a trace, only the last slots are observed."""
    first = max(config.mamba_size - OBSERVED_SLOTS, 0) if config.mamba_size > MAX_STATE_SLOTS else 0
    return {name: tensor[:, first:] for name, tensor in op.named(subject.mamba_pool.mamba_cache).items()}


def _place_in_state(first_slot: int, layer: int, at: int, *element: int) -> str:
    return f"Mamba layer {layer}, slot {first_slot + at}, element {list(element)}"


HYBRID = HybridComponent(HybridReqToTokenConfig, op.TABLE)
