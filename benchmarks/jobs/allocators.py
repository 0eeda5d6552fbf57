"""The allocators' hot calls."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kvconform.benchmarks.job import Job, Trial, create
from kvconform.benchmarks.jobs.inputs import lengths
from kvconform.contract import Backend, PagedConfig, SwaConfig, TokenConfig
from kvconform.contract.allocators.hisparse import HiSparseConfig, HiSparseDsv4Config
from kvconform.contract.allocators.mamba import MambaConfig
from kvconform.contract.allocators.unified import UnifiedSwaConfig
from kvconform.contract.configs import AllocatorConfig

Sized = Callable[[int], AllocatorConfig]
"""From a number of requests to a config with room for them."""

POOLS: dict[str, Sized] = {
    "allocator.paged": lambda batch: PagedConfig(size=batch << 12, page_size=16),
    "allocator.swa": lambda batch: SwaConfig(size=batch << 12, size_swa=batch << 11, page_size=16),
    "allocator.hisparse": lambda batch: HiSparseConfig(size=batch << 11, page_size=64),
    "allocator.hisparse_dsv4": lambda batch: HiSparseDsv4Config(
        size=batch << 12, size_swa=batch << 11, size_hisparse=batch << 10, page_size=256
    ),
    # Its slots are small, so that the time is the allocator's and not that of moving pages.
    "allocator.unified_swa": lambda batch: UnifiedSwaConfig(
        size=batch << 10, size_swa=batch << 10, page_size=16, full_layers=1, swa_layers=1, layer_bytes=16
    ),
}
_MAPPINGS = ("full_to_swa_index_mapping", "full_to_hisparse_device_index_mapping")


class _Batch:
    """Running requests on an allocator, each with a row of its length."""

    def __init__(self, backend: Backend, config: AllocatorConfig, lens: Tensor, *operations: str) -> None:
        self.allocator = create(backend, config, *operations)
        self._device, self.lens = backend.device, lens
        empty = torch.zeros_like(self.lens)
        self._prefill = self.extend_call(empty, self.lens, (empty - 1).to(self._device))
        self.slots = self.restore().long().clone()
        self.rows = self.slots.split_with_sizes(self.lens.tolist())
        self.last_loc = self.slots[self.lens.cumsum(0).to(self._device) - 1]

    def extend_call(self, prefix_lens: Tensor, seq_lens: Tensor, last_loc: Tensor) -> Callable[[], Tensor]:
        pairs = (prefix_lens.to(self._device), prefix_lens, seq_lens.to(self._device), seq_lens)
        return partial(self.allocator.alloc_extend, *pairs, last_loc, int((seq_lens - prefix_lens).sum()))

    def restore(self) -> Tensor:
        self.allocator.clear()
        return self._prefill()

    def grown(self, call: Callable[[], Tensor]) -> Trial:
        return Trial(call, lambda slots: {"slots": slots, **self._state()}, self.restore)

    def freed(self, call: Callable[[], object]) -> Trial:
        """The next prefill shows in which order the pages came back."""
        return Trial(call, lambda result: {"result": result, **self._state(), "next": self._prefill()}, self.restore)

    def _state(self) -> dict[str, Any]:
        mappings = {name: getattr(self.allocator, name, None) for name in _MAPPINGS}
        used = {name: mapping[: 4 * len(self.slots)] for name, mapping in mappings.items() if mapping is not None}
        return {"available_size": self.allocator.available_size(), **used}


def _alloc_and_free(config: AllocatorConfig, backend: Backend, size: int) -> Trial:
    allocator = create(backend, config)

    def call() -> Tensor:
        slots: Tensor = allocator.alloc(size)
        allocator.free(slots)
        return slots

    return Trial(call, lambda slots: [slots, allocator.available_size()], rotates=True)


def _extend(sized: Sized, backend: Backend, size: int) -> Trial:
    batch = _Batch(backend, sized(size), lengths(1, 255, size))
    return batch.grown(batch.extend_call(batch.lens, batch.lens + lengths(1, 127, size, seed=1), batch.last_loc))


def _decode(sized: Sized, backend: Backend, size: int) -> Trial:
    batch = _Batch(backend, sized(size), lengths(1, 255, size))
    seq_lens = batch.lens + 1
    return batch.grown(partial(batch.allocator.alloc_decode, seq_lens.to(backend.device), seq_lens, batch.last_loc))


def _free_each(method: str, sized: Sized, backend: Backend, size: int, grouped: bool = False, **options: int) -> Trial:
    batch = _Batch(backend, sized(size), lengths(1, 1023, size), method)
    allocator = batch.allocator
    free = partial(getattr(allocator, method), **options)

    def call() -> None:
        if grouped:
            allocator.free_group_begin()
        for row in batch.rows:
            free(row)
        if grouped:
            allocator.free_group_end()

    return batch.freed(call)


def _device_buffers(sized: Sized, backend: Backend, size: int) -> Trial:
    """The rows are whole pages, since SGLang 0.5.19 pads others wrongly at ratio 4."""
    batch = _Batch(backend, sized(size), lengths(1, 4, size) * 256, "alloc_device_buffer")
    allocator, ratio = batch.allocator, batch.allocator.compress_ratio
    keys = [row[ratio - 1 :: ratio] // ratio for row in batch.rows]

    def call() -> list[Tensor]:
        buffers = [allocator.alloc_device_buffer(each, 512 // ratio) for each in keys]
        for buffer in buffers:
            allocator.free_hisparse_indices(buffer)
        return buffers

    return batch.freed(call)


def _release_hisparse(sized: Sized, backend: Backend, size: int) -> Trial:
    """As SGLang's scheduler does it: first the device side, then the rest."""
    batch = _Batch(backend, sized(size), lengths(1, 1023, size))

    def call() -> None:
        for row in batch.rows:
            batch.allocator.free_hisparse(row)
            batch.allocator.free(row)

    return batch.freed(call)


def alloc_and_free(config: AllocatorConfig, size: int = 512) -> Job:
    page = f", page {config.page_size}" if config.page_size > 1 else ""
    work = f"allocate and free {{}}{page}, pool of 2^{config.size.bit_length() - 1}"
    return Job(f"{config.component}/alloc-free", work, size, partial(_alloc_and_free, config))


def _jobs(component: str, sized: Sized) -> list[Job]:
    page = f"page {sized(1).page_size}"

    def free(name: str, verb: str, make: Callable[..., Trial]) -> Job:
        return Job(f"{component}/{name}", f"{verb} {{}} rows of 1 to 1,023 slots, {page}", 32, partial(make, sized))

    jobs = [
        Job(f"{component}/extend", f"extend {{}} requests by 1 to 127 tokens, {page}", 256, partial(_extend, sized)),
        Job(f"{component}/decode", f"decode {{}} requests, {page}", 256, partial(_decode, sized)),
    ]
    if "hisparse" in component:
        return [
            *jobs,
            free("free", "free", _release_hisparse),
            Job(
                f"{component}/buffer", f"make and free {{}} device buffers, {page}", 32, partial(_device_buffers, sized)
            ),
        ]
    jobs += [
        free("free", "free", partial(_free_each, "free")),
        free("free-segment", "free by segment", partial(_free_each, "free_segment", start_pos=0)),
        free("free-group", "free in one group", partial(_free_each, "free", grouped=True)),
    ]
    if "swa" in component:
        jobs.append(free("free-swa", "free the windows of", partial(_free_each, "free_swa")))
    return jobs


JOBS = [
    alloc_and_free(TokenConfig(size=1 << 20)),
    alloc_and_free(PagedConfig(size=1 << 23, page_size=16)),
    alloc_and_free(SwaConfig(size=1 << 20, size_swa=1 << 18, page_size=1)),
    alloc_and_free(MambaConfig(size=1 << 10), size=8),
    *(job for component, sized in POOLS.items() for job in _jobs(component, sized)),
]
