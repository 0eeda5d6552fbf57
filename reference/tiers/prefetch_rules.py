"""The values of `prefetch_rule`: how each release admits a prefetch, and when it takes the host slots."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from kvconform.contract.tiers.configs import TieredConfig
from kvconform.reference.tiers.node import Entry

if TYPE_CHECKING:
    from kvconform.reference.tiers.prefetch import Prefetch, Prefetching


class LookupFirst:
    """SGLang 0.5.19 looks the pages up first, and takes host slots only for those found. Rules: tiers.prefetch."""

    queues = ("hits", "reads", "backups", "releases")
    """The storage tier's queues, in the order in which a poll handles them."""

    def occupancy_limit(self, config: TieredConfig) -> int:
        return config.host_size // 2

    def slots_before_lookup(self, cache: Prefetching, length: int) -> list[int] | None:
        return []

    def after_lookup(self, cache: Prefetching, prefetch: Prefetch, found: int) -> None:
        """Reads as much of what was found as the host has room for. Below the threshold it revokes at once."""
        if found >= cache.config.prefetch_threshold:
            found = min(found, cache.host_room_for(found))
        prefetch.found = found
        if found >= cache.config.prefetch_threshold:
            prefetch.host_slots = cache.take_host_slots(found)
            cache.start_reads(prefetch, found)
        else:
            cache.revoke(prefetch)


class SlotsFirst:
    """SGLang 0.5.0rc1 takes host slots for the whole key before it looks anything up. Rules: tiers.prefetch."""

    queues = ("hits", "revokes", "reads", "backups", "releases")
    """The storage tier's queues, in the order in which a poll handles them."""

    def occupancy_limit(self, config: TieredConfig) -> int:
        return (config.host_size - config.size) * 4 // 5

    def slots_before_lookup(self, cache: Prefetching, length: int) -> list[int] | None:
        """Takes host slots for the whole key, or gives None if they do not fit even after eviction."""
        return cache.take_host_slots(length) if cache.host_room_for(length) >= length else None

    def after_lookup(self, cache: Prefetching, prefetch: Prefetch, found: int) -> None:
        """Reads what was found. Below the threshold it leaves a revoke for a later poll."""
        prefetch.found = found
        if found >= cache.config.prefetch_threshold:
            cache.start_reads(prefetch, found)
        else:
            cache.queues["revokes"].append(Entry(partial(cache.revoke, prefetch)))


PREFETCH_RULES: dict[str, LookupFirst | SlotsFirst] = {"lookup_first": LookupFirst(), "slots_first": SlotsFirst()}
