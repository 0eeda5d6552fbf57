"""The configs of the prefix caches and the page hash."""

import math
from typing import Any, Literal, get_args

from kvconform.contract.allocators.mamba import MambaConfig
from kvconform.contract.configs import (
    AllocatorConfig,
    Config,
    ExtendingConfig,
    FreeRule,
    PagedConfig,
    PeerRule,
    SwaConfig,
    TokenConfig,
)

EvictionPolicy = Literal["lru", "mru", "fifo", "filo", "lfu", "priority", "slru", "tlru", "joint_lru", "state_cost"]
ALL_POLICIES: tuple[EvictionPolicy, ...] = get_args(EvictionPolicy)
EVICTION_POLICIES = ALL_POLICIES[:7]
"""The policies of SGLang 0.5.19. A port gets the others only if it lists them."""

DeadSideRule = Literal["joined", "segments"]
"""How the parts of a row that have lost their window slots are freed: in one call, or one by one."""

NodeFreeRule = Literal["sorted", "row_order"]
"""How a cache frees a node's pages and a window's: with `free`, which sorts them, or as a segment.

With "row_order" the allocator's `free_rule` is "page_start".
"""

DuplicateRule = Literal["segment", "sorted"]
"""How a plain tree frees the caller's slots for tokens that it already has: as a segment, or with `free`."""

SplitRule = Literal["newest", "in_place"]
"""Whether a split makes a node's window slots or state the last to be evicted, or leaves them their place."""

LockRule = Literal["holders", "span"]
"""Whether a lock passes over nodes with no window slots or no state, or counts on them and covers what they gain."""

HitRule = Literal["unchunked", "once"]
"""Which nodes an insert counts a hit on: all unless it is `chunked`, or those that end after `inserted_len`."""

EvictRule = Literal["shortfall", "demand"]
"""What the lifecycle tells `evict_for_alloc`: what the allocation lacks, or as a `KVDemand` all that it takes."""

BudgetRule = Literal["per_request", "exact"]
"""For how many Mamba slots an extend makes room: a fixed number for each request, or those that it takes."""

StateRule = Literal["every_chunk", "one_per_path"]
"""Whether a running request gives the tree a Mamba state after every chunk, or only where its match branched off.

With "one_per_path", a new state also evicts the unlocked states above it, except those at forks.
"""

SnapshotRule = Literal["branch", "prompt_end"]
"""Which state an extend tracks if it passes the point where its match branched off.

With "branch" it tracks the state there. With "prompt_end" it does so only if a later chunk can still track one.
"""

LazyRule = Literal["in_place", "evict"]
"""What lazy tracking does in a decode with no free slot: it overwrites its last state, or evicts and else skips."""

FinishRule = Literal["latest", "previous", "previous_or_prefix"]
"""Which tracked state a finished request gives to the tree.

With "latest" it gives none if its latest lies past its key. With "previous" it then gives the one before. With
"previous_or_prefix", a request that has no tracked state also inserts its locked prefix again, which counts as a use.
"""

CheckpointRule = Literal["two_calls", "checkpoint"]
"""How a row enters the tree: through a call for running requests and one for finished ones, or `checkpoint`."""

PromptRule = Literal["whole", "split"]
"""Whether a plain tree splits a request's node where its prompt ends, and raises the prompt's priority by one."""

BranchRule = Literal["ignored", "cut", "cut_then_rest"]
"""What a request inserts if its match found KV but no window: its row, or first the part up to there, or both."""

HostLockRule = Literal["lower_half", "both_halves"]
"""Which halves of a split node keep its host locks, in a cache with a host tier."""

SlideRule = Literal["always", "when_due", "whole_pages"]
"""Whether a slide does nothing until the window has passed the freed part. "whole_pages" also rounds the window up."""


_FREE_RULES: dict[NodeFreeRule | None, FreeRule] = {"sorted": "anywhere", "row_order": "page_start"}


class CacheConfig(ExtendingConfig, frozen=True, kw_only=True):
    """The fields that every prefix cache has.

    `size`, `page_size`, `need_sort`, `merge_rule` and `size_swa` describe the allocator below the cache.
    """

    eviction_policy: EvictionPolicy = "lru"
    tlru_threshold: int = 0
    """`tlru` first evicts the leaves that start within so many units of the end of the longest key through them."""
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
    peer_rule: PeerRule | None = None
    node_free_rule: NodeFreeRule | None = None
    split_rule: SplitRule | None = None
    lock_rule: LockRule | None = None
    hit_rule: HitRule | None = None
    evict_rule: EvictRule | None = None
    budget_rule: BudgetRule | None = None
    state_rule: StateRule | None = None
    checkpoint_rule: CheckpointRule | None = None
    prompt_rule: PromptRule | None = None
    duplicate_rule: DuplicateRule | None = None
    branch_rule: BranchRule | None = None
    slide_rule: SlideRule | None = None
    host_lock_rule: HostLockRule | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.eviction_policy not in ALL_POLICIES:
            raise ValueError(f"eviction_policy must be one of {ALL_POLICIES}, not {self.eviction_policy!r}")
        self._at_least(0, "tlru_threshold")
        if (self.size_swa is None) != (self.sliding_window_size is None):
            raise ValueError("size_swa and sliding_window_size go together")
        if self.size_swa is not None:
            self._at_least(self.page_size, "size_swa")
            self._at_least(1, "sliding_window_size")
        if self.mamba_size is not None:
            self._at_least(1, "mamba_size", "mamba_chunk_size")

    def options(self) -> tuple[str, ...]:
        names = ["merge_rule"] if self.need_sort and self.page_size > 1 else []
        names += ["node_free_rule", "hit_rule", "evict_rule", "checkpoint_rule"]
        if self.size_swa is not None:
            names += ["dead_side_rule", "peer_rule", "split_rule", "lock_rule", "branch_rule", "slide_rule"]
        elif self.mamba_size is not None:
            names += ["split_rule", "lock_rule", "budget_rule", "state_rule"]
        else:
            names += ["prompt_rule", "duplicate_rule"]
        return tuple(names)

    def has_checkpoints(self) -> bool:
        """Says whether callers use the calls of `CheckpointCache`."""
        return self.checkpoint_rule == "checkpoint"

    def slide_options(self) -> dict[str, Any]:
        """Gives the keywords that `free_swa_out_of_window_slots` needs to follow this config. The default has none."""
        chosen = {"slide_rule": self.slide_rule, "node_free_rule": self.node_free_rule}
        return {name: value for name, value in chosen.items() if value not in (None, "always", "sorted")}

    def parts(self) -> tuple[Config, ...]:
        return (self.allocator(),)

    def allocator(self) -> AllocatorConfig:
        """Gives the config of the cache's allocator."""
        free_rule = _FREE_RULES.get(self.node_free_rule)
        if self.size_swa is not None:
            return SwaConfig(
                size=self.size,
                size_swa=self.size_swa,
                page_size=self.page_size,
                need_sort=self.need_sort,
                merge_rule=self.merge_rule,
                free_rule=free_rule,
                peer_rule=self.peer_rule,
                debug=self.debug,
            )
        if self.page_size == 1:
            return TokenConfig(size=self.size, need_sort=self.need_sort, debug=self.debug)
        return PagedConfig(
            size=self.size,
            page_size=self.page_size,
            need_sort=self.need_sort,
            merge_rule=self.merge_rule,
            free_rule=free_rule,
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


class TrackingConfig(CacheConfig, frozen=True, kw_only=True):
    """The fields that say at which depths a Mamba tree gets its states. A *depth* is a number of tokens."""

    mamba_track_interval: int | None = None
    """If set, the tree gets the states that requests track, and a decode tracks one every so many tokens.

    If it is None, the tree gets a request's running state, and only where that state ends a page.
    """
    snapshot_rule: SnapshotRule | None = None
    lazy_rule: LazyRule | None = None
    finish_rule: FinishRule | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.mamba_track_interval is not None:
            self._at_least(1, "mamba_track_interval")

    def options(self) -> tuple[str, ...]:
        own = () if self.mamba_track_interval is None else ("snapshot_rule", "lazy_rule", "finish_rule")
        return (*super().options(), *own)

    def checkpoint_grid(self) -> int:
        """Gives the distance between the depths that both the model's kernel and the tree can name."""
        return math.lcm(self.mamba_chunk_size, self.page_size)

    def track_grid(self) -> int | None:
        """Gives the distance between the depths that a decode tracks, or None without tracking."""
        return self.mamba_track_interval and math.lcm(self.checkpoint_grid(), self.mamba_track_interval)


class MambaRadixConfig(TrackingConfig, frozen=True, kw_only=True):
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
