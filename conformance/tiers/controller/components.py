"""The controller as the engine sees it, and its invariants."""

import zlib
from collections import Counter
from typing import Any, NamedTuple

from kvconform.conformance.tiers import rules
from kvconform.conformance.tiers.controller import operations as op
from kvconform.conformance.tiers.scripted import pool_of
from kvconform.conformance.tiers.sizes import check_entry_sizes
from kvconform.contract import Backend
from kvconform.contract.rules import Rule
from kvconform.contract.tiers.controller import ControllerConfig
from kvconform.contract.tiers.group import PoolEntry
from kvconform.engine.component import Component, Invariants, Operation, State
from kvconform.engine.errors import expect
from kvconform.engine.scenario import Level
from kvconform.engine.values import Value


class _Held(NamedTuple):
    tokens: list[int]
    lengths: dict[str, int]
    tier: str


class ControllerInvariants:
    """It keeps its own account of each pool's slots and of the store's pages, and works every result out from that."""

    def __init__(self, config: ControllerConfig) -> None:
        self._config, self._entries = config, config.pool_entries()
        self._held: dict[str | None, _Held] = {}
        self._is_whole: dict[tuple[str, str], bool] = {}
        """For each pool and key that the store has, whether that page is not torn."""

    def check(self, operation: Operation, name: str | None, result: Value, before: State, after: State) -> None:
        config = self._config
        match operation:
            case op.Compute(tokens):
                self._take(name, _Held(tokens, op.needs(len(tokens), config), "device"), result)
            case op.Write(prefix, without) | op.Load(prefix, without):
                tokens, lengths, tier = self._held[prefix]
                moved = {pool: length for pool, length in lengths.items() if pool not in without}
                self._take(name, _Held(tokens, moved, "host" if tier == "device" else "device"), result)
            case op.Free(prefix):
                del self._held[prefix]
            case op.Store(prefix):
                tokens, lengths, _ = self._held[prefix]
                for entry in (each for each in self._entries if each.indices_from_pool in lengths):
                    self._is_whole |= dict.fromkeys(_needed(entry, op.digests(tokens, config)), True)
            case op.Drop(tokens, pool, torn):
                place = pool, op.digests(tokens, config)[-1]
                if self._is_whole.pop(place, None) is not None and torn:
                    self._is_whole[place] = False
            case op.ClearStorage():
                self._is_whole.clear()
            case op.LookUp(tokens):
                expect(rules.SIDES_HIT, "result", max(self._usable(tokens, torn_counts=True)), result)
            case op.Fetch(tokens) if result is not None:
                self._fetched(name, tokens, result)
        expect(rules.SIDES_TRAVEL, "what does not read back", {}, after["misread"])
        stored = sorted(f"{pool} {key[:8]}" for pool, key in self._is_whole)
        expect(rules.SIDES_STORED, "stored_keys", stored, after["stored_keys"])
        expect(rules.SIDES_ALL_OR_NOTHING, "slots with two owners", [], after["shared_slots"])
        for tier in ("device", "host"):
            expect(rules.SIDES_ALL_OR_NOTHING, f"{tier}_available", self._room(tier), after[f"{tier}_available"])

    def _room(self, tier: str) -> dict[str, int]:
        held = [each.lengths for each in self._held.values() if each.tier == tier]
        return {
            spec.name: (spec.size if tier == "device" else spec.host_size)
            - sum(each.get(spec.name, 0) for each in held)
            for spec in self._config.pools
            if spec.indices_from_pool is None
        }

    def _take(self, name: str | None, wanted: _Held, result: Value) -> None:
        room = self._room(wanted.tier)
        fits = all(length <= room[pool] for pool, length in wanted.lengths.items())
        expect(rules.SIDES_ALL_OR_NOTHING, "result", fits, result)
        if fits:
            self._held[name] = wanted

    def _usable(self, tokens: list[int], torn_counts: bool) -> list[int]:
        """Lists each number of pages for which the store has all that is needed. A lookup cannot see a torn page."""
        keys, present = op.digests(tokens, self._config), self._is_whole
        return [
            pages
            for pages in range(len(keys) + 1)
            if all(
                place in present and (present[place] or torn_counts)
                for entry in self._entries
                for place in _needed(entry, keys[:pages])
            )
        ]

    def _fetched(self, name: str | None, tokens: list[int], result: Value) -> None:
        pages, page_size = max(self._usable(tokens, torn_counts=False)), self._config.page_size
        if pages * page_size < len(tokens) and any(entry.trailing_pages for entry in self._entries):
            pages = 0
        expect(rules.SIDES_HIT, "result", pages, result)
        if pages:
            self._held[name] = _Held(tokens[: pages * page_size], op.needs(pages * page_size, self._config), "host")


def _needed(entry: PoolEntry, keys: list[str]) -> list[tuple[str, str]]:
    return [(entry.name, key) for key in keys[-(entry.trailing_pages or 0) :]]


class ControllerComponent(Component):
    def check_size(self, config: Any) -> None:
        check_entry_sizes(config.pool_entries())

    def build(self, backend: Backend, config: Any) -> op.Harness:
        return op.Harness(backend, config)

    def fill(self, subject: Any, config: Any, seed: int) -> None:
        """No token's id is zero, and freed slots are overwritten. So a missing copy shows without a pattern."""

    def observe(self, subject: op.Harness, config: Any, backend: Backend) -> State:
        misread = {
            f"{name}, {pool}": wrong
            for name, prefix in subject.held.items()
            for pool, slots in prefix.slots.items()
            if prefix.on_device and (wrong := list(subject.marks[pool].misread(slots, prefix.ids(pool))))
        }
        owners = Counter(
            ("device" if prefix.on_device else "host", pool, first)
            for prefix in subject.held.values()
            for pool, slots in prefix.slots.items()
            for first in slots[:: subject.group.get_pool(pool).page_size]
        )
        pages = sorted(subject.disk.pages.items())
        return {
            "misread": misread,
            "shared_slots": ["{0} slot {2} of {1}".format(*slot) for slot, count in owners.items() if count > 1],
            "device_available": {name: subject.controller.allocators[name].available_size() for name in subject.marks},
            "host_available": {name: subject.group.get_pool(name).available_size() for name in subject.marks},
            "stored": dict(Counter(pool_of(scope) for (scope, _), _ in pages)),
            "stored_keys": sorted(f"{pool_of(scope)} {key[:8]}" for (scope, key), _ in pages),
            "storage_checksum": zlib.crc32(b"".join(key.encode() + page for (_, key), page in pages)),
        }

    def trace_level(self, number: int) -> Level:
        """The cases that were recorded run at the lower levels themselves."""
        return "deep" if number else "standard"

    def invariants(self, config: Any) -> Invariants:
        return ControllerInvariants(config)

    def blame(self, config: Any, operation: Operation, observation: str, index: tuple[int, ...]) -> Rule:
        if observation.startswith("stor"):
            return rules.SIDES_STORED
        return {"result": operation.rule, "misread": rules.SIDES_TRAVEL}.get(observation, rules.SIDES_ALL_OR_NOTHING)


CONTROLLER = ControllerComponent(ControllerConfig, op.ALL)
