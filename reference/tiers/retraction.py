"""Retraction with `host_pool`, and cache.swa_host, the window tree that supports it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from kvconform.contract.caches.requests import Req
from kvconform.contract.pools.host import HostPool
from kvconform.contract.tiers import GROUP_TIMEOUT, Background, Ranks
from kvconform.contract.tiers.configs import check_device_pool
from kvconform.contract.tiers.retraction import SwaHostConfig
from kvconform.reference.caches.base import Cache
from kvconform.reference.caches.rows import page_align_floor, row_of
from kvconform.reference.caches.swa_radix import SwaRadixCache
from kvconform.reference.indices import as_list, as_tensor
from kvconform.reference.tiers import preconditions
from kvconform.reference.tiers.defaults import AtOnce, GroupRanks, OneRank


@dataclass(eq=False)
class Backup:
    """The host slots that hold one retracted request."""

    host_slots: list[Tensor]
    """The slots in the full side's host pool, and then in the window's if there is one."""


class Retraction(Cache):
    """The part of a cache that keeps retracted requests in its host pools.

    The copies have finished when a call returns, since the caller goes on to free or to read the slots.
    """

    _background: Background
    _ranks: Ranks

    def _host_pools(self) -> list[HostPool]:
        """Gives the full side's host pool, and then the window's if there is one."""
        raise NotImplementedError

    def _has_host_room(self, lengths: list[int]) -> bool:
        raise NotImplementedError

    def reset(self) -> None:
        """Forgets every backup, with the tree. Rules: tiers.reset."""
        super().reset()
        self._backups: list[Backup] = []

    def _saved_slots(self, req: Req) -> list[Tensor]:
        """Gives the device slots that a backup covers on each side, filled up to whole pages."""
        length = len(req.origin_input_ids) + len(req.output_ids) - 1
        preconditions.computed(req, length)
        row = row_of(req.kv, self.req_to_token_pool)[:length]
        sides = [as_list(row)]
        if self.sliding_window_size is not None:
            start = page_align_floor(max(0, length - self.sliding_window_size), self.page_size)
            sides.append(as_list(self.token_to_kv_pool_allocator.translate_loc_from_full_to_swa(row[start:])))
            preconditions.whole_window(sides[1])
        for slots in sides:
            while len(slots) % self.page_size:
                slots.append(slots[-1] + 1)
        return [as_tensor(slots) for slots in sides]

    def retraction_backup(self, req: Req) -> Backup | None:
        """Copies all but the request's last token to the host, or gives None if they do not fit.

        Rules: retraction.host-slots, lifecycle.retraction.
        """
        sides = self._saved_slots(req)
        if not self._has_host_room([len(slots) for slots in sides]):
            return None
        backup = Backup([])
        for pool, slots in zip(self._host_pools(), sides, strict=True):
            host_slots = pool.alloc(len(slots))
            assert host_slots is not None
            backup.host_slots.append(host_slots)
            device_pool = pool.device_pool
            # The getter waits if a load is still filling the request's prefix.
            device_pool.get_key_buffer(device_pool.start_layer + pool.layer_num - 1)
            copy = partial(pool.backup_from_device_all_layer, device_pool, host_slots, slots)
            self._background.submit("writes", copy).result()
        self._backups.append(backup)
        return backup

    def retraction_restore(self, req: Req, backup: Backup) -> None:
        """Copies a backup to the request's present slots, and frees it. Rules: lifecycle.retraction."""
        preconditions.held_backup(backup, self._backups)
        sides = self._saved_slots(req)
        preconditions.restore_lengths(backup, sides)
        for pool, host_slots, slots in zip(self._host_pools(), backup.host_slots, sides, strict=True):
            for layer in range(pool.layer_num):
                copy = partial(pool.load_to_device_per_layer, pool.device_pool, host_slots, slots, layer)
                self._background.submit("loads", copy).result()
        self.retraction_discard(backup)

    def retraction_discard(self, backup: Backup) -> None:
        """Frees a backup's host slots. Rules: retraction.host-slots."""
        preconditions.held_backup(backup, self._backups)
        self._backups.remove(backup)
        for pool, host_slots in zip(self._host_pools(), backup.host_slots, strict=True):
            pool.free(host_slots)


class SwaHostCache(Retraction, SwaRadixCache):
    """A window tree with a host pool for each side. Those hold retracted requests, and no nodes."""

    def __init__(
        self,
        config: SwaHostConfig,
        create: Callable[..., Any],
        token_to_kv_pool_allocator: Any = None,
        req_to_token_pool: Any = None,
        group: Any = None,
        group_timeout: float = GROUP_TIMEOUT,
        ranks: Ranks | None = None,
        background: Background | None = None,
    ) -> None:
        allocator = token_to_kv_pool_allocator or create(config.allocator(), kvcache=create(config.kv_pool))
        pools = []
        for host, name in zip(config.host_pools(), ("full_kv_pool", "swa_kv_pool"), strict=True):
            check_device_pool(host, device_pool := getattr(allocator.get_kvcache(), name, None))
            pools.append(create(host, device_pool=device_pool))
        self.host_pool, self.swa_host_pool = pools
        self._ranks = ranks or (OneRank() if group is None else GroupRanks(group, group_timeout))
        self._background = background or AtOnce()
        super().__init__(config, create, token_to_kv_pool_allocator=allocator, req_to_token_pool=req_to_token_pool)

    def reset(self) -> None:
        """Forgets the tree and every backup, and clears both host pools. Rules: tiers.reset."""
        super().reset()
        for pool in self._host_pools():
            pool.clear()

    def _host_pools(self) -> list[HostPool]:
        return [self.host_pool, self.swa_host_pool]

    def _has_host_room(self, lengths: list[int]) -> bool:
        here = {"host_room": self.host_pool.available_size(), "swa_host_room": self.swa_host_pool.available_size()}
        return all(room >= length for room, length in zip(self._ranks.minimum(here).values(), lengths, strict=True))


CLASSES = {"cache.swa_host": SwaHostCache}
