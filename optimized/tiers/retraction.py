"""Retracted requests in host pools, for the tiered caches and for the window tree and the Mamba tree."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from kvconform.contract.caches.requests import Req
from kvconform.contract.pools.host import HostPool
from kvconform.contract.tiers import GROUP_TIMEOUT, Background, Ranks
from kvconform.contract.tiers.group import KV, MAMBA, SWA, Slots
from kvconform.contract.tiers.retraction import MambaHostConfig, SwaHostConfig
from kvconform.optimized.caches.mamba_radix import MambaRadixCache
from kvconform.optimized.caches.swa_radix import SwaRadixCache
from kvconform.optimized.caches.tree import Tree
from kvconform.optimized.checks import check
from kvconform.optimized.kernels import Kernels
from kvconform.optimized.tiers.group import HostPoolGroup
from kvconform.optimized.tiers.ranks import Group
from kvconform.optimized.tiers.threads import Threads

_TOPICS = {KV: "host_room", SWA: "swa_host_room", MAMBA: "mamba_host_room"}


class Retracting(Tree):
    """The part of a cache that keeps retracted requests in its host pools.

    The caller's backup is only a handle. The cache keeps the slots, so a stale handle cannot free another's.
    """

    _background: Background
    _ranks: Ranks
    host_pool_group: HostPoolGroup

    def _make_room_to_retract(self, lengths: Mapping[str, int]) -> bool:
        """Says whether each host pool has room on every rank. If so, the request's slots are ready to be read."""
        pools = self.host_pool_group.pools
        room = self._ranks.minimum({_TOPICS[name]: pools[name].available_size() for name in lengths})
        return all(room[_TOPICS[name]] >= length for name, length in lengths.items())

    def reset(self) -> None:
        super().reset()
        self._retracted: dict[object, Slots] = {}
        self.host_pool_group.clear()

    def _sides(self, req: Req) -> Slots:
        """Gives the slots to save in each pool.

        It counts on from each page's first slot, which also pads the last page.
        """
        page, length = self.page_size, len(req.origin_input_ids) + len(req.output_ids) - 1
        check(0 < length <= req.kv.kv_committed_len, "the row lacks some of the tokens")
        firsts = {KV: self._row(req.kv)[:length:page].long()}
        if self.sliding_window_size is not None:
            window = firsts[KV][max(length - self.sliding_window_size, 0) // page :]
            firsts[SWA] = self.token_to_kv_pool_allocator.translate_loc_from_full_to_swa(window).long()
            check(firsts[SWA].all(), "a page of the window has no window slots")  # The copy waits anyway.
        offsets = torch.arange(page, device=firsts[KV].device)
        sides = {name: (side[:, None] + offsets).view(-1) for name, side in firsts.items()}
        return sides if req.kv.mamba_pool_idx is None else sides | {MAMBA: req.kv.mamba_pool_idx.view(1)}

    def retraction_backup(self, req: Req) -> object | None:
        group, sides = self.host_pool_group, self._sides(req)
        lengths = {name: len(slots) for name, slots in sides.items()}
        if not self._make_room_to_retract(lengths) or (host_slots := group.alloc(lengths)) is None:
            return None
        self._background.submit("writes", partial(group.backup, host_slots, sides)).result()
        self._retracted[backup := object()] = host_slots
        return backup

    def retraction_restore(self, req: Req, backup: object) -> None:
        check(backup in self._retracted, "the backup is gone, or is another cache's")
        group, host_slots, sides = self.host_pool_group, self._retracted[backup], self._sides(req)
        check([*map(len, host_slots.values())] == [*map(len, sides.values())], "the backup has another length")
        load = partial(group.load_layer, host_slots, sides)
        for job in [self._background.submit("loads", partial(load, layer)) for layer in range(group.layer_num)]:
            job.result()
        req.kv.mamba_needs_clear = False
        self.retraction_discard(backup)

    def retraction_discard(self, backup: object) -> None:
        check(backup in self._retracted, "the backup is gone, or is another cache's")
        self.host_pool_group.free(self._retracted.pop(backup))


class BackupsOnly(Retracting):
    """A tree whose host pools hold retracted requests, and no nodes."""

    def __init__(
        self,
        config: SwaHostConfig | MambaHostConfig,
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
        kvcache, has_states = allocator.get_kvcache(), isinstance(config, MambaHostConfig)
        given = {KV: getattr(kvcache, "full_kv_pool", kvcache if has_states else None)}
        if isinstance(config, MambaHostConfig):
            req_to_token_pool = given[MAMBA] = req_to_token_pool or create(config.table)
        else:
            given[SWA] = getattr(kvcache, "swa_kv_pool", None)
        self.host_pool_group = HostPoolGroup(config.pool_entries(), kernels, device, create, given)
        self.host_pool, self._side_pool = self.host_pool_group.pools.values()
        self._ranks, self._background = ranks or Group(group, group_timeout), background or Threads(device)
        parts = {"token_to_kv_pool_allocator": allocator, "req_to_token_pool": req_to_token_pool}
        super().__init__(config, kernels, device, create, **parts)


class SwaHostCache(BackupsOnly, SwaRadixCache):
    @property
    def swa_host_pool(self) -> HostPool:
        return self._side_pool


class MambaHostCache(BackupsOnly, MambaRadixCache):
    @property
    def mamba_host_pool(self) -> HostPool:
        return self._side_pool


CLASSES = {"cache.swa_host": SwaHostCache, "cache.mamba_host": MambaHostCache}
