"""The request lifecycle: the calls that a scheduler makes on a cache, its allocator and its request table."""

from collections.abc import Sequence
from typing import Any, Literal, Protocol

import msgspec
import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from kvconform.contract.allocators import Segment
from kvconform.contract.allocators.unified import UnifiedSwaConfig
from kvconform.contract.caches.configs import (
    CacheConfig,
    ChunkConfig,
    DeadSideRule,
    MambaRadixConfig,
    NodeFreeRule,
    RadixConfig,
    SlideRule,
    SwaRadixConfig,
    TrackingConfig,
)
from kvconform.contract.caches.requests import Req
from kvconform.contract.configs import AllocatorConfig, Config, MhaConfig, ReqToTokenConfig, RowRule
from kvconform.contract.pools.hybrid_table import HybridReqToTokenConfig, TrackRule
from kvconform.contract.pools.swa import SwaPoolConfig


class LifecycleConfig(TrackingConfig, frozen=True, kw_only=True):
    """The config of a *stack*: a cache with its allocator, its request table and a KV pool.

    The pool is as small as it can be: each slot has one float32 of K and one of V.
    """

    component = "lifecycle"
    cache: Literal["radix", "chunk"] = "radix"
    max_requests: int
    max_context_len: int
    unified: bool = False
    """If set, the allocator is `allocator.unified_swa`, and its buffer is the KV pool."""
    lazy_compaction: bool = False
    enable_mamba_extra_buffer: bool = False
    enable_mamba_extra_buffer_lazy: bool = False
    row_rule: RowRule | None = None
    track_rule: TrackRule | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._at_least(1, "max_requests", "max_context_len")
        if self.cache not in ("radix", "chunk"):
            raise ValueError(f"cache must be radix or chunk, not {self.cache!r}")
        if self.cache == "radix" and None not in (self.size_swa, self.mamba_size):
            raise ValueError("a tree has a window or Mamba states, not both")
        if self.cache != "radix" and self.mamba_track_interval is not None:
            raise ValueError("mamba_track_interval needs a tree")
        for flag, needed in (
            ("mamba_track_interval", "enable_mamba_extra_buffer"),
            ("unified", "size_swa"),
            ("lazy_compaction", "unified"),
            ("enable_mamba_extra_buffer", "mamba_size"),
            ("enable_mamba_extra_buffer_lazy", "enable_mamba_extra_buffer"),
        ):
            if getattr(self, flag) and not getattr(self, needed):
                raise ValueError(f"{flag} needs {needed}")
        self.parts()

    def options(self) -> tuple[str, ...]:
        return (*super().options(), "row_rule", *["track_rule"] * (self.mamba_size is not None))

    def parts(self) -> tuple[Config, ...]:
        return (self.allocator(), self.table(), self.prefix_cache(), *(() if self.unified else (self.pool(),)))

    def allocator(self) -> AllocatorConfig:
        plain = super().allocator()
        if not self.unified:
            return plain
        fields: dict[str, Any] = msgspec.structs.asdict(plain) | {"free_rule": "anywhere"}
        return UnifiedSwaConfig(
            **fields,
            full_layers=2,
            swa_layers=1,
            layer_bytes=8,
            lazy_compaction=self.lazy_compaction,
        )

    def table(self) -> ReqToTokenConfig:
        plain = ReqToTokenConfig(
            size=self.max_requests, max_context_len=self.max_context_len, row_rule=self.row_rule, debug=self.debug
        )
        if self.mamba_size is None:
            return plain
        return HybridReqToTokenConfig(
            **msgspec.structs.asdict(plain),
            mamba_size=self.mamba_size,
            track_rule=self.track_rule,
            enable_mamba_extra_buffer=self.enable_mamba_extra_buffer,
            enable_mamba_extra_buffer_lazy=self.enable_mamba_extra_buffer_lazy,
        )

    def prefix_cache(self) -> CacheConfig:
        fields = {name: getattr(self, name) for name in CacheConfig.__struct_fields__}
        if self.cache == "chunk":
            fields["mamba_size"] = None
            return ChunkConfig(**fields)
        if self.size_swa is not None:
            return SwaRadixConfig(**fields)
        if self.mamba_size is None:
            return RadixConfig(**fields)
        return MambaRadixConfig(**{name: getattr(self, name) for name in TrackingConfig.__struct_fields__})

    def pool(self) -> Config:
        """Gives the config of the KV pool. With a window, layer 0 has full attention and layer 1 has the window."""
        page = self.page_size
        shared: dict[str, Any] = {"size": self.size // page * page, "page_size": page, "debug": self.debug}
        shared |= {"dtype": "float32", "head_num": 1, "head_dim": 1}
        if self.size_swa is None:
            return MhaConfig(**shared, layer_num=1)
        return SwaPoolConfig(
            **shared, size_swa=self.size_swa // page * page, full_attention_layer_ids=(0,), swa_attention_layer_ids=(1,)
        )


class HostRetraction(Protocol):
    """What the retraction backend `host_pool` asks of a cache. The request has two tokens or more."""

    def retraction_backup(self, req: Req) -> Any:
        """Saves all but the request's last token. It gives None, and holds nothing, if they do not fit."""

    def retraction_restore(self, req: Req, backup: Any) -> None:
        """Copies the backup to the request's present slots, and frees it."""

    def retraction_discard(self, backup: Any) -> None:
        """Frees a backup's host slots."""


class Lifecycle(Protocol):
    """A stack, and the lifecycle's functions, which also work on any other cache with a request table.

    Its factory also takes `kvcache=`, a KV pool to use in place of the small one. A call that finds no room raises
    OutOfSlotsError, and has then given back what it took.
    """

    tree_cache: Any
    """The cache. Its `token_to_kv_pool_allocator` and `req_to_token_pool` are the rest of the stack."""

    def new_request(self, origin_input_ids: Any, **fields: Any) -> Req: ...

    # SGLang has these steps in its scheduler, or on a whole batch record.

    def admit(self, req: Req, tree_cache: Any) -> Tensor:
        """Matches all tokens but the last, locks the match, and gives its slots."""

    def alloc_for_extend(self, reqs: Sequence[Req], seq_lens: Sequence[int], tree_cache: Any) -> Tensor:
        """Grows each row from its prefix and commits it. It gives the new slots, request after request."""

    def alloc_for_decode(self, reqs: Sequence[Req], tree_cache: Any) -> Tensor:
        """Grows each row by one slot and commits it."""

    def alloc_for_spec_decode(self, reqs: Sequence[Req], reserve_lens: Sequence[int], tree_cache: Any) -> Tensor:
        """Grows each row to at least its length. The caller commits the positions that it accepts."""

    def check_decode_mem(self, reqs: Sequence[Req], tree_cache: Any) -> bool:
        """Evicts for a page per request whose last page is full, and says whether that much is free."""

    # These have SGLang's signatures.

    def kv_to_page_indices(self, kv_indices: Tensor, page_size: int) -> NDArray[np.integer[Any]]:
        """Gives the pages of a row, the last of which may be partly filled."""

    def kv_to_page_num(self, num_kv_indices: int, page_size: int) -> int:
        """Counts the pages of a row of so many slots."""

    def page_align_floor(self, length: int, page_size: int) -> int: ...

    def free_swa_out_of_window_slots(
        self,
        req: Req,
        pre_len: int,
        *,
        sliding_window_size: int,
        page_size: int,
        req_to_token_pool: Any,
        token_to_kv_pool_allocator: Any,
        is_chunk_cache: bool = False,
        retain_floor: int | None = None,
        slide_rule: SlideRule = "always",
        node_free_rule: NodeFreeRule = "sorted",
    ) -> None:
        """Frees the request's own window slots that position `pre_len` no longer needs.

        A caller passes each of the two options only where it is not the default.
        """

    def free_kv_row_segments(
        self,
        allocator: Any,
        segments: Sequence[Segment],
        *,
        swa_evicted_seqlen: int,
        dead_side_rule: DeadSideRule = "joined",
    ) -> None:
        """Frees pieces of one row. Their parts before `swa_evicted_seqlen` have no window slots."""

    def maybe_cache_unfinished_req(self, req: Req, tree_cache: Any, *, chunked: bool = False) -> None:
        """Makes the row the prefix of the next extend, and shares it unless the request skips the tree."""

    def evict_from_tree_cache(self, tree_cache: Any, num_tokens: int) -> None:
        """Evicts what the full pool and the window pool each lack of `num_tokens` free slots."""

    def release_kv_cache(self, req: Req, tree_cache: Any, is_insert: bool = True) -> None:
        """Gives up the request's slots, lock, states and row. With `is_insert` the tree keeps what it can."""

    def retraction_backup(
        self, req: Req, tree_cache: Any, req_to_token_pool: Any, token_to_kv_pool_allocator: Any, backend: str
    ) -> bool:
        """Saves the data of all tokens but the last, with `cpu_tensor` or `host_pool`. False says it has no room."""

    def retraction_restore(
        self, req: Req, tree_cache: Any, req_to_token_pool: Any, token_to_kv_pool_allocator: Any, backend: str
    ) -> None:
        """Writes the backup to the request's present slots, and forgets it."""

    def retraction_discard(self, req: Req, tree_cache: Any, backend: str) -> None:
        """Forgets the request's backup, if it has one, and frees its host slots."""

    def available_and_evictable_str(self, tree_cache: Any) -> str: ...
