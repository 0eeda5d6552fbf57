"""The allocators, which decide the slots that a request gets and the order in which freed slots come back."""

from kvconform.contract import SwaConfig
from kvconform.contract.allocators.hisparse import HiSparseDsv4Config
from kvconform.contract.pools import KvPool
from kvconform.reference.allocators.hisparse_dsv4 import HiSparseDsv4Allocator, PageStartDsv4Allocator
from kvconform.reference.allocators.swa import SwaAllocator
from kvconform.reference.allocators.swa_anywhere import AnywhereSwaAllocator
from kvconform.reference.allocators.swa_page_start import PageStartSwaAllocator


def swa_allocator(config: SwaConfig, kvcache: KvPool | None = None) -> SwaAllocator:
    """Builds the window allocator that frees as the config's `free_rule` says."""
    return (PageStartSwaAllocator if config.free_rule == "page_start" else AnywhereSwaAllocator)(config, kvcache)


def dsv4_allocator(config: HiSparseDsv4Config, kvcache: KvPool | None = None) -> HiSparseDsv4Allocator:
    """Builds the DeepSeek-V4 HiSparse allocator that frees as the config's `free_rule` says."""
    return (PageStartDsv4Allocator if config.free_rule == "page_start" else HiSparseDsv4Allocator)(config, kvcache)


CLASSES = {"allocator.swa": swa_allocator, "allocator.hisparse_dsv4": dsv4_allocator}
