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
    kind: Literal["dsa", "mla_indexed", "scaled_mha", "scaled_mla"] | None = None
    """The KV pool's component, if its rows are not all that it has. The next five fields are that component's.

    Its index keys are then the sidecar "indexer", or its scales the sidecar "scales".
    """
    packed: bool = False
    skip_topk_layers: tuple[bool, ...] = ()
    fp8_dtype: str = "float8_e4m3fn"
    index_head_dim: int = 8
    kv_format: str | None = None
    sidecars: tuple[PoolSpec, ...] = ()
    """Other device pools, such as a draft model's. Each has `indices_from_pool="kv"`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.kind is not None and (self.kind == "scaled_mha") != (self.kv_lora_rank is None):
            raise ValueError("the kind scaled_mha takes no kv_lora_rank, and every other kind needs it")
        if (self.packed or self.skip_topk_layers) and self.kind != "dsa":
            raise ValueError("packed and skip_topk_layers need the kind dsa")
        if (self.kv_format is None) == (self.kind in ("scaled_mha", "scaled_mla")):
            raise ValueError("kv_format and a scaled kind go together")
        if wrong := [spec.name for spec in self.sidecars if spec.indices_from_pool != KV]:
            raise ValueError(f"a node has only the KV's slots, so indices_from_pool of {wrong[0]} must be kv")
        self.pool_entries()

    def parts(self) -> tuple[Config, ...]:
        return (self.allocator(), self.page_hash(), *parts_of(self.pool_entries()))

    def pool_entries(self) -> list[PoolEntry]:
        fields: dict[str, Any] = {name: getattr(self, name, None) for name in PoolSpec.__struct_fields__}
        fields |= {"name": KV, "size": self.size - self.size % self.page_size}
        fields["kind"] = self.kind or ("mha" if self.kv_lora_rank is None else "mla")
        kv = PoolSpec(**{name: value for name, value in fields.items() if value is not None})
        return entries_of([kv, *self.sidecars], self.page_size, self.layout, self.debug)

    def page_layout(self, num_ranks: int) -> str:
        """A plain cache stores the same bytes under the same scope, unless these rows have a form of their own."""
        is_plain = self.kind in (None, "dsa") and not self.packed
        return super().page_layout(num_ranks) + ("" if is_plain else f" {self.pool_entries()[0].page_layout}")
