"""The part of the tiered cache that prefetches pages from the store to the host pool, and into the tree."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from kvconform.contract.caches import RadixKey
from kvconform.contract.tiers import Job
from kvconform.optimized.caches.keys import Key
from kvconform.optimized.checks import check
from kvconform.optimized.tiers.backup import StorageTier
from kvconform.optimized.tiers.group import BATCH_PAGES
from kvconform.optimized.tiers.page_io import Chain
from kvconform.optimized.tiers.tree import HostPages, TierNode


@dataclass(slots=True, eq=False)
class _Prefetch:
    """One request's prefetch of the units after the node `anchor`. `found` and `completed` count pages."""

    rid: str
    anchor: TierNode
    key: Key
    chain: Chain
    lookup: Job[int]
    since: float
    pages: HostPages
    unlock_anchor: Callable[[], None]
    found: int | None = None
    completed: int = 0
    in_queue: bool = True
    """A queue's entry still names the prefetch, so a job may yet write to its pages."""
    ongoing: bool = True


class Prefetcher(StorageTier):
    _clock: Callable[[], float]

    def reset(self) -> None:
        super().reset()
        self.prefetch_tokens_occupied = 0
        self._ongoing: dict[str, _Prefetch] = {}
        self._added: dict[str, int] = {}
        self._releases: deque[int] = deque()
        """The queue `releases`, as host pages. They are freed in one call."""
        self._slots_first = self.config.prefetch_rule == "slots_first"
        self._all_ranks = self.config.stop_rule == "all_ranks"

    def prefetch_from_storage(
        self,
        req_id: str,
        last_host_node: TierNode,
        new_input_tokens: Sequence[int],
        *,
        extra_key: str | None = None,
        cache_salt: str | None = None,
    ) -> bool:
        config, anchor = self.config, last_host_node
        key = self._keys.read(RadixKey(new_input_tokens, extra_key, cache_salt=cache_salt))
        self._check_attached(anchor)
        check(anchor is self.root or anchor.namespace == key.namespace, "the node is in another namespace")
        if not config.storage:
            return False
        self._check_tokens(key)
        if key.length < config.prefetch_threshold or req_id in self._ongoing:
            return False
        if anchor.host_pages is None and anchor is not self.root:
            return False
        capacity = int(0.8 * (config.host_size - config.size)) if self._slots_first else config.host_size >> 1
        if not self._agree(may_prefetch=int(self.prefetch_tokens_occupied < capacity)):
            return False

        unlock = self._host_lock(anchor)
        if self._slots_first and self._reclaim_host(key.length) < key.length:
            unlock()
            return False
        pages = self._alloc_host(key.length if self._slots_first else 0)
        self._hash_down_to(anchor)
        chain = self._chain(
            key.namespace, self._hash_after(anchor, key.namespace, self._keys.cut(key.data, 0, key.length))
        )
        lookup = self._background.submit("hits", chain.look_up)
        self._ongoing[req_id] = fetch = _Prefetch(req_id, anchor, key, chain, lookup, self._clock(), pages, unlock)
        self._queues["hits"].put(lookup, partial(self._looked_up, fetch))
        self.prefetch_tokens_occupied += key.length
        return True

    def _reclaim_host(self, num_slots: int) -> int:
        """Says how many of `num_slots` host slots every rank has.

        If they are short, it first evicts that whole amount.
        """
        if (room := self._host_room()) < num_slots:
            room += self.evict_host(num_slots)
        return min(room, num_slots)

    def _looked_up(self, fetch: _Prefetch) -> None:
        if not fetch.ongoing:
            return self._leave_queue(fetch)
        length, least = self._agree(found=fetch.lookup.result() * self.page_size), self.config.prefetch_threshold
        if length >= least and not self._slots_first and (length := self._reclaim_host(length)) >= least:
            fetch.pages = self._alloc_host(length)
        fetch.found = length // self.page_size
        if length < least:
            revoke = partial(self._leave_queue, fetch, self._end)
            return self._queues["revokes"].put(None, revoke) if self._slots_first else revoke()
        for at in range(0, fetch.found, BATCH_PAGES):
            job = self._background.submit("reads", partial(fetch.chain.read, fetch.pages[: fetch.found], at))
            self._queues["reads"].put(job, partial(self._progressed, fetch, job))
        if len(self.host_pool_group.pools) > 1:  # SGLang's entry for the side pools, which sidecars leave empty.
            self._queues["reads"].put(None, lambda: None)
        return self._queues["reads"].put(
            None, partial(self._leave_queue, fetch, None if self._all_ranks else self._commit)
        )

    def _progressed(self, fetch: _Prefetch, job: Job[int]) -> None:
        if fetch.ongoing:
            fetch.completed = job.result()
            if not self._all_ranks:
                self._agree_on_length(fetch)

    def _agree_on_length(self, fetch: _Prefetch) -> None:
        fetch.completed = self._agree(completed=fetch.completed * self.page_size) // self.page_size

    def _leave_queue(self, fetch: _Prefetch, end: Callable[[_Prefetch], None] | None = None) -> None:
        """Handles a prefetch's last entry. Whichever of this and `_end` comes later releases the unused pages."""
        fetch.in_queue = False
        if not fetch.ongoing:
            self._releases.extend(fetch.pages[fetch.completed :].tolist())
        elif end is not None:
            end(fetch)

    def _end(self, fetch: _Prefetch) -> None:
        del self._ongoing[fetch.rid]
        fetch.ongoing = fetch.chain.wanted = False
        self.prefetch_tokens_occupied -= fetch.key.length
        fetch.unlock_anchor()
        if not fetch.in_queue:
            self._leave_queue(fetch)

    def _commit(self, fetch: _Prefetch) -> None:
        key, pages = fetch.key._replace(length=fetch.completed * self.page_size), fetch.pages[: fetch.completed]
        node: Any = fetch.anchor
        refills, is_spare = self.config.refill_rule == "refill" and not self._write_back, np.ones(len(pages), bool)
        for node in (fetch.anchor, *self._walk(key, fetch.anchor)):
            node.used = self._tick()
            if refills and node.host_pages is None and node is not fetch.anchor:
                own = slice(*((at - fetch.anchor.end) // self.page_size for at in (node.start, node.end)))
                node.host_pages, is_spare[own] = np.array(pages[own]), False
            self._changed(node)
        known = node.end - fetch.anchor.end
        added, num_known = key.length - known, known // self.page_size
        if added and node.host_pages is None and node is not self.root and not self._write_back:
            self._releases.extend(pages.tolist())
            added = 0
        else:
            self.host_pool.free(self._host_slots(pages[:num_known][is_spare[:num_known]]))
        if added:
            self._hash_down_to(node)
            leaf = self._add_leaf(node, key, known, self._no_slots, node.priority)
            leaf.host_pages = np.array(pages[num_known:])
            leaf.digests = fetch.chain.digests[num_known : fetch.completed]
        self._added[fetch.rid] = added + int((~is_spare).sum()) * self.page_size
        self._end(fetch)

    def check_prefetch_progress(self, req_id: str) -> bool:
        if (fetch := self._ongoing.get(req_id)) is None:
            return True
        if not self._should_stop(fetch):
            return False
        if len(fetch.pages):
            self._commit(fetch)
        else:
            self._end(fetch)
        return True

    def _should_stop(self, fetch: _Prefetch) -> bool:
        policy = self.config.prefetch_policy
        impatient = self._is_late(fetch) if policy == "timeout" else policy == "best_effort"
        if not self._all_ranks:
            return not self._agree(may_wait=int(not impatient)) if policy == "timeout" else impatient
        if not self._agree(may_stop=int(impatient or not fetch.in_queue)):
            return False
        if policy != "wait_complete" or not self._agree(read_all=int(fetch.completed == fetch.found)):
            self._agree_on_length(fetch)
        return True

    def _is_late(self, fetch: _Prefetch) -> bool:
        num_pages = fetch.found
        if num_pages is None:
            num_pages = fetch.lookup.result() if fetch.lookup.done() else 0
        allowed = 3 if self.config.timeout_rule == "flat" else 1 + num_pages * self.page_size / 4096
        return self._clock() - fetch.since > allowed

    def pop_prefetch_loaded_tokens(self, req_id: str) -> int:
        return self._added.pop(req_id, 0)

    def release_aborted_request(self, rid: str) -> None:
        self._added.pop(rid, None)
        if (fetch := self._ongoing.get(rid)) is not None:
            fetch.completed = 0 if self._all_ranks else fetch.completed  # There it is still this rank's own.
            self._releases.extend(fetch.pages[: fetch.completed].tolist())
            self._end(fetch)
