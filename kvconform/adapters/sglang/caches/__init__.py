"""SGLang's prefix caches. All three trees are its `UnifiedRadixCache`, which is what its server builds."""

from array import array
from collections.abc import Callable, Iterator
from typing import Any

from kvconform.adapters.sglang.installation import Installation
from kvconform.adapters.sglang.part import Part, Wrapper, before_1_0, hollow, real
from kvconform.contract.caches import EvictParams, InsertParams, MatchPrefixParams, NodeInfo, RadixKey
from kvconform.contract.caches.configs import CacheConfig, ChunkConfig, MambaRadixConfig, RadixConfig, SwaRadixConfig
from kvconform.engine.errors import UnsupportedError


class Cache(Wrapper):
    """Turns the contract's records into SGLang's."""

    def __init__(self, sglang: Installation, cache: Any) -> None:
        super().__init__(cache)
        self._records = sglang.find("mem_cache.base_prefix_cache")
        self._key_type = sglang.find("mem_cache.radix_cache:RadixKey")
        self._kinds = sglang.find("mem_cache.unified_cache.components:ComponentType")

    @property
    def mamba_allocator(self) -> Any:
        return self.req_to_token_pool.mamba_allocator

    def match_prefix(self, params: MatchPrefixParams) -> Any:
        fields = params._asdict() | {"key": self._key(params.key)}
        return self.wrapped.match_prefix(self._records.MatchPrefixParams(**fields))

    def insert(self, params: InsertParams) -> Any:
        """SGLang's tree keeps the tokens and the state slot's tensor, so its callers hand over copies."""
        state = None if params.mamba_value is None else params.mamba_value.long().clone()
        fields = params._asdict() | {"key": self._key(params.key), "value": params.value.long(), "mamba_value": state}
        return self.wrapped.insert(self._records.InsertParams(**fields))

    def evict(self, params: EvictParams) -> Any:
        return self.wrapped.evict(self._records.EvictParams(**params._asdict()))

    def evict_for_alloc(self, params: EvictParams) -> Any:
        return self.wrapped.evict_for_alloc(self._records.EvictParams(**params._asdict()))

    def dec_lock_ref(self, node: Any, params: Any, skip_swa: bool = False) -> None:
        self.wrapped.dec_lock_ref(node, params, **({"skip_swa": True} if skip_swa else {}))

    def describe_nodes(self) -> list[NodeInfo]:
        return [self._describe(node, start) for node, start in self.nodes()]

    def nodes(self) -> Iterator[tuple[Any, int]]:
        """Each node but the root, with the position of its first unit."""
        waiting = [] if self.is_chunk_cache() else [(child, 0) for child in self.root_node.children.values()]
        while waiting:
            node, start = waiting.pop()
            waiting += [(child, start + len(node.key)) for child in node.children.values()]
            yield node, start

    def _describe(self, node: Any, start: int) -> NodeInfo:
        full, window, state = (node.component_data[self._kinds[kind]] for kind in ("FULL", "SWA", "MAMBA"))
        allocator, peers = self.token_to_kv_pool_allocator, window.value
        if peers is not None and hasattr(allocator, "unified_buffer"):  # Its pages move, and the node's copy is unused.
            peers = allocator.translate_loc_from_full_to_swa(full.value)
        return NodeInfo(
            start,
            [] if full.value is None else full.value.tolist(),
            full.lock_ref,
            None if peers is None else peers.tolist(),
            window.lock_ref,
            None if state.value is None else int(state.value),
            state.lock_ref,
        )

    def _key(self, key: RadixKey) -> Any:
        return self._key_type(array("q", key.token_ids), key.extra_key, cache_salt=key.cache_salt)


def server_args(config: CacheConfig) -> dict[str, Any]:
    return {
        "page_size": config.page_size,
        "speculative_algorithm": "EAGLE" if config.speculative else None,
        "strip_thinking_cache": config.strip_thinking_cache,
        "_mamba_cache_chunk_size": config.mamba_chunk_size,
    }


def init_params(sglang: Installation, config: CacheConfig, allocator: Any, table: Any) -> Any:
    kinds = sglang.find("mem_cache.unified_cache.components:ComponentType")
    sizes = {kinds.FULL: config.size, kinds.SWA: config.size_swa, kinds.MAMBA: config.mamba_size}
    return sglang.find("mem_cache.cache_init_params:CacheInitParams")(
        disable=isinstance(config, ChunkConfig),
        req_to_token_pool=real(table),
        token_to_kv_pool_allocator=real(allocator),
        page_size=config.page_size,
        is_eagle=config.is_eagle,
        eviction_policy=config.eviction_policy,
        sliding_window_size=config.sliding_window_size,
        enable_mamba_extra_buffer=getattr(table, "enable_mamba_extra_buffer", False),
        enable_mamba_extra_buffer_lazy=getattr(table, "enable_mamba_extra_buffer_lazy", False),
        tree_components=tuple(kind for kind, size in sizes.items() if size is not None),
    )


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
    sglang.configure(**server_args(config))
    if req_to_token_pool is None and isinstance(config, MambaRadixConfig):
        # SGLang's tree takes pages above one slot only with the extra buffer, which matters to requests alone.
        req_to_token_pool = hollow(
            sglang.find("mem_cache.memory_pool:HybridReqToTokenPool"),
            mamba_allocator=create(config.mamba_allocator()),
            enable_mamba_extra_buffer=config.page_size > 1,
        )
    if config.size_swa is not None and cls is sglang.find(_CHUNK):
        cls = sglang.find("mem_cache.chunk_cache:SWAChunkCache")
    allocator = token_to_kv_pool_allocator or create(config.allocator())
    return Cache(sglang, cls(init_params(sglang, config, allocator, req_to_token_pool)))


_CHUNK = "mem_cache.chunk_cache:ChunkCache"
TREE = "mem_cache.unified_radix_cache:UnifiedRadixCache"
PARTS = {
    ChunkConfig.component: Part(_CHUNK, cache, obstacle=before_1_0),
    **{
        each.component: Part(TREE, cache, obstacle=before_1_0)
        for each in (RadixConfig, SwaRadixConfig, MambaRadixConfig)
    },
}
