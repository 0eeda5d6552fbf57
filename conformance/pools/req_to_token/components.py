"""The request table as the engine sees it."""

from typing import Any

import torch

from kvconform.conformance.pools import rules
from kvconform.conformance.pools.fields import Content
from kvconform.conformance.pools.req_to_token import operations as op
from kvconform.conformance.pools.req_to_token.invariants import TableInvariants
from kvconform.contract import Backend, ReqToTokenConfig
from kvconform.contract.rules import Rule
from kvconform.engine.component import Component, Invariants, Operation, State
from kvconform.engine.errors import BadInputError
from kvconform.engine.tensors import pattern
from kvconform.engine.values import Indices, Value

MAX_ROWS = 1 << 16
MAX_CELLS = 1 << 26
OBSERVED_ROWS = 9


def _first_row(config: Any) -> int:
    """A table past the limit for a trace is too large to copy at each step, so only its last rows are observed."""
    return int(max(config.size + 1 - OBSERVED_ROWS, 0)) if (config.size + 1) * config.max_context_len > MAX_CELLS else 0


class TableComponent(Component):
    def check_size(self, config: Any) -> None:
        if config.size > MAX_ROWS or (config.size + 1) * config.max_context_len > MAX_CELLS:
            raise BadInputError(f"the table is past the limit of {MAX_ROWS} rows or {MAX_CELLS} cells")

    def fill(self, subject: Any, config: Any, seed: int) -> None:
        shape = (config.size + 1 - _first_row(config), config.max_context_len)
        subject.req_to_token[_first_row(config) :].copy_(pattern(f"{seed} req_to_token", torch.int32, shape))

    def observe(self, subject: Any, config: Any, backend: Backend) -> State:
        first = _first_row(config)
        cells = subject.req_to_token[first:].to("cpu", copy=True)
        state: dict[str, Value] = {
            "available_size": subject.available_size(),
            "free_slots": list(subject.free_slots),
            "req_to_token": Content(cells, lambda row, position: f"row {first + row}, position {position}", first),
        }
        if "req_generation" not in backend.unobserved:
            state["req_generation"] = Indices(subject.req_generation.to("cpu", copy=True), "row {}".format)
        return state

    def invariants(self, config: Any) -> Invariants:
        return TableInvariants(config.size)

    def blame(self, config: Any, operation: Operation, observation: str, index: tuple[int, ...]) -> Rule:
        return rules.TABLE_CELLS if observation == "req_to_token" else operation.rule


TABLE = TableComponent(ReqToTokenConfig, op.ALL)
