"""A stack with sessions as the engine sees it."""

from typing import Any

from kvconform.conformance.lifecycle.components import LifecycleComponent
from kvconform.conformance.lifecycle.server import num_tokens
from kvconform.conformance.lifecycle.session import operations as op
from kvconform.conformance.lifecycle.session import rules
from kvconform.conformance.lifecycle.session.invariants import SessionInvariants
from kvconform.conformance.lifecycle.session.server import SessionServer, row_name
from kvconform.contract import Backend
from kvconform.contract.lifecycle.session import SessionConfig
from kvconform.contract.rules import Rule
from kvconform.engine.component import Invariants, Operation, State
from kvconform.engine.scenario import Level


def _held(server: SessionServer) -> dict[str, int]:
    stack, config = server.lifecycle, server.config
    held = {"rows": stack.session_held_req_count(), "tokens": stack.session_held_tokens()}
    if config.size_swa is not None:
        held["swa_tokens"] = stack.session_held_swa_tokens()
    if config.mamba_size is not None:
        held["states"] = stack.session_held_mamba_slots()
    return held


class SessionComponent(LifecycleComponent):
    def build(self, backend: Backend, config: Any) -> SessionServer:
        return SessionServer(backend, config)

    def observe(self, subject: Any, config: Any, backend: Backend) -> State:
        """`turns` and `computed` are the clients' own notes, which moves and invariants go by."""
        with subject.with_parked_rows():
            state = dict(super().observe(subject, config, backend))
        computed = {name: n for name, n in subject.computed.items() if row_name(name) in state["requests"]}
        for name, length in computed.items():
            if config.speculative or length != state["requests"][row_name(name)]["committed"]:
                state["misread"].pop(f"{row_name(name)}, state", None)  # No turn may resume from that state.
        turns = {name: vars(each) | {"tokens": num_tokens(subject.turn(name))} for name, each in subject.turns.items()}
        sessions = subject.lifecycle.session_ids()
        return state | {"sessions": sessions, "held": _held(subject), "turns": turns, "computed": computed}

    def trace_level(self, number: int) -> Level:
        """A trace takes seconds in Triton's interpreter, and the stories make the same kinds of call."""
        return "deep"

    def invariants(self, config: Any) -> Invariants:
        return SessionInvariants(config)

    def blame(self, config: Any, operation: Operation, observation: str, index: tuple[int, ...]) -> Rule:
        hands_over = isinstance(operation, op.Admit | op.Finish | op.Retract)
        if hands_over and config.speculative and config.mamba_track_interval and observation in ("tracking", "misread"):
            return rules.STATE
        return rules.HELD if observation == "held" else super().blame(config, operation, observation, index)


SESSION = SessionComponent(SessionConfig, op.ALL)
