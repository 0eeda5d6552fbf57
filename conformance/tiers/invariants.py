"""What holds for a tiered cache whenever its background work happens to finish."""

from typing import Any

from kvconform.conformance.caches import operations as base
from kvconform.conformance.caches.invariants import CacheInvariants, pages_of
from kvconform.conformance.tiers import operations as op
from kvconform.conformance.tiers import rules
from kvconform.contract.tiers.configs import TieredConfig
from kvconform.engine.component import Operation, State
from kvconform.engine.errors import expect
from kvconform.engine.values import Value


def _host_slots(state: State, locked_only: bool = False) -> list[int]:
    nodes = [node for node in state["tree"] if node["host_locks"] or not locked_only]
    return [slot for node in nodes for slot in node["host_slots"] or []]


class DeviceInvariants(CacheInvariants):
    """Those of any cache, with slots that a load has filled."""

    def loaded(self, match: op.MatchPrefix, start: int, slots: list[int]) -> None:
        self._prefixes.update(zip(slots, list(self._hashes(match, match.tokens))[start:], strict=False))

    def _check_eviction(self, asked: Any, result: Value, before: State, after: State) -> None:
        """Write-back passes over a victim with a host lock below it, so there an eviction may fall short."""
        pinned = any(node["host_locks"] for node in after["tree"])
        super()._check_eviction(op.Evict() if pinned else asked, result, before, after)


class TierInvariants:
    def __init__(self, config: TieredConfig) -> None:
        self._config = config
        self._forget()

    def _forget(self) -> None:
        self._device = DeviceInvariants(self._config)
        self._tokens: dict[int, int] = {}
        """For each device slot, the token that it was last computed or loaded for."""
        self._matches: dict[str | None, op.MatchPrefix] = {}
        self._num_locks = 0

    def check(self, operation: Operation, name: str | None, result: Value, before: State, after: State) -> None:
        if isinstance(operation, op.FailJob):
            expect(rules.FAILED_COPY, "the calls that raised", dict.fromkeys(result, True), result)
        if not after:  # A job has failed, so the cache owes nothing more.
            return
        if isinstance(operation, op.Reset):
            self._forget()
            before = after
        self._follow(operation, name, result, after)
        self._device.check(operation, name, result, before, after)
        self._check_host(operation, result, before, after)
        if isinstance(operation, op.ReadKv):
            in_tree = {slot for node in after["tree"] for slot in node["slots"] or []}
            for slot, seen in zip(operation.indices, result, strict=True):
                if slot in in_tree:
                    expect(rules.CONTENT, f"the id in slot {slot}", self._tokens.get(slot), seen)

    def _follow(self, operation: Operation, name: str | None, result: Value, after: State) -> None:
        match operation:
            case op.Insert():
                self._tokens.update(operation.computed())
            case op.MatchPrefix():
                self._matches[name] = operation
            case op.LoadBack(node):
                key = self._matches[name] = self._matches[node]
                if slots := result.tensor.tolist():
                    starts = [each["start"] for each in after["tree"] if (each["slots"] or [])[:1] == slots[:1]]
                    expect(rules.LOAD, "nodes that begin with the first new slot", 1, len(starts))
                    self._device.loaded(key, starts[0], slots)
                    self._tokens.update(zip(slots, key.tokens[starts[0] :], strict=False))
            case base.IncLockRef():
                self._num_locks += 1
            case base.DecLockRef():
                self._num_locks -= 1

    def _check_host(self, operation: Operation, result: Value, before: State, after: State) -> None:
        page_size, slots = self._config.page_size, _host_slots(after)
        whole = [page * page_size + offset for page in set(pages_of(slots, page_size)) for offset in range(page_size)]
        expect(rules.HOST_OWNER, "the nodes' host slots are distinct whole pages", True, sorted(whole) == sorted(slots))
        on_their_way = self._config.host_size - after["host_available_size"] - len(slots)
        expect(rules.HOST_OWNER, "host slots that are both free and in the tree", 0, max(-on_their_way, 0))
        if not isinstance(operation, op.CheckEvents):  # One poll may release a lock and then evict.
            gone = set(_host_slots(before, locked_only=True)).difference(slots)
            expect(rules.HOST_LOCKED, "host-locked slots that left the tree", [], sorted(gone))
        if isinstance(operation, op.EvictHost):
            expect(rules.EVICT_HOST, "result", after["host_available_size"] - before["host_available_size"], result)

        jobs_done = not any(after["in_flight"].values()) if "in_flight" in after else operation == op.WaitForTransfers()
        if jobs_done and not any(after["queues"].values()) and not after.get("prefetch_tokens_occupied"):
            expect(rules.HOST_OWNER, "host slots with no owner", 0, on_their_way)
            expect(rules.AT_REST, "host locks", 0, sum(node["host_locks"] for node in after["tree"]))
            if not self._num_locks:
                expect(rules.AT_REST, "protected_size", 0, after["protected_size"])
