"""Each state slot has one owner, slots are conserved, and a state changes only when it is a call's target."""

from collections import defaultdict
from dataclasses import replace

from kvconform.conformance.allocators.mamba import SlotInvariants
from kvconform.conformance.pools import rules
from kvconform.conformance.pools.hybrid_table import operations as op
from kvconform.conformance.pools.req_to_token import operations as table
from kvconform.conformance.pools.req_to_token.invariants import TableInvariants
from kvconform.contract.pools.hybrid_table import HybridReqToTokenConfig
from kvconform.engine.component import Operation, State
from kvconform.engine.errors import BrokenRuleError, expect
from kvconform.engine.values import Value, difference, within


class HybridInvariants:
    """A request's slots are read from the maps of its row."""

    def __init__(self, config: HybridReqToTokenConfig) -> None:
        self._config = config
        self._rows = TableInvariants(config.size)
        self._slots = SlotInvariants(config.mamba_size, "mamba_available_size")
        self._num_tracks = 2 if config.enable_overlap_schedule and not config.enable_mamba_extra_buffer_lazy else 1
        self._row_of: dict[str | None, int] = {}
        self._held: defaultdict[str | None, list[int]] = defaultdict(list)  # A state slot, then tracking places.

    def check(self, operation: Operation, name: str | None, result: Value, before: State, after: State) -> None:
        self._rows.check(operation, name, result, before, after)
        match operation:
            case table.NewRequest():
                self._held.pop(name, None)
                self._row_of.pop(name, None)
            case table.Alloc(requests):
                self._admit(requests, result, before, after)
            case table.Free(request):
                del self._row_of[request]
            case op.FreeStates(request, keep):
                freed = [slot for place, slot in enumerate(self._held.pop(request), -1) if place < 0 or place != keep]
                self._slots.ledger.give_back(freed, hold=False)
            case op.SetTrack(request, place, slot):
                self._held[request][1 + place] = slot
                self._check_maps(request, after)
            case op.Donate(request, slot):
                held, place = self._held[request], self._num_tracks
                expect(rules.MAMBA_TRACKING, "result", [held[place]], result.tensor.tolist())
                held[place] = slot
                self._check_maps(request, after)
            case op.ReadRequest(request):
                seen = [] if result["mamba_slot"] is None else [result["mamba_slot"], *(result["tracks"] or [])]
                expect(rules.MAMBA_REQUEST, f"slots of {request}", self._held[request], seen)
        self._slots.check(operation, name, result, before, after)
        _check_states(operation, before, after)

    def _admit(self, requests: list[str], rows: list[int] | None, before: State, after: State) -> None:
        new = [request for request in requests if not self._held[request]]
        need_sizes = [1, self._num_tracks] if self._config.enable_mamba_extra_buffer else [1]
        num_rows = len(set(requests) - self._row_of.keys())
        need_sizes, in_one_call = need_sizes * len(new), self._config.track_rule == "one_call"
        need_sizes = [sum(need_sizes)] if in_one_call else need_sizes
        fits = num_rows <= before["available_size"] and self._slots.fits(need_sizes)
        expect(rules.MAMBA_ADMIT, "refused", not fits, rows is None)
        if rows is None:
            used = ("req_generation", "free_slots") * in_one_call  # The batch had its rows for a moment.
            if found := difference({**before, **{name: after[name] for name in used if name in after}}, after):
                raise BrokenRuleError(rules.MAMBA_ADMIT, found)
            return
        self._row_of.update(zip(requests, rows, strict=True))
        taken = []
        for request in new:
            self._held[request] = state, *tracks = self._mapped(request, after)
            taken += [[state], [slot for slot in tracks if slot != -1]]
        for slots in [[slot for each in taken for slot in each]] if in_one_call else taken:
            self._slots.take(slots)
        for request in requests:
            self._check_maps(request, after)

    def _mapped(self, request: str, state: State) -> list[int]:
        row = self._row_of[request]
        tracks = state["track_slots"].tensor[row].tolist() if "track_slots" in state else []
        return [int(state["mamba_slots"].tensor[row]), *tracks]

    def _check_maps(self, request: str, state: State) -> None:
        expect(rules.MAMBA_MAPS, f"slots in the row of {request}", self._held[request], self._mapped(request, state))


def _check_states(operation: Operation, before: State, after: State) -> None:
    for name in (name for name in after if name.startswith(("conv", "temporal"))):
        due, places = before[name].tensor.clone(), before[name].places
        if isinstance(operation, op.ClearStates):
            due[:, places(operation.indices)] = 0
        elif isinstance(operation, op.CopyStates):
            due[:, places(operation.dst)] = due[:, places(operation.src)]
        if found := difference(replace(after[name], tensor=due), after[name]):
            raise BrokenRuleError(rules.MAMBA_STATES, within(name, found))
