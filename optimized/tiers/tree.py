"""The structure of a tree on two tiers, with a heap for each kind of victim. Nothing here moves bytes."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvconform.contract.caches import MatchPrefixParams, MatchResult, NodeInfo
from kvconform.contract.tiers import Job, TieredNodeInfo
from kvconform.contract.tiers.configs import TieredConfig
from kvconform.optimized.caches.base import Lock
from kvconform.optimized.caches.keys import Key
from kvconform.optimized.caches.node import Node, Victims, leaf_rank
from kvconform.optimized.caches.radix import RadixCache
from kvconform.optimized.checks import check

HostPages = NDArray[np.int64]
"""The first host slot of each page."""


class TierNode(Node):
    __slots__ = (
        *("on_device", "device_children", "host_pages", "host_locks", "listed"),
        *("writing", "loading", "backup", "stored", "namespace", "digests"),
    )
    parent: "TierNode | None"

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.on_device = self.pages.numel() > 0
        self.device_children = self.host_locks = 0
        self.host_pages: HostPages | None = None
        self.listed = 0
        """The node's place in write-back's list of nodes that are on both tiers, or 0 if it is not listed."""
        self.writing = self.loading = self.stored = False
        self.backup: Job[int] | None = None
        self.namespace: Any = None
        self.digests: list[str] | None = None
        """The pages' digests, once storage has needed them. If a node has them, so do its ancestors."""

    def back_to(self, start: int) -> list["TierNode"]:
        """Lists this node and its ancestors back to position `start`: the pieces of a node that once began there."""
        nodes: list[Any] = list(itertools.takewhile(lambda node: node.start >= start, self.upward()))
        return nodes


class TierTree(RadixCache):
    node_type: Any = TierNode
    config: TieredConfig
    root: TierNode

    def reset(self) -> None:
        super().reset()
        self._write_back = self.config.write_policy == "write_back"
        self._host_leaves = Victims(leaf_rank(self.config))
        self._on_both_tiers = Victims(self._rank_on_both_tiers)
        self._lock_names: dict[Lock, TierNode] = {}
        """For each lock that was asked for on a host-only node, this has that node."""

    def describe_nodes(self) -> list[NodeInfo]:
        return [node for node in super().describe_nodes() if node.slots]

    def describe_tiers(self) -> list[TieredNodeInfo]:
        nodes: Iterator[Any] = self.nodes()
        return [
            TieredNodeInfo(
                *(node.start, info.slots or None, node.locks),
                None if node.host_pages is None else self._host_slots(node.host_pages).tolist(),
                *(node.host_locks, node.stored),
            )
            for node, info in zip(nodes, super().describe_nodes(), strict=True)
        ]

    def _host_slots(self, pages: HostPages) -> Tensor:
        return torch.from_numpy(np.add.outer(pages, np.arange(self.page_size)).ravel())

    def _check_attached(self, node: TierNode) -> None:
        *_, top = node, *(each.parent for each in node.upward())
        check(top is self.root, "the node has left the tree")

    def _is_candidate(self, node: Any) -> bool:
        return node.on_device and not node.locks and not node.device_children

    def _rank_on_both_tiers(self, node: Any) -> tuple[bool, int]:
        """Ranks a node on both tiers for host eviction.

        Evictable device leaves come last, and ties go by list order.
        """
        return self._is_candidate(node), node.listed

    def _changed(self, node: Any) -> None:
        super()._changed(node)
        host_only = node.parent is not None and not node.on_device
        self._host_leaves.update(node, host_only and not (node.children or node.host_locks or node.locks))
        if node.listed:  # An entry that lacks a tier is met too, and then only leaves the list.
            self._on_both_tiers.update(node, not (node.on_device and (node.loading or node.host_locks)))

    def _relist(self, node: TierNode, listed: bool) -> None:
        if not listed:
            node.listed = 0
            self._on_both_tiers.update(node, False)
        elif not node.listed:
            node.listed = self._tick()
        self._changed(node)

    def _update_settled(self, node: TierNode) -> None:
        self._relist(node, self._write_back and node.on_device and node.host_pages is not None and not node.loading)

    def _split(self, lower: Any, length: int) -> Any:
        upper: Any = super()._split(lower, length)
        at = length // self.page_size
        if lower.host_pages is not None:
            upper.host_pages, lower.host_pages = lower.host_pages[:at].copy(), lower.host_pages[at:].copy()
        if lower.digests is not None:
            upper.digests, lower.digests = lower.digests[:at], lower.digests[at:]
        upper.host_locks = lower.host_locks * (self.config.host_lock_rule == "both_halves")
        upper.writing, upper.loading, upper.backup = lower.writing, lower.loading, lower.backup
        upper.stored, upper.namespace, upper.device_children = lower.stored, lower.namespace, int(lower.on_device)
        self._update_settled(upper)
        return upper

    def _add_leaf(self, parent: Any, key: Key, at: int, pages: Tensor, priority: int) -> Any:
        parent.device_children += pages.numel() > 0
        leaf: Any = super()._add_leaf(parent, key, at, pages, priority)
        leaf.namespace = key.namespace
        return leaf

    def _detach(self, leaf: Any) -> None:
        leaf.parent.device_children -= leaf.on_device
        leaf.on_device, leaf.digests = False, None
        super()._detach(leaf)
        self._relist(leaf, False)

    def _set_pages(self, node: TierNode, pages: Tensor) -> None:
        """Brings a host-only node to the device, or with no pages makes a device node host-only."""
        assert node.parent is not None
        node.pages, node.on_device = pages, pages.numel() > 0
        sign = 1 if node.on_device else -1
        self._size += sign * (node.end - node.start)
        self._protected += sign * (node.end - node.start) * bool(node.locks)
        node.parent.device_children += sign
        self._changed(node)
        self._changed(node.parent)

    def _host_lock(self, node: TierNode) -> Callable[[], None]:
        """Gives the function that releases the lock."""
        self._count_host_lock(node, node.start, 1)
        return partial(self._count_host_lock, node, node.start, -1)

    def _count_host_lock(self, node: TierNode, start: int, change: int) -> None:
        for piece in node.back_to(start if self.config.host_lock_rule == "both_halves" else node.start):
            piece.host_locks += change
            self._changed(piece)

    def _last_on_device(self, node: TierNode) -> TierNode:
        while node.parent is not None and not node.on_device:
            node = node.parent
        return node

    def match_prefix(self, params: MatchPrefixParams) -> MatchResult:
        slots, deepest, *_ = super().match_prefix(params)
        last = self._last_on_device(deepest)
        return MatchResult(slots, last, deepest, deepest, deepest.end - last.end, full_kv_hit_length=deepest.end)

    def inc_lock_ref(self, node: Any) -> Lock:
        lock = super().inc_lock_ref(node if self.config.lock_rule == "span" else self._last_on_device(node))
        if lock.node is not node:
            self._lock_names[lock] = node
        return lock

    def unlock(self, lock: Lock) -> None:
        self.dec_lock_ref(self._lock_names.get(lock, lock.node), lock)

    def dec_lock_ref(self, node: Any, params: Lock, skip_swa: bool = False) -> None:
        check(self._lock_names.get(params, params.node) is node, "the node is not under this lock")
        super().dec_lock_ref(params.node, params, skip_swa)
        self._lock_names.pop(params, None)
