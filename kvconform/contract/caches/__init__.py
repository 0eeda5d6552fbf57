"""The prefix caches' interfaces and records, with SGLang's names and argument order.

A key is a list of *units* (tokens, or pairs of them with `is_eagle`), cut to whole pages. A node holds whole pages
of units, with one slot for each. No call changes or keeps its arguments, and a result stays valid.
"""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from kvconform.contract.caches.requests import Req, ReqKv


@dataclass(slots=True)
class RadixKey:
    """The tokens of a prefix. `extra_key` and `cache_salt` together are its namespace. An empty salt is no salt."""

    token_ids: Sequence[int]
    """Each token must fit int64. An `array("q")` is the quickest to read."""
    extra_key: str | None = None
    _: KW_ONLY
    cache_salt: str | None = None


class MatchPrefixParams(NamedTuple):
    """The arguments of `match_prefix`."""

    key: RadixKey
    cow_mamba: bool = False
    """If set, and the match ends at a node with a state, `req` gets a state slot with a copy of it."""
    req: Req | None = None


class MatchResult(NamedTuple):
    """The slots of a matched prefix, and the node at which it ends. A node stays valid until it is evicted.

    The three nodes differ only in a cache with a host tier.
    """

    device_indices: Tensor
    last_device_node: Any
    last_host_node: Any
    best_match_node: Any
    host_hit_length: int = 0
    mamba_branching_seqlen: int | None = None
    full_kv_hit_length: int = 0


class InsertParams(NamedTuple):
    """The arguments of `insert`."""

    key: RadixKey
    value: Tensor
    """A row with a slot for each unit. The tree takes or frees those from `prev_prefix_len` to the key's end."""
    mamba_value: Tensor | None = None
    """One state slot. It stays the caller's if the result says `mamba_exist`."""
    prev_prefix_len: int = 0
    """The row's first so many slots are the tree's own, from a match that is still locked."""
    swa_evicted_seqlen: int = 0
    """The caller's slots before this position have no window slots."""
    chunked: bool = False
    priority: int = 0
    inserted_len: int = 0
    """With the `hit_rule` "once", nodes that end within this length get no hit, and `chunked` has no effect."""


class InsertResult(NamedTuple):
    """The length that the tree had already, the node at which the key ends, and whether that had a state."""

    prefix_len: int
    last_device_node: Any = None
    mamba_exist: bool = False


class EvictParams(NamedTuple):
    """The amounts to evict: full slots, window slots and Mamba states."""

    num_tokens: int = 0
    swa_num_tokens: int = 0
    mamba_num: int = 0


class KVDemand(NamedTuple):
    """All that an allocation will take: full slots, window slots and Mamba states."""

    full_tokens: int = 0
    window_tokens: int = 0
    state_slots: int = 0


class EvictResult(NamedTuple):
    """The amounts that an eviction freed: full slots, window slots and Mamba states."""

    num_tokens_evicted: int = 0
    swa_num_tokens_evicted: int = 0
    mamba_num_evicted: int = 0


class IncLockRefResult(Protocol):
    """One lock. Both members are opaque: a caller only hands them back."""

    @property
    def swa_uuid_for_lock(self) -> Any: ...

    def to_dec_params(self) -> Any: ...


class NodeInfo(NamedTuple):
    """A copy of what one node holds."""

    start: int
    """The position of its first unit."""
    slots: list[int]
    locks: int
    swa_slots: list[int] | None = None
    """The node's window slots. It is None for a *tombstone*, a node that has lost them, and with no window."""
    swa_locks: int = 0
    mamba_slot: int | None = None
    mamba_locks: int = 0


class PrefixCache(Protocol):
    """A tree, or the chunk cache, which keeps nothing.

    Its factory also takes `token_to_kv_pool_allocator=` and `req_to_token_pool=`. Without the first it builds the
    allocator of its config. Only the calls on requests need the second.
    """

    page_size: int
    sliding_window_size: int | None
    token_to_kv_pool_allocator: Any
    req_to_token_pool: Any

    def is_chunk_cache(self) -> bool: ...

    def supports_swa(self) -> bool: ...

    def supports_mamba(self) -> bool: ...

    def reset(self) -> None:
        """Forgets every node and lock. It frees nothing: the caller clears the allocators."""

    def match_prefix(self, params: MatchPrefixParams) -> MatchResult:
        """Finds the longest usable prefix, and marks its nodes as just used. It may split a node."""

    def insert(self, params: InsertParams) -> InsertResult:
        """Gives a row's slots to the tree, and frees those for the prefix that the tree had already."""

    def inc_lock_ref(self, node: Any) -> IncLockRefResult:
        """Keeps the node and its ancestors, the window that ends with it and its state from eviction."""

    def dec_lock_ref(self, node: Any, params: Any, skip_swa: bool = False) -> None:
        """Releases a lock, of which `params` is `to_dec_params()`. `skip_swa` says that its window part is released."""

    def evict(self, params: EvictParams) -> EvictResult:
        """Frees at least these amounts, as far as locks allow. It never evicts a part of a node."""

    def evict_for_alloc(self, params: EvictParams | KVDemand) -> EvictResult:
        """Evicts as `evict` does, but also stops once the allocator has that much more room.

        It gets a demand only under the `evict_rule` "demand", and then evicts what the allocator lacks of that.
        """

    def evictable_size(self) -> int:
        """Counts the slots of the unlocked nodes."""

    def protected_size(self) -> int:
        """Counts the slots of the locked nodes."""

    def swa_evictable_size(self) -> int:
        """Counts the tree's window slots that no lock holds."""

    def swa_protected_size(self) -> int:
        """Counts the tree's window slots that a lock holds."""

    def describe_nodes(self) -> list[NodeInfo]:
        """Describes every node but the root, in any order. It is for checks, and SGLang has no such call."""

    def available_and_evictable_str(self) -> str:
        """Gives one line of sizes for an out-of-memory message."""

    def cache_unfinished_req(self, req: Req, chunked: bool = False) -> None:
        """Shares the row up to the last extend's length, and makes it the prefix of the next extend."""

    def cache_finished_req(self, req: Req, is_insert: bool = True, *, kv_len_to_handle: int) -> None:
        """Inserts or frees the request's slots up to that length, and releases its lock."""

    def free_kv_row(self, kv: ReqKv, ranges: Sequence[tuple[int, int]]) -> None:
        """Frees ascending, disjoint, half-open ranges of a request's row."""


class CheckpointCache(PrefixCache, Protocol):
    """A cache whose `checkpoint_rule` is "checkpoint". Its locks know their node and whether they have a window."""

    def lock(self, node: Any) -> Any:
        """Does as `inc_lock_ref`."""

    def unlock(self, lock: Any) -> None:
        """Releases all that the lock still holds."""

    def release_swa(self, lock: Any) -> None:
        """Releases the window part of a lock, if it still has one."""

    def checkpoint(self, req: Req, *, up_to: int) -> None:
        """Gives the tree the request's row up to that length, and moves the request's lock to where it ends."""

    def path_device_indices(self, node: Any) -> Tensor:
        """Gives the slots from the root to the node's end, and marks no node as used. Only a tree has this call."""


class SwaPrefixCache(PrefixCache, Protocol):
    """A tree for sliding-window models, whose nodes can lose their window slots and stay in the tree."""

    def dec_swa_lock_only(self, node: Any, swa_uuid_for_lock: Any) -> None:
        """Releases the window part of a lock, and frees nothing."""


class MambaPrefixCache(PrefixCache, Protocol):
    """A tree for Mamba models, in which a node may hold the state after its last token."""

    mamba_allocator: Any
    """The allocator of state slots. If there is a request table, this is the table's own."""

    def mamba_evictable_size(self) -> int: ...

    def mamba_protected_size(self) -> int: ...


class PageHasher(Protocol):
    """The hash that names stored pages. Its digests are 64 hex digits.

    It is SHA-256 over the prior digest's bytes, then each token as 4 little-endian bytes. With `bigram` a unit is two
    neighbouring tokens. A token outside uint32 is an IllegalCallError.
    """

    def hash(self, token_ids: Sequence[int], prior_hash: str | None = None, *, bigram: bool = False) -> str:
        """Gives one digest over all units, even if there are none."""

    def hash_pages(self, token_ids: Sequence[int], prior_hash: str | None = None, *, bigram: bool = False) -> list[str]:
        """Gives one digest per page of units, each chained to the one before. The last page may be partial."""

    def hash_to_int64(self, digest: str) -> int:
        """Reads the first 16 hex digits of a digest as a signed number."""
