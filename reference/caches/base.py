"""What the chunk cache and the trees do alike."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from kvconform.contract.caches.configs import CacheConfig
from kvconform.contract.caches.requests import Req, ReqKv
from kvconform.reference.caches.rows import free_kv_row_segments, row_of
from kvconform.reference.preconditions import require


@dataclass(eq=False)
class Lock:
    """It remembers what it locked, so that the unlock releases exactly that."""

    node: Any
    window: list[range] = field(default_factory=list)
    """The positions whose window slots it holds."""
    window_released: bool = False
    state: bool = False

    @property
    def swa_uuid_for_lock(self) -> "Lock":
        return self

    def to_dec_params(self) -> "Lock":
        return self


class Cache(ABC):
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
        self._locks: list[Lock] = []

    def is_chunk_cache(self) -> bool:
        return False

    def supports_swa(self) -> bool:
        return self.sliding_window_size is not None

    def supports_mamba(self) -> bool:
        return False

    @abstractmethod
    def evictable_size(self) -> int: ...

    def swa_evictable_size(self) -> int:
        return 0

    def swa_protected_size(self) -> int:
        return 0

    def available_and_evictable_str(self) -> str:
        allocator = self.token_to_kv_pool_allocator
        if not self.supports_swa():
            return f"available {allocator.available_size()}, evictable {self.evictable_size()}"
        return (
            f"full: available {allocator.full_available_size()}, evictable {self.evictable_size()}; "
            f"window: available {allocator.swa_available_size()}, evictable {self.swa_evictable_size()}"
        )

    def inc_lock_ref(self, node: Any) -> Lock:
        self._locks.append(Lock(node))
        return self._locks[-1]

    def dec_lock_ref(self, node: Any, params: Lock, skip_swa: bool = False) -> None:
        self._require_held(node, params)
        require(skip_swa == params.window_released, "skip_swa must say whether the window part was released")
        self._locks.remove(params)

    def _require_held(self, node: Any, lock: Lock) -> None:
        require(lock in self._locks and lock.node is node, "this lock is not held on this node")

    def _unlock_request(self, req: Req) -> None:
        self.dec_lock_ref(req.last_node, req.lock, skip_swa=req.lock.window_released)
        req.lock = None

    def free_kv_row(self, kv: ReqKv, ranges: Sequence[tuple[int, int]]) -> None:
        row = row_of(kv, self.req_to_token_pool)
        ranges = [(start, end) for start, end in ranges if start < end]
        reached = kv.cache_protected_len
        for start, end in ranges:
            require(
                reached <= start and end <= len(row),
                f"range [{start}, {end}) is out of order, or outside the request's own part of its row",
            )
            reached = end
        free_kv_row_segments(
            self.token_to_kv_pool_allocator,
            [(row[start:end], start) for start, end in ranges],
            swa_evicted_seqlen=kv.swa_evicted_seqlen,
            dead_side_rule=self.config.dead_side_rule or "joined",
        )
