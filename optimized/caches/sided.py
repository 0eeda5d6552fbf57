"""A tree with a second resource, its *side*: window slots or states, with locks and an order of their own."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from operator import attrgetter
from typing import ClassVar

from kvconform.optimized.caches.base import Lock
from kvconform.optimized.caches.node import Node, Victims
from kvconform.optimized.caches.radix import RadixCache


class SidedCache(RadixCache, ABC):
    """A tree whose nodes may hold a second resource. The unlocked holders are in a heap, so no eviction skips any."""

    _side: ClassVar[int]

    def reset(self) -> None:
        super().reset()
        self._holders = Victims(attrgetter("side_stamp", "end"))
        self._in_place, self._locks_span = self.config.split_rule == "in_place", self.config.lock_rule == "span"
        self._side_size = self._side_protected = 0

    @abstractmethod
    def _weight(self, node: Node) -> int:
        """Says how much of the side this node holds: its window slots, or one state."""

    @abstractmethod
    def _free_side(self, node: Node) -> None: ...

    def _make_newest(self, node: Node) -> None:
        node.side_stamp = self._tick()
        self._holders.update(node, not node.side_locks)

    def _gain_side(self, node: Node) -> None:
        self._side_size += self._weight(node)
        if node.side_locks:
            self._side_protected += self._weight(node)
        self._make_newest(node)

    def _lose_side(self, node: Node, freed: list[int]) -> None:
        if node.side_stamp:
            self._free_side(node)
            self._holders.update(node, False)
            self._side_size -= self._weight(node)
            freed[self._side] += self._weight(node)
            node.side_stamp = 0

    def _lock_side(self, node: Node, lock: Lock) -> None:
        lock.side_spans.append((node.start, node.end))
        node.side_locks += 1
        if node.side_locks == 1 and node.side_stamp:
            self._side_protected += self._weight(node)
            self._holders.update(node, False)

    def _unlock_side(self, node: Node) -> None:
        node.side_locks -= 1
        if not node.side_locks and node.side_stamp:
            self._side_protected -= self._weight(node)
            self._holders.update(node, True)

    def _evictors(self) -> dict[int, Callable[[list[int]], bool]]:
        return super()._evictors() | {self._side: self._evict_holder}

    def _pop_holder(self) -> Node | None:
        return self._holders.pop()

    def _evict_holder(self, freed: list[int]) -> bool:
        victim = self._pop_holder()
        if victim is None:
            return False
        if self._is_candidate(victim):
            self._remove(victim, freed)
        else:
            self._lose_side(victim, freed)
        return True
