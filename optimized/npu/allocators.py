"""The allocators as Ascend has them: the same pages in the same order, with int32 results."""

from typing import Any

import torch
from torch import Tensor

from kvconform.contract import PagedConfig, SwaConfig
from kvconform.contract.configs import AllocatorConfig
from kvconform.contract.pools import KvPool
from kvconform.optimized.allocators.batch import Batch
from kvconform.optimized.allocators.plain import PagedAllocator
from kvconform.optimized.allocators.swa import SwaAllocator
from kvconform.optimized.kernels import Kernels


class AscendPagedAllocator(PagedAllocator):
    def __init__(
        self, config: PagedConfig, kernels: Kernels, device: torch.device, kvcache: KvPool | None = None
    ) -> None:
        _check_width(config)
        super().__init__(config, kernels, device, kvcache)

    def alloc(self, need_size: int) -> Tensor | None:
        return _narrow(super().alloc(need_size))

    def grow(self, batch: Batch, last_loc: Tensor) -> Tensor | None:
        return _narrow(super().grow(batch, last_loc))


class AscendSwaAllocator(SwaAllocator):
    """The mapping stays int64."""

    def __init__(
        self, config: SwaConfig, kernels: Kernels, device: torch.device, kvcache: KvPool | None = None
    ) -> None:
        _check_width(config)
        super().__init__(config, kernels, device, kvcache)

    def alloc(self, need_size: int) -> Tensor | None:
        return _narrow(super().alloc(need_size))

    def grow(self, batch: Batch, last_loc: Tensor) -> Tensor | None:
        return _narrow(super().grow(batch, last_loc))

    def alloc_extend_swa_tail(self, *args: Any, **kwargs: Any) -> Tensor | None:
        return _narrow(super().alloc_extend_swa_tail(*args, **kwargs))


def _check_width(config: AllocatorConfig) -> None:
    if (config.size // config.page_size + 1) * config.page_size > 1 << 31:
        raise ValueError(f"a pool of size {config.size} has slots that do not fit int32")


def _narrow(slots: Tensor | None) -> Tensor | None:
    return None if slots is None else slots.int()
