"""A transfer as the engine sees it."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch

from kvconform.conformance.lifecycle.transfer import operations as op
from kvconform.conformance.lifecycle.transfer import rules
from kvconform.conformance.lifecycle.transfer.invariants import TransferInvariants
from kvconform.conformance.lifecycle.transfer.memory import SIDE_NAMES, Side, sides
from kvconform.conformance.lifecycle.transfer.servers import Servers
from kvconform.contract import Backend
from kvconform.contract.lifecycle.transfer import ROLES, Role, TransferConfig
from kvconform.contract.rules import Rule
from kvconform.engine.component import Component, Invariants, Operation, State
from kvconform.engine.errors import BadInputError
from kvconform.engine.tensors import pattern
from kvconform.engine.values import Data, Value

MAX_BYTES = 1 << 25
MAX_CELLS = 1 << 22


def _num_bytes(config: TransferConfig) -> int:
    return max(side.start + side.num_slots * side.width for side in sides(config))


def _place(layout: list[Side], at: int) -> str:
    number = len(layout) - 1 if layout[-1].start and at >= layout[-1].start else 0
    slot, byte = divmod(at - layout[number].start, layout[number].width)
    return f"{SIDE_NAMES[number]} buffers, physical slot {slot}, byte {byte}"


def _observe_end(servers: Servers, role: Role) -> dict[str, Value]:
    allocator, memory = servers.allocators[role], servers.memory[role]
    reqs = {name: each.at[role] for name, each in servers.requests.items() if each.at[role].kv.req_pool_idx is not None}
    rows = {name: servers.row(role, req) for name, req in reqs.items()}
    sizes = ["available_size"] if servers.config.size_swa is None else ["full_available_size", "swa_available_size"]
    return {
        "rows": {name: row.tolist() for name, row in rows.items()},
        "places": {name: servers.places(role, row) for name, row in rows.items()},
        "available": [int(getattr(allocator, name)()) for name in sizes],
        "free_rows": servers.ends[role].req_to_token_pool.available_size(),
        "memory": Data(memory.load(), partial(_place, memory.sides)),
    }


class TransferComponent(Component):
    shows_free_order = True

    def check_size(self, config: Any) -> None:
        cells = (config.max_requests + config.pre_alloc_size) * config.max_context_len
        if _num_bytes(config) > MAX_BYTES or cells > MAX_CELLS:
            raise BadInputError(f"an end is past the limit of {MAX_BYTES} bytes of KV or {MAX_CELLS} cells")

    def build(self, backend: Backend, config: Any) -> Servers:
        return Servers(backend, config)

    def fill(self, subject: Servers, config: Any, seed: int) -> None:
        for role, memory in subject.memory.items():
            memory.store(pattern(f"{seed} {role}", torch.uint8, (_num_bytes(config),)))

    def observe(self, subject: Servers, config: Any, backend: Backend) -> State:
        state = {f"{role}_{name}": value for role in ROLES for name, value in _observe_end(subject, role).items()}
        held = {name: subject.requests[name].at["decode"].kv for name in state["decode_rows"]}
        state["decode_requests"] = {
            name: {
                "row": kv.req_pool_idx,
                "committed": kv.kv_committed_len,
                "allocated": kv.kv_allocated_len,
                "swa_evicted": kv.swa_evicted_seqlen,
            }
            for name, kv in held.items()
        }
        state["start_send_idx"] = {name: each.at["prefill"].start_send_idx for name, each in subject.requests.items()}
        return state | {"progress": {name: dict(vars(each.progress)) for name, each in subject.requests.items()}}

    def invariants(self, config: Any) -> Invariants:
        return TransferInvariants(config)

    def blame(self, config: Any, operation: Operation, observation: str, index: tuple[int, ...]) -> Rule:
        if isinstance(operation, op.Copy) and observation.endswith("_memory"):
            return rules.READS_BACK if observation == "decode_memory" else rules.NOTHING_ELSE
        if isinstance(operation, op.PreAlloc) and observation == "decode_places" and config.kv == "swa":
            return rules.TAIL
        return rules.CHUNKS if observation == "start_send_idx" and isinstance(operation, op.Send) else operation.rule

    def rules_of(self, config: Any, operation: Operation) -> Iterable[Rule]:
        return [rules.IN_BOUNDS] if isinstance(operation, op.Copy) else []


TRANSFER = TransferComponent(TransferConfig, op.ALL)
