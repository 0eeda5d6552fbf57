"""What a live allocator is, and what is free in it. It is one of ours, or has the attributes of SGLang's."""

from typing import Any

from kvconform.conformance.allocators.snapshot import FreeLists, Start
from kvconform.contract import PagedConfig, SwaConfig, TokenConfig
from kvconform.contract.configs import AllocatorConfig


def config_of(allocator: Any) -> AllocatorConfig:
    """Raises TypeError for an allocator of another kind."""
    names = " ".join(cls.__name__ for cls in type(allocator).__mro__)
    try:
        windowed = len(_free_lists(allocator)) == 2
        if any(kind in names for kind in ("HiSparse", "Unified", "Mamba", "PureSWA")):
            raise AttributeError("it is of another kind")
        fields = {"size": allocator.size_full, "page_size": allocator.page_size, "need_sort": allocator.need_sort}
    except AttributeError as error:
        raise TypeError(f"{type(allocator).__name__} is not a token, paged or SWA allocator: {error}") from error
    if windowed:
        return SwaConfig(**fields, size_swa=allocator.size_swa)
    return PagedConfig(**fields) if allocator.page_size > 1 or "Paged" in names else TokenConfig(**fields)


def snapshot(allocator: Any) -> Start:
    pools = [FreeLists(ready, released) for ready, released in _free_lists(allocator)]
    if len(pools) == 1:
        return Start(pools)
    mapping = allocator.full_to_swa_index_mapping[:-1].cpu()
    mapped = mapping.nonzero().view(-1)
    return Start(pools, mapped.tolist(), mapping[mapped].tolist())


def is_new(start: Start, config: AllocatorConfig) -> bool:
    sizes = [config.size, config.size_swa] if isinstance(config, SwaConfig) else [config.size]
    return start == Start([FreeLists(list(range(1, size // config.page_size + 1))) for size in sizes])


def largest_snapshot(config: AllocatorConfig) -> int:
    """In bytes: every page is free, or every window slot is mapped."""
    size_swa = getattr(config, "size_swa", 0)
    numbers = (config.size + size_swa) // config.page_size + 2 * size_swa
    return 1024 + numbers * len(f"{max(config.size, size_swa) + config.page_size},")


def _free_lists(allocator: Any) -> list[tuple[list[int], list[int]]]:
    if hasattr(allocator, "free_lists"):
        return list(allocator.free_lists())
    if hasattr(allocator, "swa_attn_allocator"):
        return _free_lists(allocator.full_attn_allocator) + _free_lists(allocator.swa_attn_allocator)
    released = allocator.staged_pages if hasattr(allocator, "staged_pages") else [allocator.release_pages]
    return [(allocator.free_pages.tolist(), [page for pages in released for page in pages.tolist()])]
