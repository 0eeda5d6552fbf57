"""What holds for any cache, worked out from the calls and the observations alone."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from kvconform.conformance.caches import operations as op
from kvconform.conformance.caches import rules
from kvconform.contract.caches.configs import CacheConfig
from kvconform.engine.component import Operation, State
from kvconform.engine.errors import expect
from kvconform.engine.values import Value

_SIDES = {
    "": ("slots", "locks", "num_tokens"),
    "swa_": ("swa_slots", "swa_locks", "swa_num_tokens"),
    "mamba_": ("mamba_slot", "mamba_locks", "mamba_num"),
}
"""By the prefix of a side's sizes: its two keys in a node, and its amount in an eviction."""


def held(tree: list[dict[str, Any]], side: str, locked: bool | None = None) -> list[int]:
    """One side's slots in the locked nodes, the unlocked ones, or all."""
    key, locks, _ = _SIDES[side]
    values = [node[key] for node in tree if node[key] is not None and locked in (None, node[locks] > 0)]
    return values if side == "mamba_" else [slot for slots in values for slot in slots]


def sides(state: State) -> list[str]:
    return [side for side in _SIDES if f"{side}evictable_size" in state]


def check_sizes(state: State) -> None:
    for side in sides(state):
        for name, locked in ((f"{side}evictable_size", False), (f"{side}protected_size", True)):
            expect(rules.SIZES, name, len(held(state["tree"], side, locked)), state[name])


def check_owners(noun: str, owned: Iterable[int], num_free: int, total: int) -> None:
    """`owned` names each page once for each owner. Pages count from 1."""
    owners = Counter(owned)
    for page, count in owners.items():
        if count > 1 or not 1 <= page <= total:
            expect(rules.ONE_OWNER, f"owners of {noun} {page}", int(1 <= page <= total), count)
    expect(rules.ONE_OWNER, f"free {noun}s", total - len(owners), num_free)


def pages_of(slots: list[int], page_size: int) -> list[int]:
    """Of nodes, or of a piece of a row that starts with a page."""
    return [slot // page_size for slot in slots[::page_size]]


class CacheInvariants:
    def __init__(self, config: CacheConfig) -> None:
        self._config, self._page_size = config, config.page_size
        self._pages: set[int] = set()
        self._with_window: set[int] = set()
        self._states: set[int] = set()
        """These three are what the caller holds."""
        self._prefixes: dict[int, int] = {}
        """For each slot, a hash of the prefix under which it was last inserted."""

    def check(self, operation: Operation, name: str | None, result: Value, before: State, after: State) -> None:
        if isinstance(operation, op.Reset):
            expect(operation.rule, "tree", [], after["tree"])
            self._pages, self._with_window, self._states, before = set(), set(), set(), after
        self._follow(operation, result)
        check_sizes(after)
        self._check_owners(after)
        for side in sides(after):
            gone = set(held(before["tree"], side, locked=True)).difference(held(after["tree"], side))
            expect(rules.LOCKED_STAYS, f"locked {_SIDES[side][0]} that left the tree", [], sorted(gone))
        if isinstance(operation, op.MatchPrefix):
            slots = result["indices"].tensor.tolist()
            due = list(self._hashes(operation, operation.tokens))
            wrong = [at for at, slot in enumerate(slots) if due[at : at + 1] != [self._prefixes.get(slot)]]
            expect(rules.RIGHT_PREFIX, "positions whose slot is of another prefix", [], wrong)
        if isinstance(operation, op.Evict):
            self._check_eviction(operation, result, before, after)

    def _follow(self, operation: Operation, result: Value) -> None:
        match operation:
            case op.Alloc() if result is not None:
                pages = pages_of(result.tensor.tolist(), self._page_size)
                expect(rules.ONE_OWNER, "pages handed out twice", set(), self._pages.intersection(pages))
                self._pages.update(pages)
                self._with_window.update(pages)
            case op.Free(indices=slots):
                self._give_up(slots, window_only=isinstance(operation, op.FreeSwa))
            case op.MambaAlloc() if result is not None:
                self._states.update(result.tensor.tolist())
            case op.MambaFree(indices=slots):
                self._states.difference_update(slots)
            case op.Insert() if self._config.component != "cache.chunk":
                hashes = list(self._hashes(operation, operation.tokens))
                given = operation.value[operation.prev_prefix_len : len(hashes)]
                self._prefixes.update(zip(given, hashes[operation.prev_prefix_len :], strict=True))
                self._give_up(given, window_only=False)
                if not result.get("mamba_exist", True):
                    self._states -= {operation.mamba_slot}

    def _give_up(self, slots: list[int], window_only: bool) -> None:
        pages = {slot // self._page_size for slot in slots}
        self._with_window -= pages
        if not window_only:
            self._pages -= pages

    def _hashes(self, key: op.OnKey, tokens: list[int]) -> Iterator[int]:
        """One for each unit of the key's whole pages. As text, since Python gives -1 and -2 the same hash."""
        lead = int(self._config.is_eagle)
        length = max(len(tokens) - lead, 0) // self._page_size * self._page_size
        last = hash((key.extra_key, key.cache_salt or None, str(tokens[:lead])))
        for token in tokens[lead : lead + length]:
            yield (last := hash((last, str(token))))

    def _check_owners(self, state: State) -> None:
        config, page_size, tree = self._config, self._page_size, state["tree"]
        available = state["available_size" if config.size_swa is None else "full_available_size"]
        owned = [*pages_of(held(tree, ""), page_size), *self._pages]
        check_owners("page", owned, available // page_size, config.size // page_size)
        if config.size_swa is not None:
            # The caller's window pages are known only by their number.
            outside = state["swa_available_size"] // page_size + len(self._with_window)
            check_owners("window page", pages_of(held(tree, "swa_"), page_size), outside, config.size_swa // page_size)
        if config.mamba_size is not None:
            owned = [*held(tree, "mamba_"), *self._states]
            check_owners("state", owned, state["mamba_available_size"], config.mamba_size)

    def _check_eviction(self, asked: op.Evict, result: Value, before: State, after: State) -> None:
        for side in sides(after):
            amount, size = _SIDES[side][2], f"{side}evictable_size"
            expect(rules.EVICTS_ENOUGH, f"result, {amount}", before[size] - after[size], result[amount])
            due = getattr(asked, amount)
            if isinstance(asked, op.EvictForDemand):
                due -= before.get(f"{side or 'full_'}available_size", before.get("available_size"))
            if result[amount] < due:
                expect(rules.EVICTS_ENOUGH, f"{size} after falling short", 0, after[size])
