"""The config of the hierarchical cache."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from kvconform.contract.caches.configs import CacheConfig, PageHashConfig
from kvconform.contract.configs import Config, DtypeName
from kvconform.contract.errors import IllegalCallError
from kvconform.contract.pools.host import HostConfig, HostMhaConfig, HostMlaConfig
from kvconform.contract.tiers.group import KV, PoolEntry, entry_of_rows

POLICIES = {
    "write_policy": ("write_through", "write_through_selective", "write_back"),
    "prefetch_policy": ("best_effort", "wait_complete", "timeout"),
}
OPTIONS = {
    "selective_rule": ("two_hits", "three_hits"),
    "store_rule": ("after_write", "later_hit"),
    "prefetch_rule": ("lookup_first", "slots_first"),
    "timeout_rule": ("scaled", "flat"),
    "stop_rule": ("any_rank", "all_ranks"),
}
"""The first value of each is SGLang 0.5.19's, and the second 0.5.0rc1's. docs/contract/tiers.md says what they mean."""

ChainRule = Literal["tokens", "namespace"]
"""Whether the chain of page digests starts from nothing, or from a digest of `extra_key` and `cache_salt`."""

WriteRule = Literal["by_node", "one_entry"]
"""Whether each copy that an insert starts has its own entry in the queue `writes`, or all have one."""

RefillRule = Literal["drop", "refill"]
"""What write-through does with prefetched pages that meet a node with no host copy: drops them, or gives it one."""


class TieredConfig(CacheConfig, frozen=True, kw_only=True):
    """The config of a prefix tree over the device pool, a host pool and an optional store.

    The fields from `dtype` on describe the KV pools. With `kv_lora_rank` they are MLA, and otherwise MHA.
    """

    component = "cache.tiered"
    host_size: int
    write_policy: str = "write_through"
    storage: bool = False
    prefetch_threshold: int = 256
    prefetch_policy: str = "timeout"
    separate_namespaces: bool = False
    """If set, each pair of `extra_key` and `cache_salt` has its own storage scope. In SGLang they share pages."""
    selective_rule: str | None = None
    store_rule: str | None = None
    prefetch_rule: str | None = None
    timeout_rule: str | None = None
    stop_rule: str | None = None
    chain_rule: ChainRule | None = None
    refill_rule: RefillRule | None = None
    write_rule: WriteRule | None = None
    dtype: DtypeName = "float16"
    layer_num: int = 2
    start_layer: int = 0
    head_num: int = 1
    head_dim: int = 8
    v_head_dim: int | None = None
    kv_lora_rank: int | None = None
    qk_rope_head_dim: int = 8
    layout: str = "layer_first"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._without("size_swa", "mamba_size")
        self._at_least(1, "prefetch_threshold")
        for name, known in (POLICIES | OPTIONS).items():
            if (value := getattr(self, name)) not in known and (value is not None or name in POLICIES):
                raise ValueError(f"{name} must be one of {', '.join(known)}, not {value!r}")
        self.host_pool()

    def options(self) -> tuple[str, ...]:
        names = ["selective_rule"] if self.write_policy == "write_through_selective" else []
        names += ["write_rule"] if self.write_policy != "write_back" else []
        if self.storage:
            names += ["store_rule", "prefetch_rule", "stop_rule", "chain_rule", "refill_rule"]
            names += ["timeout_rule"] if self.prefetch_policy == "timeout" else []
        return (*super().options(), "lock_rule", "host_lock_rule", *names)

    def parts(self) -> tuple[Config, ...]:
        return (self.allocator(), self.host_pool(), self.page_hash())

    def page_hash(self) -> PageHashConfig:
        return PageHashConfig(page_size=self.page_size, debug=self.debug)

    def host_pool(self) -> HostConfig:
        fields = self._page_fields()
        fields.update(size=self.size - self.size % self.page_size, host_size=self.host_size)
        return (HostMhaConfig if self.kv_lora_rank is None else HostMlaConfig)(**fields, debug=self.debug)

    def pool_entries(self) -> list[PoolEntry]:
        """Lists the host pools that each page goes through. The first is the KV's."""
        return [entry_of_rows(KV, self.host_pool())]

    def page_layout(self, num_ranks: int) -> str:
        """Spells out all that gives a page's bytes their meaning, for the `layout` of a storage scope."""
        return " ".join(f"{name}={value}" for name, value in (self._page_fields() | {"ranks": num_ranks}).items())

    def _page_fields(self) -> dict[str, Any]:
        shared = {name: getattr(self, name) for name in ("page_size", "dtype", "layer_num", "start_layer", "layout")}
        if self.kv_lora_rank is not None:
            return shared | {"kv_lora_rank": self.kv_lora_rank, "qk_rope_head_dim": self.qk_rope_head_dim}
        v_head_dim = self.head_dim if self.v_head_dim is None else self.v_head_dim
        return shared | {"head_num": self.head_num, "head_dim": self.head_dim, "v_head_dim": v_head_dim}


def check_device_pool(host: HostConfig, pool: Any, called: str = "the allocator's kvcache") -> None:
    """Raises IllegalCallError unless the device pool has the shape that the host pool's config expects.

    A host pool that was sized for another device pool would copy only a part of each slot.
    """
    key, value = pool.get_kv_buffer(pool.start_layer)
    found = {name: getattr(pool, name) for name in ("size", "page_size", "layer_num", "start_layer")}
    found["dtype"] = str(pool.dtype).removeprefix("torch.")
    due = {name: getattr(host, name) for name in found}
    if isinstance(host, HostMhaConfig):
        found |= {"head_num": key.shape[-2], "head_dim": key.shape[-1], "v_head_dim": value.shape[-1]}
        due |= {"head_num": host.head_num, "head_dim": host.head_dim, "v_head_dim": host.v_head_dim or host.head_dim}
    else:
        apart = key.shape[-1] == host.kv_lora_rank  # The key is the latent part alone, and the value the rope part.
        latent, rope = (key.shape[-1], value.shape[-1]) if apart else (value.shape[-1], key.shape[-1] - value.shape[-1])
        found |= {"kv_lora_rank": latent, "qk_rope_head_dim": rope}
        due |= {"kv_lora_rank": host.kv_lora_rank, "qk_rope_head_dim": host.qk_rope_head_dim}
    for name in due:
        if found[name] != due[name]:
            raise IllegalCallError(f"{called} has {name} {found[name]}, and the config {due[name]}")


def check_device_pools(entries: Sequence[PoolEntry], pools: Mapping[str, Any]) -> None:
    """Raises IllegalCallError unless each of the caller's device pools is one of the group's, and has its shape."""
    if unknown := pools.keys() - {entry.device_name for entry in entries}:
        raise IllegalCallError(f"the config has no pool named {min(unknown)}, so that would not travel with the KV")
    for entry in entries:
        if (name := entry.device_name) not in pools:
            continue
        if pools[name] is None:
            raise IllegalCallError("the allocator was built without a kvcache")
        if isinstance(entry.host, Config):
            check_device_pool(entry.host, pools[name], "the allocator's kvcache" if name == KV else f"the pool {name}")
        else:
            entry.host(pools[name])
