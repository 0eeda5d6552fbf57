"""The config of a tiered cache whose pages carry more than the KV."""

from typing import Any, Literal

from kvconform.contract.configs import Config
from kvconform.contract.tiers.configs import TieredConfig
from kvconform.contract.tiers.group import KV, PoolEntry, PoolSpec, entries_of, parts_of


class SidecarTieredConfig(TieredConfig, frozen=True, kw_only=True):
    """The config of a tiered cache with *sidecars*: buffers that have the KV's slots, and go wherever the KV goes.

    Its factory also takes `device_pools=`, which has existing device pools for `sidecars` by their names.
    """

    component = "cache.tiered_sidecars"
    index_keys: Literal["dsa", "mla_indexed"] | None = None
    """With this, the KV pool is that component, and its index keys are the sidecar "indexer". It needs MLA rows."""
    packed: bool = False
    skip_topk_layers: tuple[bool, ...] = ()
    index_head_dim: int = 8
    sidecars: tuple[PoolSpec, ...] = ()
    """Other device pools, such as a draft model's. Each has `indices_from_pool="kv"`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.index_keys is not None and self.kv_lora_rank is None:
            raise ValueError("index_keys needs kv_lora_rank")
        if (self.packed or self.skip_topk_layers) and self.index_keys != "dsa":
            raise ValueError("packed and skip_topk_layers need index_keys dsa")
        if wrong := [spec.name for spec in self.sidecars if spec.indices_from_pool != KV]:
            raise ValueError(f"a node has only the KV's slots, so indices_from_pool of {wrong[0]} must be kv")
        self.pool_entries()

    def parts(self) -> tuple[Config, ...]:
        return (self.allocator(), self.page_hash(), *parts_of(self.pool_entries()))

    def pool_entries(self) -> list[PoolEntry]:
        fields: dict[str, Any] = {name: getattr(self, name, None) for name in PoolSpec.__struct_fields__}
        fields |= {"name": KV, "size": self.size - self.size % self.page_size}
        fields["kind"] = self.index_keys or ("mha" if self.kv_lora_rank is None else "mla")
        kv = PoolSpec(**{name: value for name, value in fields.items() if value is not None})
        return entries_of([kv, *self.sidecars], self.page_size, self.layout, self.debug)

    def page_layout(self, num_ranks: int) -> str:
        """A plain cache stores the same bytes under the same scope, unless these rows have a form of their own."""
        form = " packed" if self.packed else " mla_indexed" if self.index_keys == "mla_indexed" else ""
        return super().page_layout(num_ranks) + form
