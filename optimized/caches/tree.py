"""The structure of a tree: nodes, splits, stamps, and the heap of leaves. Nothing here calls the allocator."""

import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from kvconform.contract.caches import NodeInfo
from kvconform.contract.caches.configs import CacheConfig
from kvconform.optimized.caches.base import Cache, Lock
from kvconform.optimized.caches.keys import TOKEN_BYTES, Key, KeyCodec
from kvconform.optimized.caches.node import Node, Victims, leaf_rank
from kvconform.optimized.checks import check
from kvconform.optimized.kernels import Kernels

_MAX_STALE = 64
"""The heap catches up once so many nodes have changed, so that no eviction has a long backlog."""


class Tree(Cache):
    node_type = Node

    def __init__(
        self, config: CacheConfig, kernels: Kernels, device: torch.device, create: Callable[..., Any], **parts: Any
    ) -> None:
        super().__init__(config, kernels, device, create, **parts)
        self._keys = KeyCodec(config.page_size, config.is_eagle)

    def reset(self) -> None:
        super().reset()
        self._tick = itertools.count(1).__next__
        self._leaves = Victims(leaf_rank(self.config))
        self._stale: dict[Node, None] = {}
        """The nodes whose place in `_leaves` may be out of date. A request changes each node of its path four times."""
        self.root = self.node_type(None, None, b"", 0, 0, self._no_slots)
        self.root.priority = -sys.maxsize

    def nodes(self) -> Iterator[Node]:
        """Yields every node but the root, each after its parent."""
        waiting = list(self.root.children.values())
        while waiting:
            yield (node := waiting.pop())
            waiting.extend(node.children.values())

    def describe_nodes(self) -> list[NodeInfo]:
        nodes = list(self.nodes())
        slots = iter(self._slots(nodes).tolist())
        return [
            NodeInfo(node.start, list(itertools.islice(slots, len(node.pages) * self.page_size)), node.locks)
            for node in nodes
        ]

    def path_device_indices(self, node: Node) -> Tensor:
        return self._slots(node.path())

    def _slots(self, nodes: list[Node]) -> Tensor:
        """Gives every slot of these nodes, in new memory."""
        self._copies.flush()
        return self._kernels.whole_pages([node.pages for node in nodes], self.page_size) if nodes else self._no_slots

    def _pages(self, row: Tensor, start: int, end: int) -> Tensor:
        """Gives the first slot of each page at these positions of a row, which is all that a node keeps."""
        return self._copies.first_slots(row, start, end, self.page_size)

    def _is_candidate(self, node: Node) -> bool:
        return not node.locks and not node.children

    def _changed(self, node: Node) -> None:
        """Notes a node whose rank, locks or children may have changed."""
        self._stale[node] = None

    def _update_leaves(self) -> None:
        for node in self._stale:
            self._leaves.update(node, node.parent is not None and self._is_candidate(node))
        self._stale.clear()

    def _pop_leaf(self) -> Node | None:
        self._update_leaves()
        return self._leaves.pop()

    def _overlaps(self, key: Key, start: Node, matched: int = 0) -> Iterator[tuple[Node, int]]:
        """Yields the nodes below `start` that the key enters, each with the length that it shares.

        The first `matched` units are known to be in the tree, and are not compared again.
        """
        (namespace, data, key_length), edge_bytes = key, self._keys.edge_bytes
        node, at = start, 0
        while at < key_length and node.children:
            page = data[at * TOKEN_BYTES : at * TOKEN_BYTES + edge_bytes].tobytes()
            if (child := node.children.get((namespace, page) if node is self.root else page)) is None:
                return
            length = child.end - child.start
            shared = length if at + length <= matched else self._keys.shared(child.key, length, key, at)
            yield child, shared
            if shared < length:
                return
            node, at = child, at + length

    def _walk(self, key: Key, start: Node, matched: int = 0) -> Iterator[Node]:
        """Yields the nodes that the key enters, and splits the last one where the key leaves it."""
        for node, shared in self._overlaps(key, start, matched):
            yield self._split(node, shared) if shared < node.end - node.start else node

    def _split(self, lower: Node, length: int) -> Node:
        """Splits a node, and gives the new upper half. Both halves are copies, so evicting one returns its memory."""
        parent, key, cut, pages = lower.parent, lower.key, self._keys.cut, lower.pages
        assert parent is not None
        middle, num_pages, copy = lower.start + length, length // self.page_size, self._copies.first_slots
        upper = self.node_type(
            parent, lower.edge, cut(key, 0, length), lower.start, middle, copy(pages, 0, num_pages, 1)
        )
        upper.locks, upper.hits, upper.priority, upper.created = lower.locks, lower.hits, lower.priority, lower.created
        lower.key, lower.pages = cut(key, length, lower.end - lower.start), copy(pages, num_pages, pages.numel(), 1)
        lower.parent, lower.start, lower.edge = upper, middle, cut(key, length, length + self.page_size)
        parent.children[upper.edge], upper.children[lower.edge] = upper, lower
        upper.used, lower.used = self._tick(), self._tick()
        upper.serial, upper.reach = upper.used, lower.reach
        self._changed(lower)
        return upper

    def _add_leaf(self, parent: Node, key: Key, at: int, pages: Tensor, priority: int) -> Node:
        """Adds a leaf below `parent` for the key's units from `at` on."""
        piece = self._keys.cut(key.data, at, key.length)
        page = piece[: self._keys.edge_bytes]
        edge = (key.namespace, page) if parent is self.root else page
        leaf = self.node_type(parent, edge, piece, parent.end, parent.end + key.length - at, pages)
        leaf.priority = priority
        leaf.created = leaf.used = leaf.serial = self._tick()
        parent.children[edge] = leaf
        self._size += pages.numel() * self.page_size
        if self.config.eviction_policy == "tlru":
            for node in itertools.takewhile(lambda each: each.reach < leaf.end, parent.upward()):
                node.reach = leaf.end
                self._changed(node)
        self._changed(parent)
        self._changed(leaf)
        if len(self._stale) > _MAX_STALE:
            self._update_leaves()
        return leaf

    def _detach(self, leaf: Node) -> None:
        """Takes a leaf out of the tree.

        It drops the leaf's memory, as a stale heap entry or a caller may still name it.
        """
        parent = leaf.parent
        assert parent is not None
        del parent.children[leaf.edge]
        self._size -= leaf.pages.numel() * self.page_size
        leaf.parent, leaf.edge, leaf.key, leaf.pages = None, None, b"", self._no_slots
        self._changed(leaf)
        self._changed(parent)

    def inc_lock_ref(self, node: Node) -> Lock:
        path = node.path()
        check((path[0].parent if path else node) is self.root, "the node has left the tree")
        for each in path:
            each.locks += 1
            if each.locks == 1:
                self._protected += each.pages.numel() * self.page_size
                self._changed(each)
        self._held.add(lock := Lock(node))
        return lock

    def dec_lock_ref(self, node: Node, params: Lock, skip_swa: bool = False) -> None:
        self._check_lock(node, params, skip_swa)
        self._held.remove(params)
        while node.parent is not None:
            node.locks -= 1
            if not node.locks:
                self._protected -= node.pages.numel() * self.page_size
                self._changed(node)
            node = node.parent
