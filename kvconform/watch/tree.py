"""Follows a prefix tree: which pages it has, and the locks on it."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvconform.watch import rules
from kvconform.watch.findings import Moment
from kvconform.watch.journal import Array, Journal, Reading, id_of
from kvconform.watch.pages import Pages
from kvconform.watch.taps import Taps

_CREDIT_OF_A_STEP, _FREE_READ = 64, 2048
"""A read of the whole tree costs by its slots. Each step earns so many, and a tree of up to the second needs none."""


@dataclass
class LockedNode:
    path: Reading
    """The first slot of each page from the root to the node."""
    locks: list[Moment] = field(default_factory=list)
    num_leaked: int = 0


class TreeWatch:
    """The ledger learns the tree's pages from the path of each insert and lock, and from the frees.

    It holds their number against the tree's own sizes in each batch, and reads the whole tree only if they differ, or
    as often as the tree's size allows.
    """

    def __init__(self, tree: Any, pages: Pages, journal: Journal, taps: Taps) -> None:
        self._tree, self._pages, self._journal = tree, pages, journal
        self._path = _path_reader(tree)
        side = "full_" * bool(tree.supports_swa() or tree.supports_mamba())
        self._evictable, self._protected = (
            getattr(tree, f"{side}{kind}_size", getattr(tree, f"{kind}_size")) for kind in ("evictable", "protected")
        )
        self.nodes: dict[Any, LockedNode] = {}
        self.has_changed = False
        """A lock was taken or released since the last check."""
        self._released: dict[Any, Moment] = {}
        self._evicted: Moment | None = None
        self._credit, self._is_read = 0, True
        self._unlocked: set[str | None] = set()
        """The running requests that have been reported for having no lock."""
        self._protected_surplus: int
        self._is_unbalanced: bool
        self._apply_reset(None)
        observers = {"insert": self._insert, "inc_lock_ref": self._lock, "dec_lock_ref": self._unlock}
        taps.add(tree, {**observers, "reset": self._reset, "evict": self._evict, "evict_for_alloc": self._evict})

    # The taps

    def _insert(self, *_: Any, **__: Any) -> Callable[[Any], None]:
        self._is_read = False

        def after(result: Any) -> None:
            if (node := getattr(result, "last_device_node", None)) is not None:
                self._journal.later(self._adopt, self._read_path(node))

        return after

    def _evict(self, *_: Any, **__: Any) -> None:
        self._evicted, self._is_read = self._journal.moment(of_a_request=False), False

    def _lock(self, *args: Any, **kwargs: Any) -> Callable[[Any], None]:
        node, moment = _node_of_a_call(args, kwargs), self._journal.moment()

        def after(_: Any) -> None:
            self._journal.status.locks += 1
            self.has_changed, is_first = True, node not in self.nodes
            if is_first:
                self.nodes[node] = LockedNode(self._read_path(node))
            self.nodes[node].locks.append(moment)
            self._journal.later(self._apply_lock, self.nodes[node].path, int(is_first), moment, None, self._protected())

        return after

    def _unlock(self, *args: Any, **kwargs: Any) -> Callable[[Any], None] | None:
        node, moment = _node_of_a_call(args, kwargs), self._journal.moment()
        if (locked := self.nodes.get(node)) is None:
            if node != self._root():  # Releasing the root changes nothing.
                self._journal.later(self._apply_stray_unlock, moment)
            return None
        self.has_changed, self._released[node], took = True, moment, None
        if locked.locks:
            took = next((lock for lock in locked.locks if lock.request == moment.request), locked.locks[0])
            locked.locks.remove(took)
        else:
            locked.num_leaked -= 1
        if is_last := not locked.locks and not locked.num_leaked:
            del self.nodes[node]
        return lambda _: self._journal.later(self._apply_lock, locked.path, -is_last, took, moment, self._protected())

    def _reset(self) -> None:
        self.nodes.clear()
        self._journal.later(self._apply_reset, self._journal.moment())

    def _root(self) -> Any:
        return self._tree.root_node_handle() if hasattr(self._tree, "root_node_handle") else self._tree.root

    def _read_path(self, node: Any) -> Reading:
        return self._journal.read(self._path(node)[:: self._pages.page_size])

    # The ledger's side

    def _adopt(self, path: Reading) -> None:
        pages, listed = self._pages, self._pages.of(path.values)
        new = listed[~pages.in_tree[listed]]
        pages.report_each(rules.TWO_OWNERS, new[~pages.used[new]], "{} in the tree, and free", by_loser=True)
        pages.set_in_tree(np.unique(new), True)
        pages.left_tree[new] = False

    def _apply_lock(self, path: Reading, change: int, took: Moment | None, lost: Moment | None, protected: int) -> None:
        if change:
            listed = self._pages.of(path.values)
            self._num_locked += change * int(np.count_nonzero(self._locked[listed] == (change < 0)))
            self._locked[listed] += change
        surplus, self._protected_surplus = self._protected_surplus, protected - self._num_locked * self._pages.page_size
        if surplus != self._protected_surplus and not (self._pages.is_corrupt or self._is_unbalanced):
            rule = rules.LOCK_LEAK if self._protected_surplus > surplus else rules.LOCK_MISSING
            message = f"the tree protects {protected} slots, and its locks cover {protected - self._protected_surplus}"
            request = (lost and lost.request) or (took and took.request) or None
            self._journal.report(rule, request, message, took=took, lost=lost)
            self._is_unbalanced = True

    def _apply_stray_unlock(self, moment: Moment) -> None:
        self._is_unbalanced = True
        self._journal.report(rules.LOCK_MISSING, moment.request, "a lock is released that is not held", lost=moment)

    def _apply_reset(self, moment: Moment | None) -> None:
        self._drop(np.flatnonzero(self._pages.in_tree), moment)
        self._locked = np.zeros(self._pages.count + 1, np.int32)
        """For each page, the number of locked nodes at or below it."""
        self._num_locked = self._protected_surplus = self._size_surplus = 0
        self._is_unbalanced = False
        """The tree's lock counts are known to be wrong, so its protected size says no more."""

    def _drop(self, listed: Array, moment: Moment | None) -> None:
        self._pages.set_in_tree(listed, False)
        self._pages.lost[listed] = moment
        self._pages.doubt(listed)

    # The checks

    def check_locks(self, running: list[Any], ended: dict[str | None, Moment]) -> None:
        """Holds the locks against those of the requests that have rows. `ended` says where others gave theirs back."""
        self.has_changed, released, self._released = False, self._released, {}
        wanted: defaultdict[Any, list[Any]] = defaultdict(list)
        for req in running:
            wanted[node_of(req)].append(req)
        for node, locked in self.nodes.items():
            if (surplus := len(locked.locks) - len(wanted.get(node, ()))) > 0:
                for lock in _unmatched(locked.locks, wanted.get(node, []))[0][:surplus]:
                    locked.locks.remove(lock)
                    locked.num_leaked += 1
                    text = f"its lock on a prefix of {len(locked.path.values)} pages is never released"
                    self._journal.report(rules.LOCK_LEAK, lock.request, text, took=lock, lost=ended.get(lock.request))
        reported, self._unlocked = self._unlocked, set()
        for node, reqs in wanted.items():
            locks, leaked = (self.nodes[node].locks, self.nodes[node].num_leaked) if node in self.nodes else ([], 0)
            if len(locks) + leaked < len(reqs) and reqs[0].kv.cache_protected_len:
                for request in _unmatched(locks, reqs)[1][: len(reqs) - len(locks) - leaked]:
                    self._unlocked.add(request)
                    if request not in reported:
                        lost, text = released.get(node), f"request {request} runs on the tree's pages with no lock"
                        self._journal.report(rules.LOCK_MISSING, (lost and lost.request) or request, text, lost=lost)

    def read_if_due(self) -> Reading | None:
        """`describe_nodes` waits for the device, so a tree that has only that call is not read on a schedule."""
        self._credit += _CREDIT_OF_A_STEP
        would_wait = hasattr(self._tree, "describe_nodes") and self._journal.device.type != "cpu"
        if self._is_read or would_wait or self._credit + _FREE_READ < self._size() + self._pages.count // 4:
            return None
        self._credit, self._is_read = 0, True
        return self._journal.read(self._all_slots())

    def check_pages(self, whole: Reading | None) -> None:
        pages, size = self._pages, self._size()
        if whole is None and size == pages.num_in_tree * pages.page_size + self._size_surplus:
            return
        slots = self._journal.read_now(self._all_slots()) if whole is None else whole.values
        times = np.bincount(pages.of(slots), minlength=pages.count + 1)
        self._drop(np.flatnonzero(pages.in_tree & (times == 0)), self._evicted)
        new = np.flatnonzero((times > 0) & ~pages.in_tree)
        freed = new[pages.left_tree[new] | ~pages.used[new]]
        pages.report_each(rules.TWO_OWNERS, freed, "{} freed, and still in the tree", by_loser=True)
        twice = np.flatnonzero(times > pages.page_size)
        pages.report_each(rules.TWO_OWNERS, twice, "{} in the tree twice")
        if len(freed) or len(twice):
            pages.corrupt(np.concatenate([freed, twice]))
        pages.set_in_tree(new, True)
        surplus = size - pages.num_in_tree * pages.page_size
        if surplus != self._size_surplus and size != len(slots) and not pages.is_corrupt:
            self._journal.report(rules.TREE_SIZE, None, f"the tree counts {size} slots, and has {len(slots)}")
        self._size_surplus = surplus

    def _size(self) -> int:
        return int(self._evictable() + self._protected())

    def _all_slots(self) -> Tensor:
        if hasattr(self._tree, "describe_nodes"):
            slots = [slot for node in self._tree.describe_nodes() for slot in node.slots]
            return torch.tensor(slots, dtype=torch.int64, device="cpu")
        values: Tensor = self._tree.all_values_flatten() if self._size() else torch.empty(0, dtype=torch.int64)
        return values


def node_of(req: Any) -> Any:
    """Gives the node that a request has locked."""
    return getattr(getattr(req, "lock", None), "node", req.last_node)


def _unmatched(locks: list[Moment], reqs: list[Any]) -> tuple[list[Moment], list[str | None]]:
    """Pairs each request with the newest lock that it took, and gives the locks and the requests that are left."""
    spare, lacking = [], [id_of(req) for req in reqs]
    for lock in reversed(locks):
        if lock.request in lacking:
            lacking.remove(lock.request)
        else:
            spare.append(lock)
    return spare[::-1], lacking


def _node_of_a_call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return args[0] if args else kwargs.get("node", kwargs.get("node_id"))


def _path_reader(tree: Any) -> Callable[[Any], Tensor]:
    """Gives a function from a node to the slots from the root to its end. It changes nothing in the tree."""
    if hasattr(tree, "path_device_indices"):
        return tree.path_device_indices  # type: ignore[no-any-return]
    if hasattr(getattr(tree, "tree_core", None), "collect_full_device_indices"):
        return lambda node: tree.tree_core.collect_full_device_indices(node, tree.root_node_handle())
    raise TypeError(f"{type(tree).__name__} has no path_device_indices")
