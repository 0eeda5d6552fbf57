"""The storage tier: the names of pages, and backups from the host pool to the store."""

import hashlib
import json
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from kvconform.contract.caches import InsertParams, PageHasher
from kvconform.contract.tiers import Job
from kvconform.contract.tiers.group import KV
from kvconform.contract.tiers.stores import PageStore, Scope
from kvconform.reference.caches.node import Key, Namespace
from kvconform.reference.indices import as_tensor
from kvconform.reference.tiers import preconditions
from kvconform.reference.tiers.host import HostTier
from kvconform.reference.tiers.node import Entry, TieredNode, lineage
from kvconform.reference.tiers.store_rules import STORE_RULES, AfterWrite, LaterHit


def _digest_of(namespace: Namespace) -> str:
    """Hashes a fixed text and then each part: a zero byte if it is None, and otherwise a one, its length and itself."""
    data = b"sglang-cache-namespace-v1"
    for part in namespace:
        data += b"\0" if part is None else b"\1" + len(part.encode()).to_bytes(8, "little") + part.encode()
    return hashlib.sha256(data).hexdigest()


class StorageTier(HostTier):
    """The part of a tiered cache that copies nodes to the store. `store_rule` says when it does."""

    _store: PageStore
    _model: str
    _hasher: PageHasher

    @property
    def _store_rule(self) -> AfterWrite | LaterHit:
        return STORE_RULES[self.config.store_rule or "after_write"]

    def _scope(self, namespace: Namespace) -> Scope:
        name = json.dumps(namespace) if self.config.separate_namespaces else ""
        return Scope(self._model, self.config.page_layout(self._ranks.size), self._ranks.rank, name)

    def tokens_of(self, units: Sequence[Any]) -> list[int]:
        """Gives the tokens that these units were made from. With EAGLE, neighbouring units share a token."""
        if not self.config.is_eagle:
            return [*units]
        return [*(first for first, _ in units[:1]), *(second for _, second in units)]

    def _digests(self, above: Any, namespace: Namespace, units: Sequence[Any]) -> list[str]:
        """Names the pages of `units`, which come after the node `above`. The chain of digests starts at the root."""
        is_seeded = self.config.chain_rule == "namespace" and namespace != (None, None)
        digests = [_digest_of(namespace)] if is_seeded else []
        for piece in [*(node.units for node in lineage(above)), units]:
            prior = digests[-1] if digests else None
            digests = self._hasher.hash_pages(self.tokens_of(piece), prior, bigram=self.config.is_eagle)
        return digests

    def check_insert(self, key: Key, row: list[int], params: InsertParams) -> None:
        preconditions.insert(self, key, row, params)

    def _arrived_on_host(self, node: TieredNode) -> None:
        if self.config.storage:
            self._store_rule.after_write(self, node)

    def _hit_on_host(self, node: TieredNode) -> None:
        if self.config.storage:
            self._store_rule.after_hit(self, node)

    def back_up(self, node: TieredNode) -> None:
        """Starts a job that stores the node's host pages, and host-locks the node until that job is handled.

        Rules: tiers.stored-pages, tiers.background.
        """
        scope, digests = self._scope(node.namespace), self._digests(node.parent, node.namespace, node.units)
        slots = {KV: as_tensor(node.host_slots)}
        store_pages = partial(self.host_pool_group.write_storage, self._store, scope, digests, slots)
        release_host_lock = self._lock_on_host(node)
        node.backup = job = self._background.submit("backups", store_pages)
        self.queues["backups"].append(
            Entry(partial(self._handle_backup, node, node.start, job, release_host_lock), [job])
        )

    def _handle_backup(
        self, node: TieredNode, start: int, job: Job[int], release_host_lock: Callable[[], None]
    ) -> None:
        release_host_lock()
        for piece in lineage(node, start):
            if piece.backup is job:
                piece.backup = None
        self._store_rule.after_backup(self, node, start, job.result())
