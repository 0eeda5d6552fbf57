"""What makes a call on a prefix cache or the page hash legal. Each function raises IllegalCallError or does nothing.

A cache passes some calls on to its allocator and its request table, whose preconditions then apply too.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from kvconform.contract.allocators import Segment
from kvconform.contract.caches import EvictParams, InsertParams, MatchPrefixParams
from kvconform.contract.caches.configs import MambaRadixConfig
from kvconform.contract.caches.requests import ReqKv
from kvconform.contract.pools import ReqToTokenPool
from kvconform.reference.allocators.base import Allocator
from kvconform.reference.allocators.mamba import MambaAllocator
from kvconform.reference.indices import as_list
from kvconform.reference.preconditions import require, require_distinct, require_within

if TYPE_CHECKING:
    from kvconform.reference.caches.base import Cache, Lock
    from kvconform.reference.caches.mamba_radix import MambaRadixCache
    from kvconform.reference.caches.node import Key, Node
    from kvconform.reference.caches.radix import RadixCache
    from kvconform.reference.caches.swa_radix import SwaRadixCache

# Every cache


def dec_lock_ref(cache: Cache, node: Node, lock: Lock, skip_swa: bool) -> None:
    _held(cache, node, lock)
    require(skip_swa == lock.window_released, "skip_swa must say whether the window part was released")


def _held(cache: Cache, node: Node, lock: Lock) -> None:
    require(lock in cache.held_locks and lock.node is node, "this lock is not held on this node")


def has_row(kv: ReqKv, table: ReqToTokenPool | None) -> None:
    require(kv.req_pool_idx is not None and table is not None, "the request holds no row")


def free_kv_row(kv: ReqKv, row_length: int, ranges: Sequence[tuple[int, int]]) -> None:
    """The ranges ascend, do not overlap, and lie after the part of the row that the tree owns."""
    reached = kv.cache_protected_len
    for start, end in ranges:
        require(
            reached <= start and end <= row_length,
            f"range [{start}, {end}) is out of order, or outside the request's own part of its row",
        )
        reached = end


def slide_window(kv: ReqKv, window_start: int) -> None:
    require(
        window_start <= kv.kv_committed_len,
        f"the window would start at {window_start}, past the computed part of the row",
    )


def free_both_sides(dead: list[Segment], alive: list[Segment], swa_evicted_seqlen: int, allocator: Allocator) -> None:
    """A call that frees slots on both sides of `swa_evicted_seqlen` needs that position to start a page."""
    if dead and alive:
        require(swa_evicted_seqlen % allocator.page_size == 0, f"swa_evicted_seqlen {swa_evicted_seqlen} splits a page")


# cache.radix


def key_tokens(tokens: list[int]) -> None:
    require_within([min(tokens, default=0), max(tokens, default=0)], -(2**63), 2**63 - 1, "token")


def in_tree(cache: RadixCache, node: Node) -> None:
    require(node is cache.root or node in cache.nodes(), "the node is no longer in the tree")


def insert(cache: RadixCache, key: Key, row: list[int], params: InsertParams) -> None:
    """The row starts with `prev_prefix_len` slots of a locked match, and goes on in whole pages of the caller's."""
    page, prev = cache.page_size, params.prev_prefix_len
    require(len(row) == len(key.units), f"value has {len(row)} slots for a key of {len(key.units)} units")
    require(prev >= 0 and prev % page == 0, f"prev_prefix_len {prev} is not a whole number of pages")
    locked = [slot for node, shared in cache.overlaps(key, cache.root) if node.locks for slot in node.slots[:shared]]
    require(row[:prev] == locked[:prev], f"the first {prev} slots are not those of a locked match")

    own = row[prev:]
    for at in range(0, len(own), page):
        first = own[at] // page * page
        require(own[at : at + page] == [*range(first, first + page)], f"slot {own[at]} does not start a whole page")
    firsts = own[::page]
    require_distinct(firsts, "slot")
    known = set(firsts).intersection(slot for node in cache.nodes() for slot in node.slots[::page])
    require(not known, f"slot {min(known, default=0)} is in the tree already")
    if isinstance(cache.token_to_kv_pool_allocator, Allocator):
        cache.token_to_kv_pool_allocator.check_free(firsts)


def evict(params: EvictParams) -> None:
    require(min(params) >= 0, f"an amount to evict is negative: {min(params)}")


# cache.swa_radix


def swa_insert(cache: SwaRadixCache, key: Key, row: list[int], params: InsertParams) -> None:
    """Of the caller's own slots, exactly those from `swa_evicted_seqlen` on have window slots."""
    insert(cache, key, row, params)
    prev, evicted = params.prev_prefix_len, params.swa_evicted_seqlen
    require(
        evicted >= 0 and evicted % cache.page_size == 0, f"swa_evicted_seqlen {evicted} is not a whole number of pages"
    )
    for position, peer in enumerate(cache.peers_of(row[prev:]), prev):
        require(
            (peer == 0) == (position < evicted),
            f"position {position} has {'a' if peer else 'no'} window slot, but swa_evicted_seqlen is {evicted}",
        )


def dec_swa_lock_only(cache: SwaRadixCache, node: Node, lock: Lock) -> None:
    _held(cache, node, lock)
    require(not lock.window_released, "the window part of this lock is released already")


# cache.mamba_radix


def mamba_match(cache: MambaRadixCache, params: MatchPrefixParams) -> None:
    if params.cow_mamba:
        require(None not in (params.req, cache.req_to_token_pool), "a copy needs a request and a table")


def mamba_insert(cache: MambaRadixCache, key: Key, row: list[int], params: InsertParams) -> None:
    """The insert also brings exactly one state slot, which is the caller's."""
    insert(cache, key, row, params)
    states = [] if params.mamba_value is None else as_list(params.mamba_value)
    require(len(states) == 1, f"an insert needs one state slot, not {len(states)}")
    require(all(node.state != states[0] for node in cache.with_state), f"state slot {states[0]} is in the tree already")
    if isinstance(cache.mamba_allocator, MambaAllocator):
        cache.mamba_allocator.check_free(states)


def tracking_table(config: MambaRadixConfig, table: Any) -> None:
    if config.mamba_track_interval is not None and table is not None:
        require(table.enable_mamba_extra_buffer, "mamba_track_interval needs a table with the extra buffer")


def has_state(kv: ReqKv) -> None:
    require(kv.mamba_pool_idx is not None, "the request holds no state slot")


# storage.page_hash


def hashed_tokens(token_ids: Sequence[int]) -> None:
    require_within(token_ids, 0, 2**32 - 1, "token")


def digest(text: str) -> None:
    require(re.fullmatch("[0-9a-fA-F]{64}", text) is not None, f"{text[:80]!r} is not 64 hex digits")
