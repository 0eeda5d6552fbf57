"""The values of `store_rule`: when each release copies a node from the host pool to the store."""

from __future__ import annotations

from typing import TYPE_CHECKING

from kvconform.reference.tiers.node import TieredNode, lineage

if TYPE_CHECKING:
    from kvconform.reference.tiers.backup import StorageTier


class AfterWrite:
    """SGLang 0.5.19 stores a node once, as soon as it is on the host. Rules: tiers.stored-pages."""

    def after_write(self, cache: StorageTier, node: TieredNode) -> None:
        cache.back_up(node)

    def after_hit(self, cache: StorageTier, node: TieredNode) -> None:
        """Does nothing, so a backup that failed is not tried again."""

    def after_backup(self, cache: StorageTier, node: TieredNode, start: int, num_pages: int) -> None:
        """Does nothing, as no node remembers whether it was stored."""


class LaterHit:
    """SGLang 0.5.0rc1 stores a node at each hit on the host, until it is marked. Rules: tiers.stored-pages."""

    def after_write(self, cache: StorageTier, node: TieredNode) -> None:
        """Does nothing, as the node waits for its next hit."""

    def after_hit(self, cache: StorageTier, node: TieredNode) -> None:
        if not node.stored and not node.writing and node.backup is None:
            cache.back_up(node)

    def after_backup(self, cache: StorageTier, node: TieredNode, start: int, num_pages: int) -> None:
        """Marks what every rank has stored from position `start` on. A node that is partly stored is split."""
        stored_end = start + cache.agree("stored", num_pages * cache.page_size)
        for piece in lineage(node, start):
            if piece.end <= stored_end:
                piece.stored = True
            elif piece.start < stored_end:
                cache.split(piece, stored_end - piece.start).stored = True


STORE_RULES: dict[str, AfterWrite | LaterHit] = {"after_write": AfterWrite(), "later_hit": LaterHit()}
