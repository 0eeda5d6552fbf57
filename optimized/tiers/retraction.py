"""Retracted requests in host pools, for the tiered cache and for cache.swa_host."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvconform.contract.caches.requests import Req
from kvconform.contract.pools.host import HostPool
from kvconform.contract.tiers import GROUP_TIMEOUT, Background, Ranks
from kvconform.contract.tiers.configs import check_device_pool
from kvconform.contract.tiers.retraction import SwaHostConfig
from kvconform.optimized.caches.swa_radix import SwaRadixCache
from kvconform.optimized.caches.tree import Tree
from kvconform.optimized.checks import check
from kvconform.optimized.kernels import Kernels
from kvconform.optimized.tiers.ranks import Group
from kvconform.optimized.tiers.threads import Threads


class _Part(NamedTuple):
    pool: HostPool
    host_slots: Tensor


class Retracting(Tree):
    """The part of a cache that keeps retracted requests in its host pools.

    The caller's backup is only a handle. The cache keeps the slots, so a stale handle cannot free another's.
    """

    _background: Background
    _pools: tuple[HostPool, ...]

    def _make_room_to_retract(self, *lengths: int) -> bool:
        """Says whether each of `_pools` has room on every rank. If so, the request's slots are ready to be read."""
        raise NotImplementedError

    def reset(self) -> None:
        super().reset()
        self._retracted: dict[object, list[_Part]] = {}
        for pool in self._pools:
            pool.clear()

    def _sides(self, req: Req) -> list[Tensor]:
        """Gives the slots to save on each side.

        It counts on from each page's first slot, which also pads the last page.
        """
        page, length = self.page_size, len(req.origin_input_ids) + len(req.output_ids) - 1
        check(0 < length <= req.kv.kv_committed_len, "the row lacks some of the tokens")
        firsts = [self._row(req.kv)[:length:page].long()]
        if self.sliding_window_size is not None:
            window = firsts[0][max(length - self.sliding_window_size, 0) // page :]
            firsts.append(self.token_to_kv_pool_allocator.translate_loc_from_full_to_swa(window).long())
            check(firsts[1].all(), "a page of the window has no window slots")  # The copy waits for the device anyway.
        return [(side[:, None] + torch.arange(page, device=side.device)).view(-1) for side in firsts]

    def retraction_backup(self, req: Req) -> object | None:
        sides = self._sides(req)
        if not self._make_room_to_retract(*map(len, sides)):
            return None
        parts, jobs = [], []
        for pool, slots in zip(self._pools, sides, strict=True):
            host_slots: Any = pool.alloc(len(slots))
            parts.append(_Part(pool, host_slots))
            copy = partial(pool.backup_from_device_all_layer, pool.device_pool, host_slots, slots)
            jobs.append(self._background.submit("writes", copy))
        for job in jobs:
            job.result()
        self._retracted[backup := object()] = parts
        return backup

    def retraction_restore(self, req: Req, backup: object) -> None:
        check(backup in self._retracted, "the backup is gone, or is another cache's")
        pairs = list(zip(self._retracted[backup], self._sides(req), strict=True))
        check(all(len(part.host_slots) == len(slots) for part, slots in pairs), "the backup has another length")
        copies = [
            partial(pool.load_to_device_per_layer, pool.device_pool, host_slots, slots, layer)
            for (pool, host_slots), slots in pairs
            for layer in range(pool.layer_num)
        ]
        for job in [self._background.submit("loads", copy) for copy in copies]:
            job.result()
        self.retraction_discard(backup)

    def retraction_discard(self, backup: object) -> None:
        check(backup in self._retracted, "the backup is gone, or is another cache's")
        for pool, host_slots in self._retracted.pop(backup):
            pool.free(host_slots)


class SwaHostCache(Retracting, SwaRadixCache):
    def __init__(
        self,
        config: SwaHostConfig,
        kernels: Kernels,
        device: torch.device,
        create: Callable[..., Any],
        token_to_kv_pool_allocator: Any = None,
        req_to_token_pool: Any = None,
        group: Any = None,
        group_timeout: float = GROUP_TIMEOUT,
        ranks: Ranks | None = None,
        background: Background | None = None,
    ) -> None:
        allocator = token_to_kv_pool_allocator or create(config.allocator(), kvcache=create(config.kv_pool))

        def mirror(host: Any, side: str) -> Any:
            check_device_pool(host, pool := getattr(allocator.get_kvcache(), side, None))
            return create(host, device_pool=pool)

        self._pools = tuple(map(mirror, config.host_pools(), ("full_kv_pool", "swa_kv_pool")))
        self.host_pool, self.swa_host_pool = self._pools
        self._ranks, self._background = ranks or Group(group, group_timeout), background or Threads(device)
        parts = {"token_to_kv_pool_allocator": allocator, "req_to_token_pool": req_to_token_pool}
        super().__init__(config, kernels, device, create, **parts)

    def _make_room_to_retract(self, *lengths: int) -> bool:
        full, window = (pool.available_size() for pool in self._pools)
        room = self._ranks.minimum({"host_room": full, "swa_host_room": window})
        return room["host_room"] >= lengths[0] and room["swa_host_room"] >= lengths[1]


CLASSES = {"cache.swa_host": SwaHostCache}
