"""Speculative decoding's index functions as the engine sees them."""

from typing import Any

import torch

from kvconform.conformance.lifecycle.speculative import operations as op
from kvconform.conformance.lifecycle.speculative import rules
from kvconform.conformance.lifecycle.speculative.invariants import SpeculativeInvariants
from kvconform.conformance.lifecycle.speculative.stage import Stage
from kvconform.contract import Backend
from kvconform.contract.lifecycle.speculative import SpeculativeConfig
from kvconform.contract.rules import Rule
from kvconform.engine.component import Component, Invariants, Operation, State
from kvconform.engine.errors import BadInputError
from kvconform.engine.tensors import pattern
from kvconform.engine.values import Data

MAX_CELLS = 1 << 26


class SpeculativeComponent(Component):
    def check_size(self, config: Any) -> None:
        if (config.max_requests + 2) * config.max_context_len > MAX_CELLS:
            raise BadInputError(f"the request table is past the limit of {MAX_CELLS} cells")

    def build(self, backend: Backend, config: Any) -> Stage:
        return Stage(backend.create(config), config, backend.device)

    def fill(self, subject: Stage, config: Any, seed: int) -> None:
        """Each cell gets some slot of the pool, as if an earlier request had left it."""
        cells = pattern(f"{seed} req_to_token", torch.int32, tuple(subject.cells.shape))
        subject.cells.copy_(cells % config.size + config.page_size)

    def observe(self, subject: Stage, config: Any, backend: Backend) -> State:
        return {
            "req_to_token": Data(subject.cells.to("cpu", copy=True), "row {}, position {}".format),
            "kv": {str(slot): token for slot, token in subject.pool.tokens.items()},
        }

    def invariants(self, config: Any) -> Invariants:
        return SpeculativeInvariants(config.page_size)

    def blame(self, config: Any, operation: Operation, observation: str, index: tuple[int, ...]) -> Rule:
        return rules.RESERVE if observation == "req_to_token" else operation.rule


SPECULATIVE = SpeculativeComponent(SpeculativeConfig, op.ALL)
