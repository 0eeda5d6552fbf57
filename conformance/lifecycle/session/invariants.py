"""What holds for any stack with sessions, worked out from the calls and the observations alone.

The observations list parked rows among the requests, so the lifecycle's invariants cover their pages and content.
"""

from dataclasses import dataclass, field

from kvconform.conformance.lifecycle import operations as lifecycle
from kvconform.conformance.lifecycle.invariants import LifecycleInvariants
from kvconform.conformance.lifecycle.session import operations as op
from kvconform.conformance.lifecycle.session import rules
from kvconform.conformance.lifecycle.session.server import row_name
from kvconform.contract.lifecycle.session import SessionConfig
from kvconform.engine.component import Operation, State
from kvconform.engine.errors import expect
from kvconform.engine.values import Value


@dataclass
class _Client:
    """What the client of one session has said and heard."""

    history: list[int] = field(default_factory=list)
    has_left: bool = False


class SessionInvariants(LifecycleInvariants):
    _config: SessionConfig

    def __init__(self, config: SessionConfig) -> None:
        super().__init__(config)
        self._clients: dict[str, _Client] = {}
        self._prompts: dict[str, list[int]] = {}
        self._outputs: dict[str, list[int]] = {}
        """These two are by the turn's name."""

    def check(self, operation: Operation, name: str | None, result: Value, before: State, after: State) -> None:
        self._follow_sessions(operation, name, result, {turn["session"] for turn in before["turns"].values()})
        expect(operation.rule, "sessions", list(self._clients), after["sessions"])
        self._follow_outputs(operation, result)
        parked = _parked(before)
        if isinstance(operation, lifecycle.OnRequest) and (turn := before["turns"].get(operation.req)):
            self._check_turn(operation, turn, before, after)
            if isinstance(operation, op.Admit | op.Finish | op.Retract | op.Abort):
                parked.pop(turn["session"], None)
        for session, slots in parked.items():
            due = slots if session in self._clients else None
            expect(operation.rule, f"parked row of session {session}", due, _parked(after).get(session))
        super().check(operation, name, result, before, after)
        self._check_held(after)

    def _follow_sessions(self, operation: Operation, name: str | None, result: Value, busy: set[str]) -> None:
        clients = self._clients
        match operation:
            case op.Open(session):
                expect(rules.OPEN, "result", session not in clients, result)
                clients.setdefault(session, _Client())
            case op.Close(session) if session in busy:
                clients[session].has_left = True
            case op.Close(session):
                clients.pop(session, None)
            case op.Reap():
                self._clients = {key: each for key, each in clients.items() if key in busy or not each.has_left}
            case op.NewTurn(session, tokens):
                is_ready = session in clients and session not in busy and not clients[session].has_left
                expect(rules.TURN, "result", [*clients[session].history, *tokens] if is_ready else None, result)
                if is_ready and name is not None:
                    self._prompts[name], self._outputs[name] = result, []

    def _follow_outputs(self, operation: Operation, result: Value) -> None:
        if isinstance(operation, lifecycle.Extend | lifecycle.Decode | lifecycle.SpecDecode) and result is not None:
            for name, sampled in zip(operation.reqs, operation.sampled, strict=True):
                if name in self._outputs and sampled is not None:
                    self._outputs[name] += sampled if isinstance(sampled, list) else [sampled]

    def _check_turn(self, operation: lifecycle.OnRequest, turn: Value, before: State, after: State) -> None:
        """Says what becomes of the row that the turn or its session had."""
        name, session, rule = operation.req, turn["session"], operation.rule
        was_parked, is_parked = _parked(before).get(session), _parked(after).get(session)
        if isinstance(operation, op.Finish | op.Retract) and name in before["requests"]:
            tokens = self._prompts[name] + self._outputs[name][: getattr(operation, "finished_len", None)]
            end = len(tokens)
            if before["requests"][name].get("swa_evicted", 0) > end:
                end -= end % self._config.page_size
            if self._config.speculative and (tracked := after.get("tracking", {}).get(row_name(session))):
                end = min(end, tracked["seqlen"] or end)
            expect(rule, "parked row", before["rows"][name]["slots"][:end], is_parked)
            if isinstance(operation, op.Finish):
                self._clients[session].history = tokens
        elif isinstance(operation, op.Abort):
            expect(rule, "parked row", None if turn["retractions"] else was_parked, is_parked)
        elif isinstance(operation, op.Admit) and name in after["rows"]:
            expect(rule, "parked row", None, is_parked)
            slots = after["rows"][name]["slots"]
            expect(rule, "tokens of the turn that have slots", min(len(slots), turn["tokens"] - 1), len(slots))
            if name in after["requests"]:
                expect(rule, "resumed row", (was_parked or [])[: len(slots)], slots)

    def _check_held(self, state: State) -> None:
        page, rows = self._config.page_size, [state["rows"][row_name(each)] for each in _parked(state)]
        due = {"rows": len(rows), "states": sum(len(row.get("states", ())) for row in rows)}
        for size, side in (("tokens", "slots"), ("swa_tokens", "swa_slots")):
            own = [slot for row in rows for slot in row.get(side, [])[row["protected"] :: page]]
            due[size] = page * sum(slot >= page for slot in own)
        expect(rules.HELD, "held", {size: due[size] for size in state["held"]}, state["held"])


def _parked(state: State) -> dict[str, list[int]]:
    """Gives the slots of each parked row, by its session."""
    prefix = row_name("")
    return {name.removeprefix(prefix): row["slots"] for name, row in state["rows"].items() if name.startswith(prefix)}
