"""The jobs that move pages between the host pool and the store. A store that raises OSError is full or empty."""

from contextlib import suppress
from dataclasses import dataclass

import torch

from kvconform.contract.pools.host import HostPool
from kvconform.contract.tiers.stores import PageStore, Scope
from kvconform.optimized.tiers.tree import HostPages

BATCH_PAGES = 128


@dataclass
class Chain:
    """Consecutive pages of one key in the store. Each call counts the leading pages that it found, wrote or read."""

    pool: HostPool
    store: PageStore
    scope: Scope
    digests: list[str]
    num_read: int = 0
    wanted: bool = True
    """The cache's thread unsets this flag, to spare reads that nobody will use."""

    def look_up(self) -> int:
        with suppress(OSError):
            return self.store.batch_exists(self.scope, self.digests)
        return 0

    def write(self, pages: HostPages) -> int:
        """Stores the host pages in batches, so that a long node is not copied whole."""
        written = 0
        with suppress(OSError):
            for at in range(0, len(pages), BATCH_PAGES):
                batch = [self.pool.get_data_page(first) for first in pages[at : at + BATCH_PAGES].tolist()]
                contents = [page.view(torch.uint8).numpy().tobytes() for page in batch]
                written += self.store.batch_set(self.scope, self.digests[at : at + BATCH_PAGES], contents)
                if written < at + len(batch):
                    break
        return written

    def read(self, pages: HostPages, at: int) -> int:
        """Reads the batch that starts at page `at` into its host pages. After a miss, later batches read nothing."""
        if self.wanted and self.num_read == at:
            batch, staged = pages[at : at + BATCH_PAGES].tolist(), self.pool.get_dummy_flat_data_page()
            memory = staged.view(torch.uint8).numpy().data
            with suppress(OSError):
                contents = self.store.batch_get(self.scope, self.digests[at : at + len(batch)])
                for first, content in zip(batch, contents, strict=False):
                    if len(content) != len(memory):
                        break
                    memory[:] = content
                    self.pool.set_from_flat_data_page(first, staged)
                    self.num_read += 1
        return self.num_read
