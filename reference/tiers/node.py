"""A node that may be on either tier, and an entry of a queue."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from kvconform.contract.tiers import Job
from kvconform.reference.caches.node import Node


@dataclass(eq=False, repr=False)
class TieredNode(Node):
    """A node with slots on the device, on the host or both. On a tier where it has no copy, its list is empty.

    Every ancestor of a node on the device is on the device too.
    """

    host_slots: list[int] = field(default_factory=list)
    host_locks: int = 0
    writing: bool = False
    """The node is being copied to the host: its entry in the queue `writes` has not been handled."""
    loading: bool = False
    """The node is being copied to the device: its entry in the queue `loads` has not been handled."""
    backup: Job[int] | None = None
    """The job that copies the node to the store, until its entry in the queue `backups` is handled."""
    stored: bool = False
    """The store has the node's pages. Only the `store_rule` "later_hit" sets this."""

    @property
    def settled(self) -> bool:
        """Whether the node is on both tiers with no load pending, so that its host copy is a spare one."""
        return bool(self.slots and self.host_slots) and not self.loading


def lineage(node: Any, start: int = 0) -> list[TieredNode]:
    """Lists the node and its ancestors from position `start` on, top down.

    If the node started there when a job began, these are the pieces that it has been split into since.
    """
    return [each for each in reversed(node.path_to_root()) if each.start >= start]


@dataclass
class Entry:
    """An entry of a queue. A poll calls `handle` once its jobs, and those of all earlier entries, are done."""

    handle: Callable[[], object]
    jobs: Sequence[Job[Any]] = ()
