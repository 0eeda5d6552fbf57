"""A node of the tree, a key, and the order in which nodes are evicted."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

Namespace = tuple[str | None, str | None]


class Key(NamedTuple):
    """`units` are whole pages."""

    namespace: Namespace
    units: list[Hashable]


@dataclass(eq=False, repr=False)
class Node:
    """Positions `[start, end)` of every key that passes through it. The root has none."""

    parent: "Node | None"
    namespace: Namespace
    start: int
    units: list[Hashable]
    slots: list[int]
    priority: int
    created: int
    used: int
    hits: int = 0
    locks: int = 0
    children: list["Node"] = field(default_factory=list)
    """In the order in which they were attached. A split keeps the place."""
    swa_locks: int = 0
    state: int | None = None
    state_locks: int = 0

    @property
    def end(self) -> int:
        return self.start + len(self.units)

    def upward(self) -> list["Node"]:
        """Itself, then its ancestors, without the root."""
        node, nodes = self, []
        while node.parent is not None:
            nodes.append(node)
            node = node.parent
        return nodes


RANKS: dict[str, Callable[[Node], tuple[int, ...]]] = {
    "lru": lambda node: (node.used,),
    "mru": lambda node: (-node.used,),
    "fifo": lambda node: (node.created,),
    "filo": lambda node: (-node.created,),
    "lfu": lambda node: (node.hits, node.used),
    "priority": lambda node: (node.priority, node.used),
    "slru": lambda node: (node.hits >= 2, node.used),
}
"""The lowest goes first. Only nodes on one path share a stamp, so two leaves never tie."""
