"""The configs of the prefix caches and the page hash."""

from typing import Literal, get_args

from kvconform.contract.allocators.mamba import MambaConfig
from kvconform.contract.configs import AllocatorConfig, Config, ExtendingConfig, PagedConfig, SwaConfig, TokenConfig

EvictionPolicy = Literal["lru", "mru", "fifo", "filo", "lfu", "priority", "slru"]
EVICTION_POLICIES: tuple[EvictionPolicy, ...] = get_args(EvictionPolicy)

DeadSideRule = Literal["joined", "segments"]
"""How the parts of a row that have lost their window slots are freed: in one call, or one by one."""


class CacheConfig(ExtendingConfig, frozen=True, kw_only=True):
    """The fields that every prefix cache has.

    `size`, `page_size`, `need_sort`, `merge_rule` and `size_swa` describe the allocator below the cache.
    """

    eviction_policy: EvictionPolicy = "lru"
    is_eagle: bool = False
    """If set, a key's units are pairs of neighbouring tokens."""
    size_swa: int | None = None
    sliding_window_size: int | None = None
    dead_side_rule: DeadSideRule | None = None
    mamba_size: int | None = None
    mamba_chunk_size: int = 64
    speculative: bool = False
    strip_thinking_cache: bool = False
    """If set, the tree keeps only the prompt of a released request that has reasoning tokens.

    With neither this nor `speculative`, a released request must have no spare slots.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.eviction_policy not in EVICTION_POLICIES:
            raise ValueError(f"eviction_policy must be one of {EVICTION_POLICIES}, not {self.eviction_policy!r}")
        if self.dead_side_rule not in (None, *get_args(DeadSideRule)):
            raise ValueError(f"dead_side_rule must be one of {get_args(DeadSideRule)}, not {self.dead_side_rule!r}")
        if (self.size_swa is None) != (self.sliding_window_size is None):
            raise ValueError("size_swa and sliding_window_size go together")
        if self.size_swa is not None:
            self._at_least(self.page_size, "size_swa")
            self._at_least(1, "sliding_window_size")
        if self.mamba_size is not None:
            self._at_least(1, "mamba_size", "mamba_chunk_size")

    def options(self) -> tuple[str, ...]:
        merging = tuple(name for name in self.allocator().options() if name == "merge_rule")
        return merging + (() if self.size_swa is None else ("dead_side_rule",))

    def parts(self) -> tuple[Config, ...]:
        return (self.allocator(),)

    def allocator(self) -> AllocatorConfig:
        """Gives the config of the cache's allocator. The caches are SGLang 0.5's, whose segments start anywhere."""
        if self.size_swa is not None:
            return SwaConfig(
                size=self.size,
                size_swa=self.size_swa,
                page_size=self.page_size,
                need_sort=self.need_sort,
                merge_rule=self.merge_rule,
                free_rule="anywhere",
                debug=self.debug,
            )
        if self.page_size == 1:
            return TokenConfig(size=self.size, need_sort=self.need_sort, debug=self.debug)
        return PagedConfig(
            size=self.size,
            page_size=self.page_size,
            need_sort=self.need_sort,
            merge_rule=self.merge_rule,
            free_rule="anywhere",
            debug=self.debug,
        )

    def _without(self, *names: str) -> None:
        for name in names:
            if getattr(self, name) is not None:
                raise ValueError(f"{self.component} takes no {name}")


class ChunkConfig(CacheConfig, frozen=True, kw_only=True):
    """The config of the cache that keeps no prefixes."""

    component = "cache.chunk"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._without("mamba_size")


class RadixConfig(CacheConfig, frozen=True, kw_only=True):
    """The config of a prefix tree for full attention."""

    component = "cache.radix"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._without("size_swa", "mamba_size")


class SwaRadixConfig(CacheConfig, frozen=True, kw_only=True):
    """The config of a prefix tree for a sliding-window model."""

    component = "cache.swa_radix"
    size_swa: int
    sliding_window_size: int

    def __post_init__(self) -> None:
        super().__post_init__()
        self._without("mamba_size")


class MambaRadixConfig(CacheConfig, frozen=True, kw_only=True):
    """The config of a prefix tree for a Mamba model."""

    component = "cache.mamba_radix"
    mamba_size: int

    def __post_init__(self) -> None:
        super().__post_init__()
        self._without("size_swa")

    def parts(self) -> tuple[Config, ...]:
        return (self.allocator(), self.mamba_allocator())

    def mamba_allocator(self) -> MambaConfig:
        return MambaConfig(size=self.mamba_size, debug=self.debug)


class PageHashConfig(Config, frozen=True, kw_only=True):
    """The config of the hash that names stored pages."""

    component = "storage.page_hash"
    page_size: int
    debug: bool = False

    def __post_init__(self) -> None:
        self._at_least(1, "page_size")
