"""A node that may be on either tier, and an entry of a queue."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from kvconform.contract.tiers import Job
from kvconform.reference.caches.node import Node


@dataclass(eq=False, repr=False)
class TieredNode(Node):
    """On a tier where it has no copy, its list of slots is empty. Above a device node, all nodes are on the device."""

    host_slots: list[int] = field(default_factory=list)
    host_locks: int = 0
    writing: bool = False
    """Its `writes` entry has not been handled."""
    loading: bool = False
    """Its `loads` entry has not been handled."""
    backup: Job[int] | None = None
    """The job that copies it to storage, until its `backups` entry is handled."""
    stored: bool = False

    @property
    def settled(self) -> bool:
        return bool(self.slots and self.host_slots) and not self.loading


def lineage(node: Any, start: int = 0) -> list[TieredNode]:
    """Top down, the node and its ancestors from position `start` on: the pieces that a node there has become."""
    return [each for each in reversed(node.upward()) if each.start >= start]


@dataclass
class Entry:
    """It counts toward its queue's length once its jobs, and those of all earlier entries, are done."""

    handle: Callable[[], object]
    jobs: Sequence[Job[Any]] = ()
