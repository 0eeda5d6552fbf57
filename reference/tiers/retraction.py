"""Retraction with `host_pool`, and the window tree and the Mamba tree that support it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from kvconform.contract.caches.requests import Req
from kvconform.contract.pools.host import HostPool
from kvconform.contract.tiers import GROUP_TIMEOUT, Background, Ranks
from kvconform.contract.tiers.group import KV, MAMBA, SWA, Slots
from kvconform.contract.tiers.retraction import MambaHostConfig, SwaHostConfig
from kvconform.reference.caches.base import Cache
from kvconform.reference.caches.mamba_radix import MambaRadixCache
from kvconform.reference.caches.rows import page_align_floor, row_of
from kvconform.reference.caches.swa_radix import SwaRadixCache
from kvconform.reference.indices import as_list, as_tensor
from kvconform.reference.tiers import preconditions
from kvconform.reference.tiers.defaults import AtOnce, GroupRanks, OneRank
from kvconform.reference.tiers.group import HostPoolGroup


@dataclass(eq=False)
class Backup:
    """The host slots that hold one retracted request."""

    host_slots: Slots


class Retraction(Cache):
    """The part of a cache that keeps retracted requests in its host pools.

    The copies have finished when a call returns, since the caller goes on to free or to read the slots.
    """

    host_pool_group: HostPoolGroup
    _background: Background
    _ranks: Ranks

    def _prepare_backup(self, lengths: Mapping[str, int]) -> bool:
        """Says whether every rank has so many free slots in each host pool. Rules: tiers.ranks-agree."""
        topics = {name: "host_room" if name == KV else f"{name}_host_room" for name in lengths}
        here = {topic: self.host_pool_group.get_pool(name).available_size() for name, topic in topics.items()}
        room = self._ranks.minimum(here)
        return all(room[topic] >= lengths[name] for name, topic in topics.items())

    def reset(self) -> None:
        """Forgets every backup, with the tree, and clears the host pools. Rules: tiers.reset."""
        super().reset()
        self._backups: list[Backup] = []
        self.host_pool_group.clear()

    def _saved_slots(self, req: Req) -> Slots:
        """Gives the device slots that a backup covers in each pool, filled up to whole pages."""
        length = len(req.origin_input_ids) + len(req.output_ids) - 1
        preconditions.computed(req, length)
        row = row_of(req.kv, self.req_to_token_pool)[:length]
        sides = {KV: as_list(row)}
        if self.sliding_window_size is not None:
            start = page_align_floor(max(0, length - self.sliding_window_size), self.page_size)
            sides[SWA] = as_list(self.token_to_kv_pool_allocator.translate_loc_from_full_to_swa(row[start:]))
            preconditions.whole_window(sides[SWA])
        for slots in sides.values():
            while len(slots) % self.page_size:
                slots.append(slots[-1] + 1)
        if req.kv.mamba_pool_idx is not None:
            sides[MAMBA] = [int(req.kv.mamba_pool_idx)]
        return {name: as_tensor(slots) for name, slots in sides.items()}

    def retraction_backup(self, req: Req) -> Backup | None:
        """Copies all but the request's last token to the host, or gives None if they do not fit.

        Rules: retraction.host-slots, lifecycle.retraction, sides.travel.
        """
        group, sides = self.host_pool_group, self._saved_slots(req)
        lengths = {name: len(slots) for name, slots in sides.items()}
        if not self._prepare_backup(lengths):
            return None
        host_slots = group.alloc(lengths)
        assert host_slots is not None
        self._background.submit("writes", partial(group.backup, host_slots, sides)).result()
        self._backups.append(Backup(host_slots))
        return self._backups[-1]

    def retraction_restore(self, req: Req, backup: Backup) -> None:
        """Copies a backup to the request's present slots, and frees it. Rules: lifecycle.retraction, sides.travel."""
        preconditions.held_backup(backup, self._backups)
        group, sides = self.host_pool_group, self._saved_slots(req)
        preconditions.restore_lengths(backup, sides)
        for layer in range(group.layer_num):
            self._background.submit("loads", partial(group.load_layer, backup.host_slots, sides, layer)).result()
        req.kv.mamba_needs_clear = False
        self.retraction_discard(backup)

    def retraction_discard(self, backup: Backup) -> None:
        """Frees a backup's host slots. Rules: retraction.host-slots."""
        preconditions.held_backup(backup, self._backups)
        self._backups.remove(backup)
        self.host_pool_group.free(backup.host_slots)


class BackupsOnly(Retraction):
    """A tree whose host pools hold retracted requests, and no nodes."""

    def __init__(
        self,
        config: SwaHostConfig | MambaHostConfig,
        create: Callable[..., Any],
        token_to_kv_pool_allocator: Any = None,
        req_to_token_pool: Any = None,
        group: Any = None,
        group_timeout: float = GROUP_TIMEOUT,
        ranks: Ranks | None = None,
        background: Background | None = None,
    ) -> None:
        allocator = token_to_kv_pool_allocator or create(config.allocator(), kvcache=create(config.kv_pool))
        kvcache, table = allocator.get_kvcache(), req_to_token_pool
        if isinstance(config, SwaHostConfig):
            given = {KV: getattr(kvcache, "full_kv_pool", None), SWA: getattr(kvcache, "swa_kv_pool", None)}
        else:
            table = table or create(config.table)
            given = {KV: getattr(kvcache, "full_kv_pool", kvcache), MAMBA: table}
        self.host_pool_group = HostPoolGroup(config.pool_entries(), create, given)
        self.host_pool = self.host_pool_group.get_pool(KV)
        self._ranks = ranks or (OneRank() if group is None else GroupRanks(group, group_timeout))
        self._background = background or AtOnce()
        super().__init__(config, create, token_to_kv_pool_allocator=allocator, req_to_token_pool=table)


class SwaHostCache(BackupsOnly, SwaRadixCache):
    """A window tree with a host pool for each side."""

    @property
    def swa_host_pool(self) -> HostPool:
        return self.host_pool_group.get_pool(SWA)


class MambaHostCache(BackupsOnly, MambaRadixCache):
    """A Mamba tree with a host pool for its KV, and one for its states."""

    @property
    def mamba_host_pool(self) -> HostPool:
        return self.host_pool_group.get_pool(MAMBA)


CLASSES = {"cache.swa_host": SwaHostCache, "cache.mamba_host": MambaHostCache}
