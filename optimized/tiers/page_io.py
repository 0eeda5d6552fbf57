"""The jobs that move a tree's pages between the host pools and the store."""

from dataclasses import dataclass

from kvconform.contract.tiers.group import KV
from kvconform.contract.tiers.stores import PageStore, Scope
from kvconform.optimized.tiers.group import BATCH_PAGES, HostPoolGroup
from kvconform.optimized.tiers.tree import HostPages


@dataclass
class Chain:
    """Consecutive pages of one key in the store. Each call counts the leading pages that it found, wrote or read."""

    group: HostPoolGroup
    store: PageStore
    scope: Scope
    digests: list[str]
    num_read: int = 0
    wanted: bool = True
    """The cache's thread unsets this flag, to spare reads that nobody will use."""

    def look_up(self) -> int:
        return self.group.batch_exists(self.store, self.scope, self.digests)

    def write(self, pages: HostPages) -> int:
        return self.group.write_storage(self.store, self.scope, self.digests, {KV: pages.tolist()})

    def read(self, pages: HostPages, at: int) -> int:
        """Reads the batch that starts at page `at` into its host pages. After a miss, later batches read nothing."""
        if self.wanted and self.num_read == at:
            batch = pages[at : at + BATCH_PAGES].tolist()
            keys = self.digests[at : at + len(batch)]
            self.num_read += self.group.read_storage(self.store, self.scope, keys, {KV: batch})
        return self.num_read
