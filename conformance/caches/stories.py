"""Short stories with literal numbers. They bind the reference too."""

from collections.abc import Iterator, Sequence
from typing import Any

from kvconform.conformance.caches import operations as op
from kvconform.conformance.caches.components import CHUNK, MAMBA_RADIX, RADIX, SWA_RADIX
from kvconform.conformance.kit import Examples, step
from kvconform.engine.scenario import Call, Case


def _put(tokens: list[int], slots: list[int], **fields: Any) -> list[Call]:
    """Allocates exactly these slots, and inserts a key that is new."""
    return [step(op.Alloc(len(slots)), slots), step(op.Insert(tokens, slots, **fields))]


def _match(tokens: list[int], slots: list[int], walked: int | None = None, name: str | None = None, **key: Any) -> Call:
    due = {"indices": slots, "full_kv_hit_length": len(slots) if walked is None else walked}
    return step(op.MatchPrefix(tokens, **key), due, name)


def _node(start: int, slots: list[int], locks: int = 0, **side: Any) -> dict[str, Any]:
    return {"start": start, "slots": slots, "locks": locks, **side}


_RADIX = Examples(RADIX, {"size": 16, "page_size": 1})
_WINDOW = Examples(SWA_RADIX, {"size": 16, "size_swa": 16, "page_size": 1, "sliding_window_size": 2})
_STATES = Examples(MAMBA_RADIX, {"size": 16, "page_size": 1, "mamba_size": 3, "mamba_chunk_size": 2})


def cases() -> Iterator[Case]:
    yield from _tree_stories()
    yield from _eviction_stories()
    yield from _window_stories()
    yield from _state_stories()
    for rule, order in (("segment", [8, 9, 6, 7]), ("sorted", [6, 7, 8, 9])):
        yield _RADIX.story(
            f"duplicates-{rule}",
            *_put([1, 2, 3, 4], [2, 3, 4, 5]),
            step(op.Alloc(4), [6, 7, 8, 9]),
            step(op.Insert([1, 2, 3, 4], [8, 9, 6, 7])),
            step(op.Alloc(4), order),
            level="standard",
            size=8,
            page_size=2,
            duplicate_rule=rule,
        )
    yield _RADIX.story(
        "a-path-outlasts-a-split-and-is-no-use-of-its-nodes",
        *_put([1, 2, 3], [1, 2, 3]),
        _match([1, 2, 3], [1, 2, 3], name="n"),
        step(op.IncLockRef("n"), name="lock"),
        _match([1], [1]),
        *_put([9], [4]),
        step(op.PathDeviceIndices("lock"), [1, 2, 3]),
        step(op.DecLockRef("lock")),
        step(op.Evict(1), {"num_tokens": 2}),
        checkpoint_rule="checkpoint",
    )
    steps = [
        step(op.Alloc(4), [2, 3, 4, 5]),
        step(op.Insert([1, 2, 3, 4], [2, 3, 4, 5]), {"prefix_len": 0}, tree=[], evictable_size=0),
        _match([1, 2, 3, 4], [], name="nothing"),
        step(op.IncLockRef("nothing"), name="lock", protected_size=0),
        step(op.DecLockRef("lock")),
        step(op.Evict(4), {"num_tokens": 0}, available_size=4),
        step(op.Free([2, 3, 4, 5]), available_size=8),
    ]
    yield Examples(CHUNK).story("it-keeps-nothing", *steps, size=8, page_size=2)


def _tree_stories() -> Iterator[Case]:
    yield _RADIX.story(
        "a-match-splits-at-a-page-edge",
        *_put([1, 2, 3, 4, 5, 6, 7], [2, 3, 4, 5, 6, 7]),
        _match([1], []),
        _match([1, 9, 3, 4], []),
        step(op.Evict(0), {"num_tokens": 0}, tree=[_node(0, [2, 3, 4, 5, 6, 7])]),
        _match([1, 2, 3, 9, 5, 6], [2, 3]),
        step(op.Evict(0), {"num_tokens": 0}, tree=[_node(0, [2, 3]), _node(2, [4, 5, 6, 7])]),
        _match([1, 2, 3, 4, 5, 6, 7, 8], [2, 3, 4, 5, 6, 7]),
        page_size=2,
    )
    yield _RADIX.story(
        "duplicates-go-back-node-by-node",
        *_put([1, 2, 3, 4], [2, 3, 4, 5]),
        _match([1, 2], [2, 3]),
        step(op.Alloc(6), [6, 7, 8, 9, 10, 11]),
        step(op.Insert([1, 2, 3, 4, 5, 6], [6, 7, 8, 9, 10, 11]), {"prefix_len": 4}, evictable_size=6),
        step(op.Alloc(4), [8, 9, 6, 7]),
        _match([1, 2, 3, 4, 5, 6], [2, 3, 4, 5, 10, 11]),
        page_size=2,
    )
    yield _RADIX.story(
        "namespaces-share-nothing",
        *_put([1, 2], [1, 2]),
        *_put([1, 2], [3, 4], extra_key="a"),
        *_put([1, 2], [5, 6], cache_salt="a"),
        *_put([1, 2], [7, 8], extra_key="a", cache_salt="b"),
        _match([1, 2], [3, 4], extra_key="a"),
        _match([1, 2], [5, 6], cache_salt="a"),
        _match([1, 2], [7, 8], extra_key="a", cache_salt="b"),
        _match([1, 2], [], extra_key="ab"),
        _match([1, 2], [1, 2]),
    )
    yield _RADIX.story(
        "an-eagle-unit-is-a-pair",
        *_put([1, 2, 3, 4], [1, 2, 3]),
        _match([1], []),
        _match([1, 2, 3, 9], [1, 2]),
        _match([1, 2, 3, 4], [1, 2, 3]),
        _match([1, 9, 3], []),
        is_eagle=True,
    )
    yield _RADIX.story(
        "every-bit-of-a-token-counts",
        *_put([5, 7, -1], [1, 2, 3]),
        _match([5 + 2**32], []),
        _match([5, 7 + 2**56], [1]),
        _match([5, 7, -2], [1, 2]),
    )
    long_key, long_row = list(range(4096)), list(range(4, 4100))
    yield _RADIX.story(
        "a-split-pins-no-memory",
        *_put(long_key, long_row),
        _match(long_key[:4], long_row[:4]),
        step(op.Evict(1), {"num_tokens": 4092}),
        step(op.PinnedBytes(), 0, evictable_size=4),
        level="standard",
        size=4096,
        page_size=4,
    )
    chain = list(range(1, 1201))
    yield _RADIX.story(
        "a-chain-deeper-than-the-call-stack",
        *_put(chain, chain),
        step(op.MatchEveryPrefix(chain)),
        _match(chain, chain, name="leaf"),
        step(op.IncLockRef("leaf"), name="lock", protected_size=1200),
        step(op.DecLockRef("lock")),
        step(op.Evict(2), {"num_tokens": 2}),
        level="standard",
        size=1200,
    )


def _eviction_stories() -> Iterator[Case]:
    yield _RADIX.story(
        "a-lock-survives-a-split",
        *_put([1, 2, 3], [1, 2, 3]),
        *_put([4, 5], [4, 5]),
        _match([1, 2], [1, 2], name="node"),
        step(op.IncLockRef("node"), name="lock", protected_size=2, evictable_size=3),
        _match([1], [1]),
        step(op.Evict(9), {"num_tokens": 3}, tree=[_node(0, [1], 1), _node(1, [2], 1)]),
        step(op.DecLockRef("lock"), protected_size=0, evictable_size=2),
        step(op.Evict(2), {"num_tokens": 2}, tree=[]),
    )
    yield _RADIX.story(
        "a-split-keeps-the-created-stamp",
        *_put([1, 2], [1, 2]),
        *_put([3], [3]),
        _match([1], [1]),
        step(op.Evict(2), {"num_tokens": 2}, tree=[_node(0, [3])]),
        eviction_policy="fifo",
    )
    yield _RADIX.story(
        "a-split-renews-both-halves",
        *_put([1, 2], [1, 2]),
        *_put([3, 4], [3, 4]),
        _match([1], [1]),
        step(op.Evict(1), {"num_tokens": 2}, tree=[_node(0, [1]), _node(1, [2])]),
    )
    # Leaf k has token k and slot k. Their hits are 3, 1, 2, 0, their priorities 2, 0, 1, 1, and 3 was used last.
    four_leaves = [
        *_put([1], [1], priority=2),
        *_put([2], [2]),
        *_put([3], [3]),
        *_put([4], [4], priority=1, chunked=True),
    ]
    four_leaves += [*_put([1], [5]), *_put([1], [5]), *_put([3], [5], priority=1)]
    four_leaves += [_match([leaf], [leaf]) for leaf in (1, 2, 4, 3)]
    orders = {
        "lru": [1, 2, 4, 3],
        "mru": [3, 4, 2, 1],
        "fifo": [1, 2, 3, 4],
        "filo": [4, 3, 2, 1],
        "lfu": [4, 2, 3, 1],
        "priority": [2, 4, 3, 1],
        "slru": [2, 4, 1, 3],
    }
    for policy, order in orders.items():
        ending = [step(op.Evict(4), {"num_tokens": 4}), step(op.Alloc(5), [5, *order])]
        yield _RADIX.story(f"order-of-{policy}", *four_leaves, *ending, size=5, eviction_policy=policy)


def _window_stories() -> Iterator[Case]:
    def freed(slots: int, window_slots: int) -> dict[str, int]:
        return {"num_tokens": slots, "swa_num_tokens": window_slots}

    key = [1, 2, 3, 4, 5]
    last_window = _node(3, [4, 5], 1, swa_slots=[4, 5], swa_locks=1)
    locked_tombstone: Sequence[Call] = [
        *_put(key, key),
        _match(key, key, name="leaf"),
        step(op.IncLockRef("leaf"), name="lock", protected_size=5, swa_protected_size=2, swa_evictable_size=3),
        step(op.Evict(0, 1), freed(0, 3), tree=[_node(0, [1, 2, 3], 1, swa_slots=None, swa_locks=0), last_window]),
    ]
    yield _WINDOW.story(
        "a-match-needs-a-whole-window",
        *locked_tombstone,
        _match([1, 2, 3], [], walked=3),
        _match([1, 2, 3, 4], [], walked=4),
        _match(key, key),
        step(op.DecSwaLockOnly("lock"), swa_protected_size=0, protected_size=5),
        step(op.Evict(9, 9), freed(0, 2), swa_available_size=16),
        step(op.DecLockRef("lock"), evictable_size=5),
        step(op.Evict(9), freed(5, 0), full_available_size=16),
    )
    yield _WINDOW.story(
        "a-locked-tombstone-keeps-its-slots",
        *locked_tombstone,
        step(op.Alloc(3), [6, 7, 8]),
        step(
            op.Insert([1, 2, 3], [6, 7, 8]),
            {"prefix_len": 3},
            tree=[_node(0, [1, 2, 3], 1, swa_slots=[6, 7, 8], swa_locks=0), last_window],
            full_available_size=11,
        ),
        step(op.DecLockRef("lock"), swa_evictable_size=5),
    )
    yield _WINDOW.story(
        "an-unlocked-tombstone-takes-the-callers-slots",
        step(op.Alloc(6), [1, 2, 3, 4, 5, 6]),
        step(op.FreeSwa([1, 2, 3, 4])),
        step(op.Insert([1, 2, 3], [1, 2, 3], swa_evicted_seqlen=3), {"prefix_len": 0}, swa_evictable_size=0),
        _match([1, 2, 3], [], walked=3),
        step(op.Insert([1, 2, 3], [4, 5, 6], swa_evicted_seqlen=1), {"prefix_len": 3}, full_available_size=13),
        _match([1, 2, 3], [1, 5, 6]),
    )
    yield _WINDOW.story(
        "a-removed-leaf-counts-on-both-sides",
        *_put([1, 2], [1, 2]),
        *_put([3, 4], [3, 4]),
        *_put([5, 6], [5, 6]),
        step(op.Evict(1, 2), freed(2, 2)),
        step(op.EvictForAlloc(0, 1), freed(2, 2), tree=[_node(0, [5, 6], swa_slots=[5, 6], swa_locks=0)]),
    )


def _state_stories() -> Iterator[Case]:
    def match(tokens: list[int], slots: list[int], walked: int, branching: int | None) -> Call:
        due = {"indices": slots, "full_kv_hit_length": walked, "mamba_branching_seqlen": branching}
        return step(op.MatchPrefix(tokens), due, "best")

    two_states = [
        step(op.MambaAlloc(3), [1, 2, 3]),
        *_put([1], [1], mamba_slot=1),
        *_put([1, 2, 3, 4], [2, 3, 4, 5], mamba_slot=2),
    ]
    yield _STATES.story(
        "a-match-ends-at-a-state",
        *two_states,
        match([1, 2, 3, 9], [1], walked=3, branching=2),
        match([1, 2, 3, 4], [1, 3, 4, 5], walked=4, branching=None),
        step(op.Alloc(1), [6]),
        step(op.Insert([1], [6], mamba_slot=3), {"prefix_len": 1, "mamba_exist": True}),
        step(op.Insert([], [], mamba_slot=3), {"prefix_len": 0, "mamba_exist": True}),
        step(op.MambaFree([3]), mamba_available_size=1, mamba_evictable_size=2),
    )
    yield _STATES.story(
        "a-lock-holds-one-state",
        *two_states,
        match([1, 2, 3, 4], [1, 3, 4, 5], walked=4, branching=None),
        step(op.IncLockRef("best"), name="lock", mamba_protected_size=1, mamba_evictable_size=1),
        step(op.Evict(mamba_num=2), {"num_tokens": 0, "mamba_num": 1}, protected_size=4),
        match([1, 2], [], walked=2, branching=2),
        step(op.DecLockRef("lock"), mamba_protected_size=0),
        step(op.EvictForAlloc(mamba_num=1), {"num_tokens": 2, "mamba_num": 1}, evictable_size=2),
        step(op.MambaAlloc(2), [1, 2]),
    )
