"""The storage tier: the names of pages, and backups from the host pool to the store."""

import json
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from kvconform.contract.caches import InsertParams, PageHasher
from kvconform.contract.tiers import Job
from kvconform.contract.tiers.stores import PageStore, Scope
from kvconform.reference.caches.node import Key, Namespace
from kvconform.reference.preconditions import require_within
from kvconform.reference.tiers.host import HostTier
from kvconform.reference.tiers.node import Entry, TieredNode, lineage


class StorageTier(HostTier):
    _store: PageStore
    _model: str
    _hasher: PageHasher

    def _scope(self, namespace: Namespace) -> Scope:
        name = json.dumps(namespace) if self.config.separate_namespaces else ""
        return Scope(self._model, self.config.page_layout(self._ranks.size), self._ranks.rank, name)

    def _tokens(self, units: Sequence[Any]) -> list[int]:
        return (
            [*(first for first, _ in units[:1]), *(second for _, second in units)] if self.config.is_eagle else [*units]
        )

    def _digests(self, above: Any, units: Sequence[Any]) -> list[str]:
        """Of the pages of `units`, which come after the node `above`. The chain starts at the root."""
        digests: list[str] = []
        for piece in [*(node.units for node in lineage(above)), units]:
            prior = digests[-1] if digests else None
            digests = self._hasher.hash_pages(self._tokens(piece), prior, bigram=self.config.is_eagle)
        return digests

    def _check_insert(self, key: Key, row: list[int], params: InsertParams) -> None:
        if self.config.storage:
            require_within(self._tokens(key.units), 0, 2**32 - 1, "token")
        super()._check_insert(key, row, params)

    def _arrived_on_host(self, node: TieredNode) -> None:
        if self.config.storage and self.config.store_rule != "later_hit":
            self._back_up(node)

    def _hit_on_host(self, node: TieredNode) -> None:
        later_hit = self.config.storage and self.config.store_rule == "later_hit"
        if later_hit and not node.stored and not node.writing and node.backup is None:
            self._back_up(node)

    def _back_up(self, node: TieredNode) -> None:
        scope, digests, slots = self._scope(node.namespace), self._digests(node.parent, node.units), node.host_slots

        def store_pages() -> int:
            pages = [self.host_pool.get_data_page(first) for first in slots[:: self.page_size]]
            try:
                return self._store.batch_set(
                    scope, digests, [page.view(torch.uint8).numpy().tobytes() for page in pages]
                )
            except OSError:
                return 0

        self._host_lock(node, +1)
        node.backup = job = self._background.submit("backups", store_pages)
        self._queues["backups"].append(Entry(partial(self._handle_backup, node, node.start, job), [job]))

    def _handle_backup(self, node: TieredNode, start: int, job: Job[int]) -> None:
        self._host_lock(node, -1)
        for piece in lineage(node, start):
            if piece.backup is job:
                piece.backup = None
        if self.config.store_rule == "later_hit":
            stored_end = start + self._agree("stored", job.result() * self.page_size)
            for piece in lineage(node, start):
                if piece.end <= stored_end:
                    piece.stored = True
                elif piece.start < stored_end:
                    self._split(piece, stored_end - piece.start).stored = True
