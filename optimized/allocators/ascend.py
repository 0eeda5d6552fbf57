"""The allocators as Ascend has them: the same pages in the same order, with int32 results."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from kvconform.contract.allocators.hisparse import HiSparseConfig
from kvconform.contract.allocators.unified import UnifiedSwaConfig
from kvconform.contract.configs import AllocatorConfig

Allocator = TypeVar("Allocator")

_ALLOCATIONS = ("alloc", "alloc_extend", "alloc_decode", "alloc_extend_swa_tail", "alloc_logical_only")


def with_int32_slots(cls: type[Allocator]) -> type[Allocator]:
    """Makes a subclass whose allocations give int32, and which refuses a pool whose slots would not fit.

    Free lists, mappings and page tables stay int64.
    """

    def __init__(self: Any, config: AllocatorConfig, *args: Any, **kwargs: Any) -> None:
        if _num_slots(config) > 1 << 31:
            raise ValueError(f"a pool of size {config.size} has slots that do not fit int32")
        cast(Any, cls).__init__(self, config, *args, **kwargs)

    methods = {name: _narrowed(getattr(cls, name)) for name in _ALLOCATIONS if hasattr(cls, name)}
    return type(f"Ascend{cls.__name__}", (cls,), {"__init__": __init__, "__module__": __name__, **methods})


def _narrowed(allocate: Callable[..., Tensor | None]) -> Callable[..., Tensor | None]:
    @wraps(allocate)
    def narrowed(*args: Any, **kwargs: Any) -> Tensor | None:
        slots = allocate(*args, **kwargs)
        return None if slots is None else slots.to(torch.int32)

    return narrowed


def _num_slots(config: AllocatorConfig) -> int:
    """Gives a bound on the slots that callers see, with the padding page."""
    size = config.size
    if isinstance(config, HiSparseConfig):
        size *= config.host_to_device_ratio
    elif isinstance(config, UnifiedSwaConfig):  # The full side may grow over the whole buffer.
        size += config.size_swa * config.swa_layers // config.full_layers
    return (size // config.page_size + 1) * config.page_size
