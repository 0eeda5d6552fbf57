"""What every cache has: its allocator, its request table, the locks that are out, and its sizes."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from kvconform.contract.caches.configs import CacheConfig
from kvconform.contract.caches.requests import Req, ReqKv
from kvconform.optimized.allocators.counted import is_intercepted, takes_firsts
from kvconform.optimized.allocators.late_copies import LateCopies
from kvconform.optimized.allocators.swa import SwaAllocator
from kvconform.optimized.caches.rows import free_own_segments
from kvconform.optimized.checks import check
from kvconform.optimized.kernels import Kernels


class Lock:
    """One lock on a node. It remembers what it locked, so that the unlock releases exactly that."""

    __slots__ = ("node", "side_spans", "swa_released")

    def __init__(self, node: Any) -> None:
        self.node = node
        self.side_spans: list[tuple[int, int]] = []
        """Bottom up, the `(start, end)` of each node whose window slots or state it locked."""
        self.swa_released = False

    def to_dec_params(self) -> "Lock":
        return self

    swa_uuid_for_lock = property(to_dec_params)


class Cache:
    def __init__(
        self,
        config: CacheConfig,
        kernels: Kernels,
        device: torch.device,
        create: Callable[..., Any],
        token_to_kv_pool_allocator: Any = None,
        req_to_token_pool: Any = None,
    ) -> None:
        self.config, self.device = config, device
        self.page_size, self.sliding_window_size = config.page_size, config.sliding_window_size
        self.token_to_kv_pool_allocator = allocator = token_to_kv_pool_allocator or create(config.allocator())
        self.req_to_token_pool = req_to_token_pool
        self._kernels, self._debug = kernels, config.debug
        self._fits_allocator = (
            takes_firsts(allocator)
            and allocator.page_size == self.page_size
            and isinstance(allocator, SwaAllocator) == self.supports_swa()
        )
        self._copies: LateCopies = allocator.copies if self._frees_firsts else LateCopies(kernels)
        # On a CPU there is no launch to save, and on other devices no one kernel that splits a tensor.
        self._batches_releases = (
            self._frees_firsts and device.type == "cuda" and hasattr(req_to_token_pool, "before_reuse")
        )
        self._in_row_order = config.node_free_rule == "row_order"
        self._checkpoints = config.has_checkpoints()
        self._no_slots = torch.empty(0, dtype=torch.int64, device=device)
        self.reset()

    @property
    def _frees_firsts(self) -> bool:
        return self._fits_allocator and not is_intercepted(self.token_to_kv_pool_allocator)

    def reset(self) -> None:
        self._held: set[Lock] = set()
        self._size = self._protected = 0

    def is_chunk_cache(self) -> bool:
        return False

    def supports_swa(self) -> bool:
        return self.sliding_window_size is not None

    def supports_mamba(self) -> bool:
        return False

    def evictable_size(self) -> int:
        return self._size - self._protected

    def protected_size(self) -> int:
        return self._protected

    def swa_evictable_size(self) -> int:
        return 0

    def swa_protected_size(self) -> int:
        return 0

    def available_and_evictable_str(self) -> str:
        line = f"{self.token_to_kv_pool_allocator.debug_print()} evictable_size={self.evictable_size()}"
        return f"{line} swa_evictable_size={self.swa_evictable_size()}" if self.supports_swa() else line

    def inc_lock_ref(self, node: Any) -> Lock:
        self._held.add(lock := Lock(node))
        return lock

    def dec_lock_ref(self, node: Any, params: Lock, skip_swa: bool = False) -> None:
        self._check_lock(node, params, skip_swa)
        self._held.remove(params)

    def lock(self, node: Any) -> Lock:
        return self.inc_lock_ref(node)

    def unlock(self, lock: Lock) -> None:
        self.dec_lock_ref(lock.node, lock, lock.swa_released)

    def release_swa(self, lock: Lock) -> None:
        """Only a window tree has window locks."""

    def _check_lock(self, node: Any, lock: Lock, swa_released: bool) -> None:
        check(lock in self._held and lock.node is node, "the node is not under this lock")
        check(lock.swa_released == swa_released, "the window part of a lock is released exactly once")

    def _drop_lock(self, req: Req) -> None:
        lock, req.lock = req.lock, None
        self.dec_lock_ref(req.last_node, lock, lock.swa_released)

    def _row(self, kv: ReqKv) -> Tensor:
        """Gives a view of the request's whole row in the table."""
        check(kv.req_pool_idx is not None and self.req_to_token_pool is not None, "the request has no row")
        row: Tensor = self.req_to_token_pool.req_to_token[kv.req_pool_idx]
        return row

    def releasing(self) -> AbstractContextManager[None]:
        """Gives the context for the calls that end a request and free its row. In a group they share their launches."""
        if not (self._batches_releases and self._frees_firsts and self.token_to_kv_pool_allocator.is_grouping):
            return nullcontext()
        self.req_to_token_pool.before_reuse.add(self._copies.flush)
        return self._copies.postponed()

    def free_kv_row(self, kv: ReqKv, ranges: Sequence[tuple[int, int]]) -> None:
        row, filled = self._row(kv), [(start, end) for start, end in ranges if end > start]
        bounds = [kv.cache_protected_len, *(bound for pair in filled for bound in pair), kv.kv_allocated_len]
        check(bounds == sorted(bounds), "the ranges overlap, or reach outside the request's own slots")
        segments = [(row[start:end], start) for start, end in filled]
        free_own_segments(
            self.token_to_kv_pool_allocator, segments, kv.swa_evicted_seqlen, self.config.dead_side_rule or "joined"
        )
