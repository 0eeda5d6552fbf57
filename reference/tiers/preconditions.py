"""What makes a call on a tiered cache or a store legal. Each function raises IllegalCallError or does nothing.

A tiered cache is a tree, so the preconditions of the caches apply too.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from kvconform.contract.caches import InsertParams
from kvconform.contract.caches.requests import Req
from kvconform.contract.tiers.configs import TieredConfig
from kvconform.contract.tiers.group import KV, PoolEntry, Slots
from kvconform.contract.tiers.stores import PageStore
from kvconform.reference.caches import preconditions as tree
from kvconform.reference.caches.node import Key
from kvconform.reference.indices import as_list
from kvconform.reference.preconditions import require, require_distinct, require_within
from kvconform.reference.tiers.node import TieredNode

if TYPE_CHECKING:
    from kvconform.reference.tiers.backup import StorageTier
    from kvconform.reference.tiers.retraction import Backup

# cache.tiered

in_tree = tree.in_tree


def new_cache(config: TieredConfig, store: PageStore | None, model: str) -> None:
    require(store is None or config.storage, "a store needs `storage` on in the config")
    named_model(store, model)


def named_model(store: PageStore | None, model: str) -> None:
    require(store is None or model != "", "a store needs `model=`, or other models would read these pages")


def insert(cache: StorageTier, key: Key, row: list[int], params: InsertParams) -> None:
    """With storage on, the page hash must also accept every token."""
    if cache.config.storage:
        tree.hashed_tokens(cache.tokens_of(key.units))
    tree.insert(cache, key, row, params)


def dec_lock_ref(locked_for: TieredNode | None, node: TieredNode) -> None:
    require(locked_for is node, "this lock is not held on this node")


def evict_host(num_tokens: int) -> None:
    require(num_tokens >= 0, f"the amount to evict is negative: {num_tokens}")


def prefetch(cache: StorageTier, anchor: TieredNode, key: Key) -> None:
    in_tree(cache, anchor)
    require(anchor is cache.root or anchor.namespace == key.namespace, "the node is of another namespace")


# Retraction to a host pool


def computed(req: Req, length: int) -> None:
    require(0 < length <= req.kv.kv_committed_len, f"the row does not have {length} computed positions to save")


def whole_window(window_slots: list[int]) -> None:
    require(0 not in window_slots, "a position inside the window has no window slot")


def held_backup(backup: Backup, held: list[Backup]) -> None:
    require(backup in held, "this cache does not hold that backup")


def restore_lengths(backup: Backup, sides: Slots) -> None:
    saved, present = ([len(slots) for slots in each.values()] for each in (backup.host_slots, sides))
    require(saved == present, f"the backup has {saved} slots, and the request {present}")


# tiers.controller


def whole_pages(entries: Sequence[PoolEntry], slots: Slots, sizes: Mapping[str, range]) -> None:
    """Each name is of a pool with slots of its own, and its slots are distinct whole pages in that pool's range."""
    page_sizes = {entry.name: entry.page_size for entry in entries if entry.indices_from_pool == entry.name}
    for name, indices in slots.items():
        require(name in page_sizes, f"{name} is not a pool with slots of its own")
        given, page = as_list(indices), page_sizes[name]
        whole = [first - first % page + offset for first in given[::page] for offset in range(page)]
        require(given == whole, f"the slots of {name} are not whole pages")
        require_within(given, sizes[name].start, sizes[name].stop - 1, f"slot of {name}")
        require_distinct(given, f"slot of {name}")


def stored_pages(entries: Sequence[PoolEntry], slots: Slots, keys: Sequence[str], reading: bool) -> None:
    """A read needs slots for exactly what each pool needs. A write may leave out any pool but the KV."""
    digests(keys)
    for entry in entries:
        name = entry.indices_from_pool
        pages = len(slots.get(name, ())) // entry.page_size
        if reading or name == KV:
            due = min(entry.trailing_pages or len(keys), len(keys))
            require(pages == due, f"{len(keys)} keys need {due} pages of {name}, not {pages}")
        require(pages <= len(keys), f"there are {len(keys)} keys for {pages} pages of {name}")


# storage.store and storage.files

DIGEST = re.compile("[0-9a-f]{64}")


def digests(keys: Sequence[str]) -> None:
    for key in keys:
        require(DIGEST.fullmatch(key) is not None, f"key {key[:80]!r} is not 64 lowercase hex digits")


def batch_set(keys: Sequence[str], pages: Sequence[bytes]) -> None:
    digests(keys)
    require(len(keys) == len(pages), f"there are {len(keys)} keys for {len(pages)} pages")
