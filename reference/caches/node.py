"""A node of the tree, a key, and the order in which nodes are evicted."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from kvconform.contract.caches.configs import CacheConfig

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
    born: int = 0
    """The stamp at which this node came to be. Unlike `created`, the upper half of a split gets a new one."""
    longest_key: int = 0
    """The length of the longest key that has passed through the node, even if its end is evicted by now."""
    state_floor: float = 0.0
    """The policy `state_cost` adds this to what the node's state saves. It is the tree's floor at the last use."""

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


_RANKS: dict[str, Callable[[Node], tuple[int, ...]]] = {
    "lru": lambda node: (node.used,),
    "mru": lambda node: (-node.used,),
    "fifo": lambda node: (node.created,),
    "filo": lambda node: (-node.created,),
    "lfu": lambda node: (node.hits, node.used),
    "priority": lambda node: (node.priority, node.used),
    "slru": lambda node: (node.hits >= 2, node.used),
    "joint_lru": lambda node: (node.used,),
    "state_cost": lambda node: (node.used,),
}


def eviction_rank(config: CacheConfig, node: Node) -> tuple[int, ...]:
    """Each policy evicts the leaf of the lowest rank. Only nodes on one path share a stamp, so two leaves never tie.

    `joint_lru` differs from `lru` only on SGLang's chain allocator, and `state_cost` only in its order of Mamba states.

    Rules: cache.evict.
    """
    if config.eviction_policy == "tlru":
        return node.longest_key - node.start > config.tlru_threshold, node.used
    return _RANKS[config.eviction_policy](node)
