"""The lifecycle as the engine sees it."""

from typing import Any

from kvconform.conformance.caches.observations import check_pool_sizes, observe_sizes, observe_tree
from kvconform.conformance.lifecycle import operations as op
from kvconform.conformance.lifecycle import rules
from kvconform.conformance.lifecycle.invariants import LifecycleInvariants
from kvconform.conformance.lifecycle.prefix_kv import WINDOW
from kvconform.conformance.lifecycle.server import Server
from kvconform.conformance.lifecycle.states import rules as state_rules
from kvconform.contract import Backend
from kvconform.contract.caches.requests import Req
from kvconform.contract.lifecycle import LifecycleConfig
from kvconform.contract.rules import Rule
from kvconform.engine.component import Component, Invariants, Operation, State
from kvconform.engine.errors import BadInputError
from kvconform.engine.scenario import Level
from kvconform.engine.values import Value

MAX_CELLS = 1 << 24


def observe_lengths(server: Server) -> dict[str, Value]:
    """The observations that read no row and no node, which is all that a scheduler needs."""
    config = server.config
    state = observe_sizes(server.cache, config)
    if config.mamba_size is not None:
        state["mamba_available_size"] = server.table.mamba_allocator.available_size()
    with_row = {name: req for name, req in server.live.items() if req.kv.req_pool_idx is not None}
    return state | {"requests": {name: _lengths(req, config) for name, req in with_row.items()}}


def _lengths(req: Req, config: LifecycleConfig) -> dict[str, int | None]:
    kv = req.kv
    lengths = {
        "row": kv.req_pool_idx,
        "protected": kv.cache_protected_len,
        "committed": kv.kv_committed_len,
        "allocated": kv.kv_allocated_len,
    }
    if config.size_swa is not None:
        lengths["swa_evicted"] = kv.swa_evicted_seqlen
    if config.mamba_size is not None:
        lengths["mamba_slot"] = None if kv.mamba_pool_idx is None else int(kv.mamba_pool_idx)
    return lengths


def _holdings(req: Req, server: Server) -> dict[str, Value]:
    row, kv = server.row(req), req.kv
    held = {"protected": kv.cache_protected_len, "slots": row.tolist()}
    if WINDOW in server.sides:
        held["swa_slots"] = server.store.places(WINDOW, row).tolist()
    if server.config.mamba_size is not None:
        tensors = [each for each in (kv.mamba_pool_idx, kv.mamba_ping_pong_track_buffer) if each is not None]
        held["states"] = [slot for each in tensors for slot in each.reshape(-1).tolist() if slot >= 0]
    return held


def _tracking(server: Server) -> dict[str, Value]:
    """Each request's tracking slots, and the depth and the place of its latest state with the place of its next."""
    slots, marks = {}, {}
    for name, req in server.live.items():
        if (kv := req.kv).mamba_ping_pong_track_buffer is not None:
            slots[name] = kv.mamba_ping_pong_track_buffer.tolist()
            marks[name] = {
                "seqlen": kv.mamba_last_track_seqlen,
                "last": kv.mamba_last_track_idx,
                "next": kv.mamba_next_track_idx,
            }
    return {"tracking_slots": slots, "tracking": marks}


class LifecycleComponent(Component):
    shows_free_order = True

    def check_size(self, config: Any) -> None:
        check_pool_sizes(config)
        if config.max_requests * config.max_context_len > MAX_CELLS:
            raise BadInputError(f"the request table is past the limit of {MAX_CELLS} cells")

    def build(self, backend: Backend, config: Any) -> Server:
        return Server(backend, config)

    def fill(self, subject: Any, config: Any, seed: int) -> None:
        """No mark is zero, so a missing write shows without a pattern."""

    def observe(self, subject: Server, config: Any, backend: Backend) -> State:
        tree = observe_tree(subject.cache, config.prefix_cache())
        state: dict[str, Value] = {}
        if config.mamba_size is not None:  # These come first, so that a failure names the cause.
            state["depths_of_wrong_states"] = subject.wrong_states(tree)
        if subject.tracks:
            state |= _tracking(subject)
        state |= observe_lengths(subject) | {"tree": tree}
        state["free_rows"] = subject.table.available_size()
        state["rows"] = {name: _holdings(req, subject) for name, req in subject.live.items()}
        state["misread"] = subject.misread(dict.fromkeys(subject.live, 0))
        if config.unified:
            tables = subject.allocator.full_v2p_page_table, subject.allocator.swa_v2p_page_table
            state["bound_pages"] = [int((table > 0).sum()) for table in tables]
        return state

    def trace_level(self, number: int) -> Level:
        """A trace takes seconds in Triton's interpreter. These have a window, no tree, speculation, and states."""
        return "standard" if number in (1, 2, 3, 6) else "deep"

    def invariants(self, config: Any) -> Invariants:
        return LifecycleInvariants(config)

    def blame(self, config: Any, operation: Operation, observation: str, index: tuple[int, ...]) -> Rule:
        if rule := state_rules.blamed(config, operation.op, observation):
            return rule
        return rules.READS_BACK if observation == "misread" and operation.rule != rules.RETRACTION else operation.rule


LIFECYCLE = LifecycleComponent(LifecycleConfig, op.ALL)
