"""The probes for those options of the tiers that have changed since 0.5.19."""

from contextlib import AbstractContextManager, nullcontext
from types import SimpleNamespace
from typing import Any
from unittest import mock

from kvconform.adapters.sglang.installation import Installation
from kvconform.contract import Backend, EvictParams, InsertParams, MatchPrefixParams, RadixKey
from kvconform.contract.caches.configs import PageHashConfig
from kvconform.contract.tiers.configs import TieredConfig
from kvconform.contract.tiers.stores import StoreConfig
from kvconform.reference.backend import REFERENCE
from kvconform.reference.tiers.defaults import OneRank
from kvconform.reference.tiers.stores import MemoryStore

_HASH, _LOAD = "mem_cache.cpp_utils.native_hash", "_load_native_hash_module"
_TOKENS = list(range(1, 7))


def without_compiling(sglang: Installation) -> AbstractContextManager[object]:
    """SGLang compiles its page hash on first use. A probe needs only some hash, so it gets the reference's."""

    def get_hash(tokens: Any, length: int, _width: int, _bigram: bool, prior: bytes | None, page_size: int) -> Any:
        pages = REFERENCE.create(PageHashConfig(page_size=page_size))
        return pages.hash_pages(list(tokens)[:length], prior.hex() if prior else None)

    if not sglang.has(f"{_HASH}:{_LOAD}"):
        return nullcontext()
    return mock.patch.object(sglang.find(_HASH), _LOAD, return_value=SimpleNamespace(get_hash=get_hash))


def _cache(backend: Backend, **fields: Any) -> Any:
    config = TieredConfig(size=12, page_size=1, host_size=16, layer_num=1, **fields)
    storage = {"store": MemoryStore(StoreConfig()), "model": "probe"} if config.storage else {}
    return backend.create(config, ranks=OneRank(), clock=lambda: 0.0, **storage)


def _insert(cache: Any, tokens: list[int]) -> Any:
    slots = cache.token_to_kv_pool_allocator.alloc(len(tokens))
    return cache.insert(InsertParams(RadixKey(tokens), slots)).last_device_node


def _poll(cache: Any, times: int) -> None:
    for _ in range(times):
        cache.wait_for_transfers()
        cache.check_hicache_events()


def _with_stored_tokens(backend: Backend, **fields: Any) -> Any:
    """Gives an empty cache whose store has the tokens."""
    cache = _cache(backend, storage=True, prefetch_threshold=1, prefetch_policy="wait_complete", **fields)
    for _ in range(2):
        _insert(cache, _TOKENS)
    _poll(cache, 2)
    cache.evict(EvictParams(len(_TOKENS)))
    cache.evict_host(len(_TOKENS))
    return cache


def _root(cache: Any) -> Any:
    return cache.match_prefix(MatchPrefixParams(RadixKey([0]))).last_host_node


def _loaded(cache: Any) -> Any:
    _poll(cache, 2)
    return cache.check_prefetch_progress("r") and cache.pop_prefetch_loaded_tokens("r")


def writes(backend: Backend) -> Any:
    _insert(cache := _cache(backend, write_policy="write_through_selective"), [1, 2])
    cache.match_prefix(MatchPrefixParams(RadixKey([1])))
    _insert(cache, [1, 2])
    cache.wait_for_transfers()
    return cache.queue_lengths()["writes"]


def chain(backend: Backend) -> Any:
    cache = _with_stored_tokens(backend)
    cache.prefetch_from_storage("r", _root(cache), _TOKENS, extra_key="another")
    return _loaded(cache)


def host_locks(backend: Backend) -> Any:
    anchor = _insert(cache := _with_stored_tokens(backend), _TOKENS[:2])
    _poll(cache, 2)
    cache.prefetch_from_storage("r", anchor, _TOKENS[2:])
    cache.match_prefix(MatchPrefixParams(RadixKey(_TOKENS[:1])))
    return sorted(node.host_locks for node in cache.describe_tiers())


def refill(backend: Backend) -> Any:
    """The prefetched pages meet a node that has had one hit, and so has no host copy yet."""
    cache = _with_stored_tokens(backend, write_policy="write_through_selective")
    cache.prefetch_from_storage("r", _root(cache), _TOKENS)
    _insert(cache, _TOKENS[:2])
    return _loaded(cache)
