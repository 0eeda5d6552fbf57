"""Reads the nodes of SGLang's tree, from its Python core or from its Rust core."""

import os
import re
import tempfile
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from kvconform.contract.caches import NodeInfo
from kvconform.contract.tiers import TieredNodeInfo

_PRINTED_NODE = re.compile(r"^( *)\[(\d+)\] (\d+) full_lock=(\d+)", re.MULTILINE)


def as_list(slots: Tensor | None) -> list[int] | None:
    return None if slots is None else slots.tolist()


class PythonNodes:
    def __init__(self, tree: Any, kinds: Any) -> None:
        self._tree, self._kinds = tree, kinds

    def __iter__(self) -> Iterator[tuple[Any, int]]:
        """Each node but the root, with the position of its first unit."""
        waiting = [(child, 0) for child in self._tree.root_node.children.values()]
        while waiting:
            node, start = waiting.pop()
            waiting += [(child, start + len(node.key)) for child in node.children.values()]
            yield node, start

    def parent_of(self, node: int) -> Any:
        return self._tree.tree_core.node_by_id(node).parent.id

    def describe(self) -> list[NodeInfo]:
        return [self._describe(node, start) for node, start in self]

    def describe_tiers(self) -> list[TieredNodeInfo]:
        parts = [(start, node.component_data[self._kinds.FULL]) for node, start in self]
        return [
            TieredNodeInfo(
                start, as_list(part.value), part.lock_ref, as_list(part.host_value), part.host_lock_ref, False
            )
            for start, part in parts
        ]

    def _describe(self, node: Any, start: int) -> NodeInfo:
        info = NodeInfo(start, [], 0)
        for kind in self._tree.tree_components:
            part = node.component_data[kind]
            if kind == self._kinds.FULL:
                info = info._replace(slots=as_list(part.value) or [], locks=part.lock_ref)
            elif kind == self._kinds.SWA:
                info = info._replace(swa_slots=as_list(part.value), swa_locks=part.lock_ref)
            else:
                state = None if part.value is None else int(part.value)
                info = info._replace(mamba_slot=state, mamba_locks=part.lock_ref)
        return info


class RustNodes:
    """The Rust core hands out no nodes. It prints their ids, lengths and locks, and gives the slots of an id.

    It does not show a node's window locks, state locks or host locks. Those are counted here, from the locks that the
    core has granted. The suite holds those counts against the core's own protected sizes.
    """

    def __init__(self, tree: Any, kinds: Any) -> None:
        self._core, self._kinds, self._sides = tree.tree_core, kinds, tree.tree_components
        self._window = tree.sliding_window_size if kinds.SWA in self._sides else 0
        self._side_locks: list[tuple[int, Any, int]] = []
        """Each lock's node, its receipt, and the first position that it covers on the second side."""
        self._host_locks: list[tuple[int, int]] = []
        """Each host lock's node, and where that started when it was locked."""
        if len(self._sides) > 1:
            self._follow_locks()
        if self._core.enable_hicache:
            self._follow_host_locks()

    def _follow_host_locks(self) -> None:
        core = self._core
        take, release, reset = core.inc_host_lock_ref, core.dec_host_lock_ref, core.reset
        receipts: list[tuple[int, Any]] = []

        def inc_host_lock_ref(node: int) -> Any:
            result = take(node)
            if not core.is_root(node) and (core.is_backuped(node) or core.is_write_back):
                receipts.append((node, result.to_dec_params()))
                self._host_locks.append((node, core.collect_path_info([node])[0][-1].path_start))
            return result

        def dec_host_lock_ref(node: int, receipt: Any) -> Any:
            if (node, receipt) in receipts:
                at = receipts.index((node, receipt))
                del receipts[at], self._host_locks[at]
            return release(node, receipt)

        def reset_both() -> None:
            reset()
            del receipts[:], self._host_locks[:]

        core.inc_host_lock_ref, core.dec_host_lock_ref, core.reset = inc_host_lock_ref, dec_host_lock_ref, reset_both

    def _follow_locks(self) -> None:
        core = self._core
        take, release, release_window, reset = core.inc_lock_ref, core.dec_lock_ref, core.dec_swa_lock_only, core.reset

        def inc_lock_ref(node: int, *rest: Any) -> Any:
            result = take(node, *rest)
            (path,) = core.collect_path_info([node])
            starts = [each.path_start for each in path if path[-1].path_end - each.path_start >= self._window]
            self._side_locks.append((node, result.to_dec_params(), max(starts, default=0)))
            return result

        def forget(node: int, receipt: Any) -> None:
            self._side_locks.remove(next(lock for lock in self._side_locks if lock[:2] == (node, receipt)))

        def dec_lock_ref(node: int, receipt: Any, skip_swa: bool = False) -> Any:
            result = release(node, receipt, skip_swa)
            if not skip_swa:
                forget(node, receipt)
            return result

        def dec_swa_lock_only(node: int, receipt: Any) -> Any:
            result = release_window(node, receipt)
            forget(node, receipt)
            return result

        def reset_both() -> None:
            reset()
            self._side_locks.clear()

        core.inc_lock_ref, core.dec_lock_ref = inc_lock_ref, dec_lock_ref
        core.dec_swa_lock_only, core.reset = dec_swa_lock_only, reset_both

    def __iter__(self) -> Iterator[tuple[int, int, int]]:
        """The id of each node but the root, the position of its first unit, and its locks."""
        ends: dict[int, int] = {}
        for number, (indent, node, length, locks) in enumerate(_PRINTED_NODE.findall(self._printed())):
            start = ends.get(len(indent) - 2, 0)
            ends[len(indent)] = start + int(length)
            if number:
                yield int(node), start, int(locks)

    def parent_of(self, node: int) -> Any:
        return self._core.collect_path_info([node])[0][-1].parent_id

    def _printed(self) -> str:
        with tempfile.TemporaryFile() as file:
            stdout = os.dup(1)
            os.dup2(file.fileno(), 1)
            try:
                self._core.pretty_print()
            finally:
                os.dup2(stdout, 1)
                os.close(stdout)
            file.seek(0)
            return file.read().decode()

    def describe(self) -> list[NodeInfo]:
        kinds, value = self._kinds, self._core.get_component_device_value
        if kinds.SWA in self._sides:
            locked = self._covered([(node, first) for node, _, first in self._side_locks])
        else:
            locked = [node for node, _, _ in self._side_locks]
        nodes = []
        for node, start, locks in self:
            info = NodeInfo(start, as_list(value(node, kinds.FULL)) or [], locks)
            if kinds.SWA in self._sides:
                info = info._replace(swa_slots=as_list(value(node, kinds.SWA)), swa_locks=locked.count(node))
            elif kinds.MAMBA in self._sides:
                state = value(node, kinds.MAMBA)
                info = info._replace(mamba_slot=None if state is None else int(state), mamba_locks=locked.count(node))
            nodes.append(info)
        return nodes

    def describe_tiers(self) -> list[TieredNodeInfo]:
        locked, nodes = self._covered(self._host_locks), []
        for node, start, locks in self:
            slots = as_list(self._core.get_component_device_value(node, self._kinds.FULL))
            on_host = self._core.build_storage_backup_spec(node, False)
            host_slots = on_host and on_host.host_value.tolist()
            nodes.append(TieredNodeInfo(start, slots, locks, host_slots, locked.count(node), False))
        return nodes

    def _covered(self, locks: list[tuple[int, int]]) -> list[int]:
        """Lists, for each lock, its node and the ancestors that lie from its first position on."""
        paths = zip(self._core.collect_path_info([node for node, _ in locks]), locks, strict=True)
        return [each.node_id for path, (_, first) in paths for each in path if each.path_start >= first]


def nodes_of(tree: Any, kinds: Any) -> PythonNodes | RustNodes:
    return (RustNodes if "Rust" in type(getattr(tree, "tree_core", None)).__name__ else PythonNodes)(tree, kinds)
