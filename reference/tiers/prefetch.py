"""Prefetch: from the store into the host pool, and from there into the tree.

This file has what all releases share. Where they differ, prefetch_rules.py and stop_rules.py have each one's rule.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from kvconform.contract.caches import RadixKey
from kvconform.contract.tiers import Job
from kvconform.contract.tiers.group import KV
from kvconform.contract.tiers.stores import Scope
from kvconform.reference.caches.node import Key
from kvconform.reference.indices import as_tensor
from kvconform.reference.tiers import preconditions
from kvconform.reference.tiers.backup import StorageTier
from kvconform.reference.tiers.node import Entry, TieredNode
from kvconform.reference.tiers.prefetch_rules import PREFETCH_RULES, LookupFirst, SlotsFirst
from kvconform.reference.tiers.stop_rules import STOP_RULES, TIMEOUT_RULES, AllRanks, AnyRank

PAGES_PER_READ = 128


@dataclass(eq=False)
class Prefetch:
    """One request's prefetch of the units after its *anchor*, the node at which its match ended.

    Lengths count units from the anchor's end.
    """

    rid: str
    anchor: TieredNode
    key: Key
    scope: Scope
    digests: list[str]
    started: float
    lookup: Job[int]
    release_anchor: Callable[[], None]
    found: int | None = None
    """The length that the prefetch will read. It is None until the lookup is handled."""
    host_slots: list[int] = field(default_factory=list)
    read: int = 0
    """The length that the jobs have read so far."""
    completed: int = 0
    """The length that the polls have learned of. Only this much may enter the tree."""
    jobs_over: bool = False
    """No job will write to the host slots any more."""
    ended: bool = False
    """The prefetch has been committed, revoked or aborted. Its jobs may still be running."""


class Prefetching(StorageTier):
    """The part of a tiered cache that prefetches. A prefetch looks its pages up, reads them, and commits them."""

    _clock: Callable[[], float]

    @property
    def _prefetch_rule(self) -> LookupFirst | SlotsFirst:
        return PREFETCH_RULES[self.config.prefetch_rule or "lookup_first"]

    @property
    def _stop_rule(self) -> AnyRank | AllRanks:
        return STOP_RULES[self.config.stop_rule or "any_rank"]

    def reset(self) -> None:
        """Forgets every prefetch, with the tree and the queues. Rules: tiers.reset."""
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
        """Starts the lookup of the tokens after a match, and says whether a prefetch started. Rules: tiers.prefetch."""
        anchor, key = last_host_node, self._read_key(RadixKey(new_input_tokens, extra_key, cache_salt=cache_salt))
        preconditions.prefetch(self, anchor, key)
        if not self.config.storage:
            return False
        scope, digests, length = (
            self._scope(key.namespace),
            self._digests(anchor, key.namespace, key.units),
            len(key.units),
        )
        if not (anchor is self.root or anchor.host_slots) or length < self.config.prefetch_threshold:
            return False
        limit = self._prefetch_rule.occupancy_limit(self.config)
        if req_id in self._prefetches or not self.agree("may_prefetch", self.prefetch_tokens_occupied < limit):
            return False

        release_anchor = self._lock_on_host(anchor)
        host_slots = self._prefetch_rule.slots_before_lookup(self, length)
        if host_slots is None:
            release_anchor()
            return False
        lookup = self._background.submit("hits", partial(self._look_up, scope, digests))
        prefetch = Prefetch(
            req_id, anchor, key, scope, digests, self._clock(), lookup, release_anchor, host_slots=host_slots
        )
        self._prefetches[req_id] = prefetch
        self.prefetch_tokens_occupied += length
        self.queues["hits"].append(Entry(partial(self._handle_hit, prefetch), [lookup]))
        return True

    def host_room_for(self, num_slots: int) -> int:
        """Counts the free host slots. If they are too few, it first evicts the whole amount and not the shortfall."""
        room = self.agree("host_room", self.host_pool.available_size())
        return room if room >= num_slots else room + self.evict_host(num_slots)

    # Background work

    def _look_up(self, scope: Scope, digests: list[str]) -> int:
        return self.host_pool_group.batch_exists(self._store, scope, digests) * self.page_size

    def _read(self, prefetch: Prefetch, start: int, end: int) -> int:
        """Reads up to the first missing page, and gives the length that has been read in all."""
        if prefetch.read < start or prefetch.ended:
            return prefetch.read
        digests = prefetch.digests[start // self.page_size : end // self.page_size]
        slots = {KV: as_tensor(prefetch.host_slots[start:end])}
        prefetch.read += self.host_pool_group.read_storage(self._store, prefetch.scope, digests, slots) * self.page_size
        return prefetch.read

    # Entries of the queues

    def _handle_hit(self, prefetch: Prefetch) -> None:
        if prefetch.ended:
            self._note_jobs_over(prefetch)
        else:
            self._prefetch_rule.after_lookup(self, prefetch, self.agree("found", prefetch.lookup.result()))

    def start_reads(self, prefetch: Prefetch, length: int) -> None:
        """Starts a job for each 128 pages, and queues a last entry that marks their end.

        With sidecars one more entry comes before that, in which SGLang reports the pools that have slots of their own.

        Rules: tiers.background.
        """
        step = PAGES_PER_READ * self.page_size
        for start in range(0, length, step):
            job = self._background.submit("reads", partial(self._read, prefetch, start, min(start + step, length)))
            self.queues["reads"].append(Entry(partial(self._handle_read, prefetch, job), [job]))
        if len(self.host_pool_group.entries) > 1:
            self.queues["reads"].append(Entry(lambda: None))
        self.queues["reads"].append(Entry(partial(self._handle_end_of_reads, prefetch)))

    def _handle_read(self, prefetch: Prefetch, job: Job[int]) -> None:
        if not prefetch.ended:
            self._stop_rule.after_read(self, prefetch, job.result())

    def _handle_end_of_reads(self, prefetch: Prefetch) -> None:
        if not prefetch.ended:
            self._stop_rule.after_last_read(self, prefetch)
        self._note_jobs_over(prefetch)

    # The ways to end

    def check_prefetch_progress(self, req_id: str) -> bool:
        """Stops the prefetch if its policy says so, and says whether it has ended. Rules: tiers.prefetch-end."""
        prefetch, policy = self._prefetches.get(req_id), self.config.prefetch_policy
        if prefetch is None:
            return True
        time_allowed = TIMEOUT_RULES[self.config.timeout_rule or "scaled"]
        timed_out = policy == "timeout" and self._clock() - prefetch.started > time_allowed(prefetch)
        stop = self._stop_rule.decide_to_stop(self, prefetch, timed_out)
        if stop and prefetch.host_slots:
            self.commit(prefetch)
        elif stop:
            self._end(prefetch)
        return stop

    def pop_prefetch_loaded_tokens(self, req_id: str) -> int:
        """Counts the tokens that an ended prefetch added to the tree, once. Rules: tiers.prefetch-end."""
        return self._loaded.pop(req_id, 0)

    def release_aborted_request(self, rid: str) -> None:
        """Ends the request's prefetch, if it has one, and adds nothing to the tree. Rules: tiers.prefetch-end."""
        self._loaded.pop(rid, None)
        if prefetch := self._prefetches.get(rid):
            self._stop_rule.before_abort(prefetch)
            self._release(prefetch.host_slots[: prefetch.completed])
            self._end(prefetch)

    def revoke(self, prefetch: Prefetch) -> None:
        """Ends a prefetch that has found too little to start any read. Rules: tiers.prefetch-end."""
        if not prefetch.ended:
            self._end(prefetch)
        self._note_jobs_over(prefetch)

    def commit(self, prefetch: Prefetch) -> None:
        """Ends a prefetch, and adds those of its completed pages that the tree lacks as a host-only leaf.

        Except under write-back, a node on the way that has no host copy gets one under the `refill_rule` "refill".
        Under "drop", nothing is added below such a node.

        Rules: tiers.prefetch-end.
        """
        anchor, namespace = prefetch.anchor, prefetch.key.namespace
        units, slots = prefetch.key.units[: prefetch.completed], prefetch.host_slots[: prefetch.completed]
        anchor.used = next(self._stamps)
        refills = self.config.refill_rule == "refill" and self.config.write_policy != "write_back"
        last: Any = anchor
        spare: list[int] = []
        for last in self._walk(Key(namespace, units), anchor):
            last.used = next(self._stamps)
            its_slots = slots[last.start - anchor.end : last.end - anchor.end]
            if refills and not last.host_slots:
                last.host_slots = its_slots
            else:
                spare += its_slots
        walked = last.end - anchor.end

        has_rest = walked < len(units)
        if has_rest and not (last is self.root or last.host_slots or self.config.write_policy == "write_back"):
            self._release(slots)
            self._loaded[prefetch.rid] = 0
        else:
            if has_rest:
                leaf: Any = self._add_leaf(last, Key(namespace, units[walked:]), [], last.priority)
                leaf.host_slots = slots[walked:]
            self.host_pool.free(as_tensor(spare))
            self._loaded[prefetch.rid] = len(units) - len(spare)
        self._end(prefetch)

    def _end(self, prefetch: Prefetch) -> None:
        prefetch.release_anchor()
        self.prefetch_tokens_occupied -= len(prefetch.key.units)
        del self._prefetches[prefetch.rid]
        prefetch.ended = True
        self._release_spare_slots(prefetch)

    def _note_jobs_over(self, prefetch: Prefetch) -> None:
        prefetch.jobs_over = True
        self._release_spare_slots(prefetch)

    def _release_spare_slots(self, prefetch: Prefetch) -> None:
        """Releases the slots past `completed`, once the prefetch has ended and no job can write to them."""
        if prefetch.ended and prefetch.jobs_over:
            self._release(prefetch.host_slots[prefetch.completed :])

    def _release(self, host_slots: list[int]) -> None:
        """Queues each page of these slots, for a later poll to free."""
        for at in range(0, len(host_slots), self.page_size):
            page = as_tensor(host_slots[at : at + self.page_size])
            self.queues["releases"].append(Entry(partial(self.host_pool.free, page)))
