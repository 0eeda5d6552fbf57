"""The base class of the chunk cache and the trees."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from kvconform.contract.caches.configs import CacheConfig
from kvconform.contract.caches.requests import Req, ReqKv
from kvconform.reference.caches import preconditions
from kvconform.reference.caches.rows import free_kv_row_segments, row_of


@dataclass(eq=False)
class Lock:
    """One lock on a node. It remembers what it locked, so that the unlock releases exactly that."""

    node: Any
    window: list[range] = field(default_factory=list)
    """The positions on whose nodes the lock counts as a window lock."""
    window_released: bool = False
    state: bool = False
    """Whether the lock counts as a lock on the node's Mamba state."""

    @property
    def swa_uuid_for_lock(self) -> "Lock":
        """The token that `dec_swa_lock_only` takes, which is the lock itself. Rules: cache.lock."""
        return self

    def to_dec_params(self) -> "Lock":
        """Gives what `dec_lock_ref` takes, which is the lock itself. Rules: cache.lock."""
        return self


class Cache(ABC):
    """A prefix cache over an allocator. This class keeps the list of held locks, and frees parts of rows."""

    def __init__(
        self,
        config: CacheConfig,
        create: Callable[..., Any],
        token_to_kv_pool_allocator: Any = None,
        req_to_token_pool: Any = None,
    ) -> None:
        self.config = config
        self.page_size = config.page_size
        self.sliding_window_size = config.sliding_window_size
        self.token_to_kv_pool_allocator = token_to_kv_pool_allocator or create(config.allocator())
        self.req_to_token_pool = req_to_token_pool
        self.reset()

    def reset(self) -> None:
        """Forgets every lock. Rules: cache.reset."""
        self.held_locks: list[Lock] = []

    def is_chunk_cache(self) -> bool:
        return False

    def supports_swa(self) -> bool:
        return self.sliding_window_size is not None

    def supports_mamba(self) -> bool:
        return False

    @abstractmethod
    def evictable_size(self) -> int: ...

    def swa_evictable_size(self) -> int:
        """Gives 0, as only a window tree holds window slots. Rules: cache.sizes."""
        return 0

    def swa_protected_size(self) -> int:
        """Gives 0, as only a window tree holds window slots. Rules: cache.sizes."""
        return 0

    def available_and_evictable_str(self) -> str:
        """Gives one line of sizes for an out-of-memory message."""
        allocator = self.token_to_kv_pool_allocator
        if not self.supports_swa():
            return f"available {allocator.available_size()}, evictable {self.evictable_size()}"
        return (
            f"full: available {allocator.full_available_size()}, evictable {self.evictable_size()}; "
            f"window: available {allocator.swa_available_size()}, evictable {self.swa_evictable_size()}"
        )

    def inc_lock_ref(self, node: Any) -> Lock:
        """Records a new lock on the node. A tree also counts the lock in its nodes. Rules: cache.lock."""
        self.held_locks.append(Lock(node))
        return self.held_locks[-1]

    def dec_lock_ref(self, node: Any, params: Lock, skip_swa: bool = False) -> None:
        """Forgets a lock that `inc_lock_ref` gave for this node. Rules: cache.lock."""
        preconditions.dec_lock_ref(self, node, params, skip_swa)
        self.held_locks.remove(params)

    def lock(self, node: Any) -> Lock:
        """Does as `inc_lock_ref`. Rules: cache.lock."""
        return self.inc_lock_ref(node)

    def unlock(self, lock: Lock) -> None:
        """Releases all that the lock still holds. Rules: cache.lock."""
        self.dec_lock_ref(lock.node, lock, skip_swa=lock.window_released)

    def release_swa(self, lock: Lock) -> None:
        """Releases the window part of a lock, which here holds nothing. Rules: cache.lock."""
        lock.window_released = True

    def _unlock_request(self, req: Req) -> None:
        self.dec_lock_ref(req.last_node, req.lock, skip_swa=req.lock.window_released)
        req.lock = None

    def free_kv_row(self, kv: ReqKv, ranges: Sequence[tuple[int, int]]) -> None:
        """Frees these half-open ranges of a request's row. Rules: lifecycle.release, cache.free-order."""
        row = row_of(kv, self.req_to_token_pool)
        ranges = [(start, end) for start, end in ranges if start < end]
        preconditions.free_kv_row(kv, len(row), ranges)
        free_kv_row_segments(
            self.token_to_kv_pool_allocator,
            [(row[start:end], start) for start, end in ranges],
            swa_evicted_seqlen=kv.swa_evicted_seqlen,
            dead_side_rule=self.config.dead_side_rule or "joined",
        )
