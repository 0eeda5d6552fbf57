"""A node of the tree, and the heap from which the victims of evictions come."""

import heapq
import itertools
from collections.abc import Callable, Hashable, Iterator
from operator import attrgetter
from typing import Any

from torch import Tensor

from kvconform.contract.caches.configs import CacheConfig


class Node:
    """A node holds positions `[start, end)`. A split never changes a node's `end`, so a lock can remember positions."""

    __slots__ = (
        *("parent", "children", "edge", "key", "start", "end", "pages"),
        *("locks", "hits", "priority", "created", "used"),
        *("side_stamp", "side_locks", "state"),
        *("serial", "reach", "floor"),
    )

    def __init__(self, parent: "Node | None", edge: Hashable, key: bytes, start: int, end: int, pages: Tensor) -> None:
        self.parent = parent
        """The parent is None for the root, and for a node that was evicted."""
        self.children: dict[Hashable, Node] = {}
        """The children by their edges, in the order of attachment. A split node's upper half takes its place."""
        self.edge = edge
        """The key of this node among its siblings: its first page of units, and below the root its namespace too."""
        self.key = key
        self.start, self.end = start, end
        self.pages = pages
        """The first slot of each page, as int64. Neither this nor `key` shares memory with another node's."""
        self.locks = self.hits = self.priority = self.created = self.used = 0
        self.side_stamp = 0
        """The node's place in the eviction order of window slots or of states, or 0 if it has none."""
        self.side_locks = 0
        self.state: Tensor | None = None
        self.serial = 0
        """Nodes that were made later have higher ones."""
        self.reach = end
        """For `tlru`: the deepest end that any descendant has had."""
        self.floor = 0.0
        """For `state_cost`: the tree's floor when the state was last used."""

    def upward(self) -> Iterator["Node"]:
        """Yields this node and then its ancestors, without the root."""
        node = self
        while node.parent is not None:
            yield node
            node = node.parent

    def path(self) -> list["Node"]:
        """Lists the nodes from below the root down to this one."""
        nodes, node = [], self
        while node.parent is not None:
            nodes.append(node)
            node = node.parent
        nodes.reverse()
        return nodes


Rank = Callable[[Node], Any]

_RANKS: dict[str, Rank] = {
    "lru": attrgetter("used"),
    "mru": lambda node: -node.used,
    "fifo": attrgetter("created"),
    "filo": lambda node: -node.created,
    "lfu": attrgetter("hits", "used"),
    "priority": attrgetter("priority", "used"),
    "slru": lambda node: (node.hits > 1, node.used),
}


def leaf_rank(config: CacheConfig) -> Rank:
    """`joint_lru` and `state_cost` rank leaves as `lru` does."""
    if config.eviction_policy == "tlru":
        return lambda node: (node.start + config.tlru_threshold < node.reach, node.used)
    return _RANKS.get(config.eviction_policy, _RANKS["lru"])


class Victims:
    """Nodes by rank, lowest first. Every call takes logarithmic time, amortized.

    A node that leaves, or changes its rank, only outdates its heap entry. The heap is rebuilt when most entries
    are outdated, so its size follows the number of nodes and not the number of calls.
    """

    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self._serials = itertools.count()
        self._heap: list[tuple[Any, int, Node]] = []
        self._current: dict[Node, tuple[Any, int, Node]] = {}

    def update(self, node: Node, eligible: bool) -> None:
        """Adds, moves or removes a node. The tree calls it whenever a node's rank or eligibility may have changed."""
        if not eligible:
            self._current.pop(node, None)
            return
        self._current[node] = entry = (self._rank(node), next(self._serials), node)
        heapq.heappush(self._heap, entry)
        if len(self._heap) > 2 * len(self._current) + 64:
            self._heap = list(self._current.values())
            heapq.heapify(self._heap)

    def pop_by_present_rank(self) -> Node | None:
        """Is for ranks that can rise with no call of `update`."""
        while self._heap:
            rank, _, node = entry = heapq.heappop(self._heap)
            if self._current.get(node) is entry:
                self.update(node, is_outdated := self._rank(node) > rank)
                if not is_outdated:
                    return node
        return None

    def pop(self) -> Node | None:
        while self._heap:
            entry = heapq.heappop(self._heap)
            if self._current.get(entry[2]) is entry:
                del self._current[entry[2]]
                return entry[2]
        return None
