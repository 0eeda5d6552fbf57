"""The request table as the engine sees it."""

from typing import Any

import torch

from kvconform.conformance.pools import rules
from kvconform.conformance.pools.req_to_token import operations as op
from kvconform.conformance.pools.req_to_token.invariants import TableInvariants
from kvconform.contract import Backend, ReqToTokenConfig
from kvconform.contract.rules import Rule
from kvconform.engine.component import Component, Invariants, Operation, State
from kvconform.engine.errors import BadInputError
from kvconform.engine.tensors import pattern
from kvconform.engine.values import Data, Indices

MAX_ROWS = 1 << 16
MAX_CELLS = 1 << 26


class TableComponent(Component):
    def check_size(self, config: Any) -> None:
        if config.size > MAX_ROWS or (config.size + 1) * config.max_context_len > MAX_CELLS:
            raise BadInputError(f"the table is past the limit of {MAX_ROWS} rows or {MAX_CELLS} cells")

    def fill(self, subject: Any, config: Any, seed: int) -> None:
        shape = (config.size + 1, config.max_context_len)
        subject.req_to_token.copy_(pattern(f"{seed} req_to_token", torch.int32, shape))

    def observe(self, subject: Any, config: Any, backend: Backend) -> State:
        return {
            "available_size": subject.available_size(),
            "free_slots": list(subject.free_slots),
            "req_generation": Indices(subject.req_generation.to("cpu", copy=True), "row {}".format),
            "req_to_token": Data(subject.req_to_token.to("cpu", copy=True), "row {}, position {}".format),
        }

    def invariants(self, config: Any) -> Invariants:
        return TableInvariants(config.size)

    def blame(self, config: Any, operation: Operation, observation: str, index: tuple[int, ...]) -> Rule:
        return rules.TABLE_CELLS if observation == "req_to_token" else operation.rule


TABLE = TableComponent(ReqToTokenConfig, op.ALL)
