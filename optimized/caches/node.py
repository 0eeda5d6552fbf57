"""A node of the tree, and the heap from which the victims of evictions come."""

import heapq
import itertools
from collections.abc import Callable, Hashable, Iterator
from operator import attrgetter
from typing import Any

from torch import Tensor


class Node:
    """A node holds positions `[start, end)`. A split never changes a node's `end`, so a lock can remember positions."""

    __slots__ = (
        *("parent", "children", "edge", "key", "start", "end", "pages"),
        *("locks", "hits", "priority", "created", "used"),
        *("side_stamp", "side_locks", "state"),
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

    def upward(self) -> Iterator["Node"]:
        """Yields this node and then its ancestors, without the root."""
        node = self
        while node.parent is not None:
            yield node
            node = node.parent


Rank = Callable[[Node], Any]

RANKS: dict[str, Rank] = {
    "lru": attrgetter("used"),
    "mru": lambda node: -node.used,
    "fifo": attrgetter("created"),
    "filo": lambda node: -node.created,
    "lfu": attrgetter("hits", "used"),
    "priority": attrgetter("priority", "used"),
    "slru": lambda node: (node.hits > 1, node.used),
}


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

    def pop(self) -> Node | None:
        while self._heap:
            entry = heapq.heappop(self._heap)
            if self._current.get(entry[2]) is entry:
                del self._current[entry[2]]
                return entry[2]
        return None
