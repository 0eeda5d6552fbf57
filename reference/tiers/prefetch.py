"""Prefetch: from the store into the host pool, and from there into the tree."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from kvconform.contract.caches import RadixKey
from kvconform.contract.tiers import Job
from kvconform.contract.tiers.stores import Scope
from kvconform.reference.caches.node import Key
from kvconform.reference.indices import as_tensor
from kvconform.reference.preconditions import require
from kvconform.reference.tiers.backup import StorageTier
from kvconform.reference.tiers.node import Entry, TieredNode

PAGES_PER_READ = 128


@dataclass(eq=False)
class Prefetch:
    """Lengths count units from the anchor's end."""

    rid: str
    anchor: TieredNode
    key: Key
    scope: Scope
    digests: list[str]
    started: float
    lookup: Job[int]
    found: int | None = None
    """Once its `hits` entry is handled: how much of what the lookup found it will read."""
    host_slots: list[int] = field(default_factory=list)
    read: int = 0
    """By the jobs so far. The tree knows only `completed`."""
    completed: int = 0
    finished: bool = False
    """No job will write to its host slots any more."""
    ended: bool = False


class Prefetching(StorageTier):
    _clock: Callable[[], float]

    def reset(self) -> None:
        super().reset()
        self._prefetches: dict[str, Prefetch] = {}
        self._loaded: dict[str, int] = {}
        self.prefetch_tokens_occupied = 0

    def prefetch_from_storage(
        self,
        req_id: str,
        last_host_node: TieredNode,
        new_input_tokens: Sequence[int],
        *,
        extra_key: str | None = None,
        cache_salt: str | None = None,
    ) -> bool:
        anchor, key = last_host_node, self._read_key(RadixKey(new_input_tokens, extra_key, cache_salt=cache_salt))
        self._require_in_tree(anchor)
        require(anchor is self.root or anchor.namespace == key.namespace, "the node is of another namespace")
        if not self.config.storage:
            return False
        scope, digests, length = self._scope(key.namespace), self._digests(anchor, key.units), len(key.units)
        if not (anchor is self.root or anchor.host_slots) or length < self.config.prefetch_threshold:
            return False
        slots_first, host_size = self.config.prefetch_rule == "slots_first", self.config.host_size
        limit = (host_size - self.config.size) * 4 // 5 if slots_first else host_size // 2
        if req_id in self._prefetches or not self._agree("may_prefetch", self.prefetch_tokens_occupied < limit):
            return False

        self._host_lock(anchor, +1)
        if slots_first and self._host_room_for(length) < length:
            self._host_lock(anchor, -1)
            return False
        host_slots = self._take_host_slots(length) if slots_first else []
        lookup = self._background.submit("hits", partial(self._look_up, scope, digests))
        prefetch = Prefetch(req_id, anchor, key, scope, digests, self._clock(), lookup, host_slots=host_slots)
        self._prefetches[req_id] = prefetch
        self.prefetch_tokens_occupied += length
        self._queues["hits"].append(Entry(partial(self._handle_hit, prefetch), [lookup]))
        return True

    def _host_room_for(self, num_slots: int) -> int:
        """If the pool is short, it evicts the whole amount and not the shortfall."""
        room = self._agree("host_room", self.host_pool.available_size())
        return room if room >= num_slots else room + self.evict_host(num_slots)

    # Background work

    def _look_up(self, scope: Scope, digests: list[str]) -> int:
        try:
            return self._store.batch_exists(scope, digests) * self.page_size
        except OSError:
            return 0

    def _read(self, prefetch: Prefetch, start: int, end: int) -> int:
        """Reads up to the first missing page, and gives the length that has been read in all."""
        if prefetch.read < start or prefetch.ended:
            return prefetch.read
        try:
            pages = self._store.batch_get(
                prefetch.scope, prefetch.digests[start // self.page_size : end // self.page_size]
            )
        except OSError:
            pages = []
        for page in pages:
            if len(page) != self.page_size * self.host_pool.size_per_token:
                break
            values = torch.frombuffer(bytearray(page), dtype=self.host_pool.dtype)
            self.host_pool.set_from_flat_data_page(prefetch.host_slots[prefetch.read], values)
            prefetch.read += self.page_size
        return prefetch.read

    # Entries of the queues

    def _handle_hit(self, prefetch: Prefetch) -> None:
        if prefetch.ended:
            self._finish(prefetch)
            return
        found, threshold = self._agree("found", prefetch.lookup.result()), self.config.prefetch_threshold
        if self.config.prefetch_rule != "slots_first" and found >= threshold:
            found = min(found, self._host_room_for(found))
            if found >= threshold:
                prefetch.host_slots = self._take_host_slots(found)
        prefetch.found = found
        if found < threshold and self.config.prefetch_rule == "slots_first":
            self._queues["revokes"].append(Entry(partial(self._revoke, prefetch)))
        elif found < threshold:
            self._revoke(prefetch)
        else:
            step = PAGES_PER_READ * self.page_size
            for start in range(0, found, step):
                job = self._background.submit("reads", partial(self._read, prefetch, start, min(start + step, found)))
                self._queues["reads"].append(Entry(partial(self._handle_progress, prefetch, job), [job]))
            self._queues["reads"].append(Entry(partial(self._handle_end, prefetch)))

    def _handle_progress(self, prefetch: Prefetch, job: Job[int]) -> None:
        if not prefetch.ended:
            agreed_later = self.config.stop_rule == "all_ranks"
            prefetch.completed = job.result() if agreed_later else self._agree("completed", job.result())

    def _handle_end(self, prefetch: Prefetch) -> None:
        if not prefetch.ended and self.config.stop_rule != "all_ranks":
            self._commit(prefetch)
        self._finish(prefetch)

    # The ways to end

    def check_prefetch_progress(self, req_id: str) -> bool:
        prefetch, policy = self._prefetches.get(req_id), self.config.prefetch_policy
        if prefetch is None:
            return True
        timed_out = policy == "timeout" and self._clock() - prefetch.started > self._time_allowed(prefetch)
        if self.config.stop_rule == "all_ranks":
            stop = bool(self._agree("may_stop", policy == "best_effort" or prefetch.finished or timed_out))
            # Ranks that all waited for every page have the same length, unless one of them lost a page.
            if stop and not (
                policy == "wait_complete" and self._agree("read_all", prefetch.completed == prefetch.found)
            ):
                prefetch.completed = self._agree("completed", prefetch.completed)
        else:
            stop = policy == "best_effort" or (policy == "timeout" and not self._agree("may_wait", not timed_out))

        if stop and prefetch.host_slots:
            self._commit(prefetch)
        elif stop:
            self._end(prefetch)
        return stop

    def _time_allowed(self, prefetch: Prefetch) -> float:
        if self.config.timeout_rule == "flat":
            return 3
        found_here = prefetch.lookup.result() if prefetch.lookup.done() else 0
        return 1 + 0.25 * (found_here if prefetch.found is None else prefetch.found) / 1024

    def pop_prefetch_loaded_tokens(self, req_id: str) -> int:
        return self._loaded.pop(req_id, 0)

    def release_aborted_request(self, rid: str) -> None:
        self._loaded.pop(rid, None)
        if prefetch := self._prefetches.get(rid):
            if self.config.stop_rule == "all_ranks":
                prefetch.completed = 0  # The ranks have not agreed on it, and their queues must stay alike.
            self._release(prefetch.host_slots[: prefetch.completed])
            self._end(prefetch)

    def _revoke(self, prefetch: Prefetch) -> None:
        if not prefetch.ended:
            self._end(prefetch)
        self._finish(prefetch)

    def _commit(self, prefetch: Prefetch) -> None:
        anchor, namespace = prefetch.anchor, prefetch.key.namespace
        units, slots = prefetch.key.units[: prefetch.completed], prefetch.host_slots[: prefetch.completed]
        anchor.used = next(self._stamps)
        last: Any = anchor
        for last in self._walk(Key(namespace, units), anchor):
            last.used = next(self._stamps)
        walked = last.end - anchor.end

        has_rest = walked < len(units)
        if has_rest and not (last is self.root or last.host_slots or self.config.write_policy == "write_back"):
            self._release(slots)
            self._loaded[prefetch.rid] = 0
        else:
            if has_rest:
                leaf: Any = self._add_leaf(last, Key(namespace, units[walked:]), [], last.priority)
                leaf.host_slots = slots[walked:]
            self.host_pool.free(as_tensor(slots[:walked]))
            self._loaded[prefetch.rid] = len(units) - walked
        self._end(prefetch)

    def _end(self, prefetch: Prefetch) -> None:
        self._host_lock(prefetch.anchor, -1)
        self.prefetch_tokens_occupied -= len(prefetch.key.units)
        del self._prefetches[prefetch.rid]
        prefetch.ended = True
        self._release_spare_slots(prefetch)

    def _finish(self, prefetch: Prefetch) -> None:
        prefetch.finished = True
        self._release_spare_slots(prefetch)

    def _release_spare_slots(self, prefetch: Prefetch) -> None:
        """The slots past `completed` are nobody's once the tree has what it wants and no job can write to them."""
        if prefetch.ended and prefetch.finished:
            self._release(prefetch.host_slots[prefetch.completed :])

    def _release(self, host_slots: list[int]) -> None:
        for at in range(0, len(host_slots), self.page_size):
            page = as_tensor(host_slots[at : at + self.page_size])
            self._queues["releases"].append(Entry(partial(self.host_pool.free, page)))
