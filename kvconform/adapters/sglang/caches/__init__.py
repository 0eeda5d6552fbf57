"""SGLang's prefix caches. All three trees are its `UnifiedRadixCache`."""

from array import array
from collections.abc import Callable
from contextlib import suppress
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvconform.adapters.sglang.caches.nodes import nodes_of
from kvconform.adapters.sglang.installation import Installation
from kvconform.adapters.sglang.part import Part, Wrapper, accepted, hollow, real, takes
from kvconform.contract import Backend
from kvconform.contract.caches import (
    EvictParams,
    EvictResult,
    InsertParams,
    KVDemand,
    MatchPrefixParams,
    MatchResult,
    NodeInfo,
    RadixKey,
)
from kvconform.contract.caches.configs import (
    ALL_POLICIES,
    CacheConfig,
    ChunkConfig,
    MambaRadixConfig,
    RadixConfig,
    SwaRadixConfig,
)
from kvconform.engine.errors import UnsupportedError

TREE = "mem_cache.unified_radix_cache:UnifiedRadixCache"
KINDS = "mem_cache.unified_cache.components:ComponentType"
_CHUNK = "mem_cache.chunk_cache:ChunkCache"
_STORAGE = "mem_cache.static_kv_storage"


class _Lock(NamedTuple):
    """What `inc_lock_ref` gave. From 0.5.20 on, the window part is released with the whole receipt."""

    result: Any

    def to_dec_params(self) -> Any:
        return self.result.to_dec_params()

    @property
    def swa_uuid_for_lock(self) -> "_Lock":
        return self


class Cache(Wrapper):
    """Turns the contract's records into SGLang's."""

    def __init__(self, sglang: Installation, cache: Any) -> None:
        super().__init__(cache)
        self._sglang, self._records = sglang, sglang.find("mem_cache.base_prefix_cache")
        self._key_type, self._kinds = sglang.find("mem_cache.radix_cache:RadixKey"), sglang.find(KINDS)
        self._nodes = None if self.is_chunk_cache() else nodes_of(cache, self._kinds)
        self._windows = [name for name, _ in cache.window_sub_pools()] if hasattr(cache, "window_sub_pools") else None
        """The names of its windows, where SGLang counts by name."""

    @property
    def mamba_allocator(self) -> Any:
        return self.req_to_token_pool.mamba_allocator

    @property
    def mamba_track_grid(self) -> Any:
        return self._sglang.find("runtime_context:mamba_track_grid")(self.page_size)

    def is_chunk_cache(self) -> Any:
        tree = self.wrapped
        return tree.is_chunk_cache() if hasattr(tree, "is_chunk_cache") else not tree.supports_prefix_sharing()

    def supports_mamba(self) -> bool:
        """A disabled tree still frees its requests' states, and holds none."""
        return bool(self.wrapped.supports_mamba()) and not self.is_chunk_cache()

    def swa_evictable_size(self) -> Any:
        tree = self.wrapped
        return tree.swa_evictable_size() if self._windows is None else tree.window_evictable_size(*self._windows)

    def swa_protected_size(self) -> Any:
        tree = self.wrapped
        return tree.swa_protected_size() if self._windows is None else tree.window_protected_size(*self._windows)

    def match_prefix(self, params: MatchPrefixParams) -> MatchResult:
        fields = params._asdict() | {"key": self._key(params.key)}
        match = self.wrapped.match_prefix(self._records.MatchPrefixParams(**fields))
        slots = getattr(match, "device_indices", None)
        if slots is None:
            slots = self.prefix_slots(match.last_device_node, match.device_prefix_len)
        hit = getattr(match, "full_kv_hit_length", len(slots))  # Only trees with a second side need the field.
        return MatchResult._make([slots, *(getattr(match, name) for name in MatchResult._fields[1:-1]), hit])

    def prefix_slots(self, node: Any, length: int) -> Tensor:
        if length == 0:
            return torch.empty(0, dtype=torch.int64, device=self._sglang.device)
        slots: Tensor = self.wrapped.path_device_indices(node)[:length]
        return slots

    def insert(self, params: InsertParams) -> Any:
        """SGLang's tree keeps the tokens and the state slot's tensor, so its callers hand over copies."""
        state = None if params.mamba_value is None else params.mamba_value.long().clone()
        fields = params._asdict() | {"key": self._key(params.key), "value": params.value.long(), "mamba_value": state}
        fields["component_evicted_seqlens"] = {self._kinds.SWA: params.swa_evicted_seqlen}
        return self.wrapped.insert(self._records.InsertParams(**accepted(self._records.InsertParams, **fields)))

    def evict(self, params: EvictParams) -> EvictResult:
        return self._evicted(self.wrapped.evict(self._amounts(params)))

    def evict_for_alloc(self, params: EvictParams | KVDemand) -> EvictResult:
        """Before 0.5.19 a scheduler calls `evict`. From 1.0.1 on it names a demand, and not what is lacking."""
        evict = getattr(self.wrapped, "evict_for_alloc", self.wrapped.evict)
        if not takes(evict, "demand"):
            if isinstance(params, KVDemand):
                raise UnsupportedError("this SGLang's evict_for_alloc takes no demand")
            return self._evicted(evict(self._amounts(params)))
        if isinstance(params, EvictParams):
            params = KVDemand(*(lacking and lacking + self._available(side) for side, lacking in enumerate(params)))
        windows = dict.fromkeys(self._windows or (), params.window_tokens)
        demand = self._sglang.find("mem_cache.base_prefix_cache:KVDemand")
        return self._evicted(evict(demand(params.full_tokens, windows, params.state_slots * self.supports_mamba())))

    def _available(self, side: int) -> int:
        allocator = self.token_to_kv_pool_allocator
        if self.supports_swa():
            return int(allocator.swa_available_size() if side == 1 else allocator.full_available_size())
        return int((self.mamba_allocator if side == 2 and self.supports_mamba() else allocator).available_size())

    def _amounts(self, params: EvictParams) -> Any:
        fields = params._asdict() | {"window_num_tokens": dict.fromkeys(self._windows or (), params.swa_num_tokens)}
        return self._records.EvictParams(**accepted(self._records.EvictParams, **fields))

    def _evicted(self, result: Any) -> EvictResult:
        by_name = getattr(result, "window_num_tokens_evicted", None)
        window = result.swa_num_tokens_evicted if by_name is None else sum(by_name.values())
        return EvictResult(result.num_tokens_evicted, window, result.mamba_num_evicted)

    def inc_lock_ref(self, node: Any) -> _Lock:
        return _Lock(self.wrapped.inc_lock_ref(node))

    def dec_lock_ref(self, node: Any, params: Any, skip_swa: bool = False) -> None:
        self.wrapped.dec_lock_ref(node, params, **({"skip_swa": True} if skip_swa else {}))

    def dec_swa_lock_only(self, node: Any, swa_uuid_for_lock: _Lock) -> None:
        release, lock = self.wrapped.dec_swa_lock_only, swa_uuid_for_lock.result
        release(node, lock.to_dec_params() if takes(release, "params") else lock.swa_uuid_for_lock)

    def describe_nodes(self) -> list[NodeInfo]:
        nodes, allocator = [] if self._nodes is None else self._nodes.describe(), self.token_to_kv_pool_allocator
        if not hasattr(allocator, "unified_buffer"):
            return nodes

        def peers(slots: list[int]) -> Any:  # The unified allocator's pages move, and the node's copy is unused.
            return allocator.translate_loc_from_full_to_swa(torch.tensor(slots, device=self._sglang.device)).tolist()

        return [node._replace(swa_slots=node.swa_slots and peers(node.slots)) for node in nodes]

    def _key(self, key: RadixKey) -> Any:
        salt = accepted(self._key_type, cache_salt=key.cache_salt)
        extra_key = key.extra_key if salt else _namespace_of(key.extra_key, key.cache_salt)
        return self._key_type(array("q", key.token_ids), extra_key, **salt)


def _namespace_of(extra_key: str | None, cache_salt: str | None) -> str | None:
    """Before 0.5.18 a key has no salt of its own, and the caller makes one `extra_key` of both."""
    return repr((extra_key, cache_salt)) if cache_salt else extra_key


def server_args(config: CacheConfig) -> dict[str, Any]:
    return {
        "page_size": config.page_size,
        "speculative_algorithm": "EAGLE" if config.speculative else None,
        "strip_thinking_cache": config.strip_thinking_cache,
        "_mamba_cache_chunk_size": config.mamba_chunk_size,
    }


def _tracking_args(config: CacheConfig, table: Any) -> dict[str, Any]:
    if (interval := getattr(config, "mamba_track_interval", None)) is None or table is None:
        return {}
    strategy = "extra_buffer_lazy" if table.enable_mamba_extra_buffer_lazy else "extra_buffer"
    return {"mamba_radix_cache_strategy": strategy, "mamba_track_interval": interval}


def init_params(sglang: Installation, config: CacheConfig, allocator: Any, table: Any) -> Any:
    kinds, params = sglang.find(KINDS), sglang.find("mem_cache.cache_init_params:CacheInitParams")
    allocator, table, has_states = real(allocator), real(table), getattr(table, "mamba_allocator", None) is not None
    fields: dict[str, Any] = {
        "disable": isinstance(config, ChunkConfig),
        "req_to_token_pool": table,
        "token_to_kv_pool_allocator": allocator,
        "page_size": config.page_size,
        "is_eagle": config.is_eagle,
        "eviction_policy": config.eviction_policy,
        "eviction_policy_config": {"threshold": config.tlru_threshold} if config.eviction_policy == "tlru" else None,
        "sliding_window_size": config.sliding_window_size,
        "enable_mamba_extra_buffer": getattr(table, "enable_mamba_extra_buffer", False),
        "enable_mamba_extra_buffer_lazy": getattr(table, "enable_mamba_extra_buffer_lazy", False),
    }
    if takes(params, "tree_slots"):
        storage = sglang.find(_STORAGE)
        allocator.state = table.state if has_states else None
        shape = storage.StaticPoolShape(
            has_window=config.size_swa is not None,
            has_state=has_states,
            token_capacity=config.size,
            window=config.sliding_window_size,
            checkpoint_interval=config.mamba_chunk_size,
        )
        fields["tree_slots"] = storage.kv_storage_of(table, allocator, shape=shape).tree_slots()
    else:
        sides = {kinds.FULL: True, kinds.SWA: config.size_swa is not None, kinds.MAMBA: has_states}
        fields["tree_components"] = tuple(kind for kind, is_there in sides.items() if is_there)
    return params(**accepted(params, **fields))


def _table_of_states(sglang: Installation, config: MambaRadixConfig, create: Callable[..., Any]) -> Any:
    """SGLang's tree takes pages above one slot only with the extra buffer, which matters to requests alone."""
    cls, slots = sglang.find("mem_cache.memory_pool:HybridReqToTokenPool"), create(config.mamba_allocator())
    table = hollow(cls, enable_mamba_extra_buffer=config.page_size > 1)
    if hasattr(cls, "state_sub_pool"):
        table.state = sglang.find("mem_cache.kv.state_storage:StateStorage").empty(cls.state_sub_pool)
        table.state.pool = SimpleNamespace()
    table.mamba_allocator = slots
    return table


def cache(
    sglang: Installation,
    cls: Any,
    config: CacheConfig,
    create: Callable[..., Any],
    token_to_kv_pool_allocator: Any = None,
    req_to_token_pool: Any = None,
) -> Cache:
    if config.is_eagle and config.mamba_size is not None:
        raise UnsupportedError("SGLang's tree ignores is_eagle if it has Mamba states")
    sglang.configure(**server_args(config), **_tracking_args(config, req_to_token_pool))
    if req_to_token_pool is None and isinstance(config, MambaRadixConfig):
        req_to_token_pool = _table_of_states(sglang, config, create)
    if config.size_swa is not None and sglang.has(_CHUNK) and cls is sglang.find(_CHUNK):
        cls = sglang.find("mem_cache.chunk_cache:SWAChunkCache")
    allocator = token_to_kv_pool_allocator or create(config.allocator())
    return Cache(sglang, cls(init_params(sglang, config, allocator, req_to_token_pool)))


def policies(sglang: Installation) -> list[str]:
    """The eviction policies that this SGLang knows by name."""
    known: list[str] = []
    strategy = "mem_cache.utils:get_eviction_strategy"
    for name in ALL_POLICIES if sglang.has(strategy) else ():
        try:
            sglang.find(strategy)(name)
        except ValueError:
            continue
        known.append(name)
    return known


def core_notes(stock: Backend) -> list[str]:
    """Names the core that SGLang gives a tree here, in a release that has several."""
    with suppress(Exception):  # If no tree can be built, the cases will say why.
        core = stock.create(RadixConfig(size=1, page_size=1)).tree_core
        return [f"the tree's core is {type(core).__name__}; SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND picks another"]
    return []


def _no_second_side(sglang: Installation) -> str | None:
    match = "mem_cache.base_prefix_cache:MatchResult"
    if sglang.has(match) and "full_kv_hit_length" not in sglang.find(match)._fields:
        return "before 0.5.17 this tree matches and inserts by rules that no profile has"
    return None


def _caveat(sglang: Installation) -> str:
    if sglang.has("mem_cache.hiradix_cache:HiRadixCache") and not hasattr(sglang.find(TREE), "evict_for_alloc"):
        return "a server of this release may need SGLANG_ENABLE_UNIFIED_RADIX_TREE=1 to build it"
    return ""


PARTS = {
    ChunkConfig.component: Part(_CHUNK, cache, otherwise=TREE),
    RadixConfig.component: Part(TREE, cache, caveat=_caveat),
    SwaRadixConfig.component: Part(TREE, cache, caveat=_caveat, obstacle=_no_second_side),
    MambaRadixConfig.component: Part(TREE, cache, caveat=_caveat, obstacle=_no_second_side),
}
