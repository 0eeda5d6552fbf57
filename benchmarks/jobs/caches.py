"""The trees and the page hash."""

from array import array
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from kvconform.adapters.sglang.caches.direct import direct
from kvconform.benchmarks.job import Job, Trial, create
from kvconform.contract import Backend
from kvconform.contract.caches import EvictParams, MatchPrefixParams, RadixKey
from kvconform.contract.caches.configs import CacheConfig, MambaRadixConfig, PageHashConfig, RadixConfig, SwaRadixConfig
from kvconform.contract.tiers import InitLoadBackParams
from kvconform.contract.tiers.configs import TieredConfig

PAGE, KEY_TOKENS = 64, 1024

TREES: dict[str, Callable[[int], CacheConfig]] = {
    "cache.radix": lambda keys: RadixConfig(size=2 * keys * KEY_TOKENS, page_size=PAGE),
    "cache.swa_radix": lambda keys: SwaRadixConfig(
        size=2 * keys * KEY_TOKENS, size_swa=2 * keys * KEY_TOKENS, page_size=PAGE, sliding_window_size=256
    ),
    "cache.mamba_radix": lambda keys: MambaRadixConfig(size=2 * keys * KEY_TOKENS, page_size=PAGE, mamba_size=2 * keys),
}


def _keys(count: int) -> list["array[int]"]:
    """Each has one of four system prompts, a document that about four keys share, and a question of its own."""
    random, quarter = np.random.default_rng(0), np.arange(KEY_TOKENS // 4)
    documents = random.integers(0, count // 4 + 1, count)
    blocks = np.stack([documents % 4, 4 + documents, 4 + documents, 5 + count + np.arange(count)], axis=1)
    tokens = (blocks[:, :, None] * len(quarter) + quarter).reshape(count, -1)
    return [array("q", row.tobytes()) for row in tokens]


class _Tree:
    def __init__(self, config: CacheConfig, backend: Backend, size: int) -> None:
        self.cache, self.keys = create(backend, config), _keys(size)
        self.calls = direct(self.cache)
        self._allocator, self._device = self.cache.token_to_kv_pool_allocator, backend.device
        self._states = self.cache.mamba_allocator if config.mamba_size else None
        self.empty()

    def empty(self) -> None:
        """Leaves the tree with no node, and a row for each key."""
        self.cache.reset()
        self._allocator.clear()
        if self._states:
            self._states.clear()
        starts = np.zeros(len(self.keys), dtype=np.int64)
        empty, full = (torch.from_numpy(starts + length) for length in (0, KEY_TOKENS))
        lens = (empty.to(self._device), empty, full.to(self._device), full)
        rows = self._allocator.alloc_extend(*lens, lens[0] - 1, len(self.keys) * KEY_TOKENS).view(-1, KEY_TOKENS)
        self._inserts = [
            self.calls.insert_params(
                key=self.calls.key(key), value=row, mamba_value=self._states and self._states.alloc(1)
            )
            for key, row in zip(self.keys, rows, strict=True)
        ]

    def insert(self) -> list[int]:
        return [self.calls.tree.insert(params).prefix_len for params in self._inserts]

    def refill(self) -> None:
        self.empty()
        self.insert()

    def sizes(self, result: object) -> list[Any]:
        return [result, self.cache.evictable_size(), self._allocator.available_size()]


def _insert(sized: Callable[[int], CacheConfig], backend: Backend, size: int) -> Trial:
    tree = _Tree(sized(size), backend, size)
    return Trial(tree.insert, tree.sizes, tree.empty)


def _match(sized: Callable[[int], CacheConfig], backend: Backend, size: int) -> Trial:
    tree = _Tree(sized(size), backend, size)
    tree.insert()
    calls = tree.calls
    cache, matches = calls.tree, [calls.match_params(key=calls.key(key)) for key in tree.keys]

    def call() -> list[Any]:
        found = []
        for params in matches:
            match = cache.match_prefix(params)
            lock = cache.inc_lock_ref(match.last_device_node)
            cache.dec_lock_ref(match.last_device_node, lock.to_dec_params())
            found.append(calls.slots_of(match))
        return found

    return Trial(call, tree.sizes)


def _evict(sized: Callable[[int], CacheConfig], backend: Backend, size: int) -> Trial:
    tree = _Tree(sized(size), backend, size)
    tree.insert()
    evict = partial(tree.calls.tree.evict, tree.calls.evict_params(num_tokens=PAGE))
    return Trial(lambda: [evict().num_tokens_evicted for _ in range(size // 2)], tree.sizes, tree.refill)


def _through_host(backend: Backend, size: int) -> Trial:
    """Its rows are small, so the time is that of the cache and its threads."""
    slots = 2 * size * KEY_TOKENS
    tree = _Tree(TieredConfig(size=slots, host_size=slots, page_size=PAGE), backend, size)
    cache = tree.cache

    def settle() -> None:
        cache.wait_for_transfers()
        cache.check_hicache_events()

    def call() -> list[Any]:
        found: list[Any] = tree.insert()
        settle()
        found.append(cache.evict(EvictParams(slots)).num_tokens_evicted)
        for key in tree.keys:
            match = cache.match_prefix(MatchPrefixParams(RadixKey(key)))
            found.append(cache.init_load_back(InitLoadBackParams(match.best_match_node, match.host_hit_length))[0])
        settle()
        return found

    return Trial(call, tree.sizes, tree.empty)


def _hash(backend: Backend, size: int) -> Trial:
    return Trial(partial(create(backend, PageHashConfig(page_size=PAGE)).hash_pages, array("q", range(size))))


JOBS = [
    *(
        Job(f"{component}/{name}", work, 128, partial(make, sized))
        for component, sized in TREES.items()
        for name, work, make in [
            ("insert", "insert {} keys of 1,024 tokens", _insert),
            ("match", "match, lock and unlock each of {} keys", _match),
            ("evict", "evict half of {} keys, one by one", _evict),
        ]
    ),
    Job("cache.tiered/round-trip", "insert {} keys, evict them to the host, load them back", 16, _through_host),
    Job("storage.page_hash/pages", "hash {} tokens, page 64", 16384, _hash),
]
