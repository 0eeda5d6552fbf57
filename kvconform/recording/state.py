"""What a live allocator is, and what is free in it. It is one of ours, or has the attributes of SGLang's."""

from typing import Any

from torch import Tensor

from kvconform.conformance.allocators.snapshot import FreeLists, Start
from kvconform.contract import PagedConfig, SwaConfig, TokenConfig
from kvconform.contract.configs import AllocatorConfig

_OTHER_KINDS = ("HiSparse", "Unified", "Mamba", "PureSWA", "Chain", "Interleave", "DSV4")


def config_of(allocator: Any) -> AllocatorConfig:
    """Raises TypeError for an allocator of another kind."""
    names = " ".join(cls.__name__ for cls in allocator.__class__.__mro__)
    try:
        if any(kind in names for kind in _OTHER_KINDS) or getattr(allocator, "swa_req_ring", False):
            raise AttributeError("it is of another kind")
        fields = {"size": allocator.size_full, "page_size": allocator.page_size, "need_sort": allocator.need_sort}
    except AttributeError as error:
        raise TypeError(f"{type(allocator).__name__} is not a token, paged or SWA allocator: {error}") from error
    if hasattr(allocator, "swa_available_size"):
        starts_pages = hasattr(allocator, "swa_attn_allocator") and hasattr(allocator, "free_swa_segment")
        starts_pages |= getattr(allocator, "free_rule", None) == "page_start"
        return SwaConfig(**fields, size_swa=allocator.size_swa, free_rule="page_start" if starts_pages else None)
    return PagedConfig(**fields) if allocator.page_size > 1 or "Paged" in names else TokenConfig(**fields)


def snapshot(allocator: Any) -> Start:
    pools = [FreeLists(ready, released) for ready, released in free_lists(allocator)]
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


def last_slots(seq_lens: Tensor, last_loc: Tensor | None, req_to_token_write: Any) -> Tensor:
    """Gives the `last_loc` of a decode. SGLang 1.0.1 passes none if its kernel reads and writes the table itself."""
    if last_loc is not None:
        return last_loc
    table, rows = req_to_token_write
    slots: Tensor = table[rows, seq_lens - 2]
    return slots


def free_lists(allocator: Any) -> list[tuple[list[int], list[int]]]:
    """Gives the ready and the released pages of each pool. Raises TypeError if the allocator does not show them."""
    if hasattr(allocator, "free_lists"):
        return list(allocator.free_lists())
    if hasattr(allocator, "swa_attn_allocator"):
        return free_lists(allocator.full_attn_allocator) + free_lists(allocator.swa_attn_allocator)
    if not isinstance(getattr(allocator, "free_pages", None), Tensor):
        raise TypeError(f"{type(allocator).__name__} has no free_pages, so its state cannot be read")
    released = allocator.staged_pages if hasattr(allocator, "staged_pages") else [allocator.release_pages]
    return [(allocator.free_pages.tolist(), [page for pages in released for page in pages.tolist()])]
