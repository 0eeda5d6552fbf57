"""The part of the tiered cache that copies nodes from the host pool to the store."""

import hashlib
import json
import struct
from array import array
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from kvconform.contract.caches import InsertParams, PageHasher
from kvconform.contract.tiers import Job
from kvconform.contract.tiers.stores import PageStore, Scope
from kvconform.optimized.caches.base import Lock
from kvconform.optimized.caches.keys import Key
from kvconform.optimized.checks import check
from kvconform.optimized.tiers.host import HostTier
from kvconform.optimized.tiers.page_io import Chain
from kvconform.optimized.tiers.tree import TierNode


class StorageTier(HostTier):
    _store: PageStore
    _scope: Scope
    _hasher: PageHasher

    def _check_insert(self, key: Key, params: InsertParams) -> None:
        self._check_tokens(key)
        super()._check_insert(key, params)

    def _check_tokens(self, key: Key) -> None:
        """Refuses tokens that the page hash cannot take. The hash would do so only with the tree half changed."""
        if self.config.storage and key.length:
            tokens = np.frombuffer(self._keys.cut(key.data, 0, key.length), np.uint64)
            check(tokens.max() < 1 << 32, "with storage, a token must be an unsigned 32-bit number")

    def _hash_after(self, node: Any, namespace: Any, key: bytes) -> list[str]:
        prior = node.digests[-1] if node.digests else None
        if node is self.root and self.config.chain_rule == "namespace" and namespace != (None, None):
            texts = [part and part.encode() for part in namespace]
            parts = [b"\0" if text is None else struct.pack("<BQ", 1, len(text)) + (text or b"") for text in texts]
            prior = hashlib.sha256(b"".join([b"sglang-cache-namespace-v1", *parts])).hexdigest()
        return self._hasher.hash_pages(array("q", key), prior, bigram=self.config.is_eagle)

    def _hash_down_to(self, node: Any) -> None:
        """Hashes the node and each ancestor that lacks digests.

        So each page is hashed once, however often it is used.
        """
        missing = []
        while node.parent is not None and node.digests is None:
            missing.append(node)
            node = node.parent
        for node in reversed(missing):
            node.digests = self._hash_after(node.parent, node.namespace, node.key)

    def _chain(self, namespace: Any, digests: list[str]) -> Chain:
        scope = (
            self._scope._replace(namespace=json.dumps(namespace)) if self.config.separate_namespaces else self._scope
        )
        return Chain(self.host_pool_group, self._store, scope, digests)

    def _written(self, node: TierNode, start: int, lock: Lock | None) -> None:
        super()._written(node, start, lock)
        if self._stores("after_write"):
            for piece in reversed(node.back_to(start)):
                self._start_backup(piece)

    def _write_through(self, node: Any) -> None:
        if node.host_pages is None:
            super()._write_through(node)
        elif self._stores("later_hit") and not (node.stored or node.writing or node.backup):
            self._start_backup(node)

    def _stores(self, rule: str) -> bool:
        return self.config.storage and self.config.store_rule == rule

    def _start_backup(self, node: Any) -> None:
        self._hash_down_to(node)
        unlock_host = self._host_lock(node)
        write = partial(self._chain(node.namespace, node.digests).write, node.host_pages)
        node.backup = job = self._background.submit("backups", write)
        self._queues["backups"].put(job, partial(self._backed_up, node, node.start, job, unlock_host))

    def _backed_up(self, node: TierNode, start: int, job: Job[int], unlock_host: Callable[[], None]) -> None:
        unlock_host()
        reach = start + (self._agree(stored=job.result() * self.page_size) if self._stores("later_hit") else 0)
        for piece in node.back_to(start):
            piece.backup = None if piece.backup is job else piece.backup
            if piece.start < reach:
                covered = self._split(piece, reach - piece.start) if reach < piece.end else piece
                covered.stored = True
