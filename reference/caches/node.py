"""A node of the tree, a key, and the order in which nodes are evicted."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

Namespace = tuple[str | None, str | None]
"""A key's `extra_key` and `cache_salt`. Keys of different namespaces share no node."""


class Key(NamedTuple):
    """A key as the tree reads it. Its *units* are tokens, or pairs of them with EAGLE, cut to whole pages."""

    namespace: Namespace
    units: list[Hashable]


@dataclass(eq=False, repr=False)
class Node:
    """A node holds positions `[start, end)` of every key that passes through it. The root holds none.

    `created` and `used` are *stamps*: numbers from the tree's counter, which stands in for a clock.
    """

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
    """The children, in the order in which they were attached. A split node's upper half takes its place."""
    swa_locks: int = 0
    state: int | None = None
    """The slot of the Mamba state after the node's last unit, if the node has one."""
    state_locks: int = 0

    @property
    def end(self) -> int:
        return self.start + len(self.units)

    def path_to_root(self) -> list["Node"]:
        """Lists this node and then its ancestors, without the root."""
        node, nodes = self, []
        while node.parent is not None:
            nodes.append(node)
            node = node.parent
        return nodes


EVICTION_RANKS: dict[str, Callable[[Node], tuple[int, ...]]] = {
    "lru": lambda node: (node.used,),
    "mru": lambda node: (-node.used,),
    "fifo": lambda node: (node.created,),
    "filo": lambda node: (-node.created,),
    "lfu": lambda node: (node.hits, node.used),
    "priority": lambda node: (node.priority, node.used),
    "slru": lambda node: (node.hits >= 2, node.used),
}
"""Each policy evicts the leaf of the lowest rank. Only nodes on one path share a stamp, so two leaves never tie."""
