"""A logical allocator, a paged device pool, and the mapping from compressed indices (*keys*) to device slots."""

from abc import abstractmethod
from collections.abc import Iterable
from typing import Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from kvconform.contract import PagedConfig
from kvconform.contract.allocators import Segment
from kvconform.contract.configs import ExtendingConfig
from kvconform.contract.pools import KvPool
from kvconform.optimized.allocators.base import ExtendingAllocator, drain
from kvconform.optimized.allocators.batch import Batch
from kvconform.optimized.allocators.plain import PagedAllocator
from kvconform.optimized.allocators.swa import SwaAllocator
from kvconform.optimized.checks import check, check_none, check_range, check_unique, check_vectors
from kvconform.optimized.device import upload, zero_at
from kvconform.optimized.kernels import Kernels
from kvconform.optimized.kernels.cpu.pages import distinct

Logical = TypeVar("Logical", PagedAllocator, SwaAllocator)


def paged_config(config: ExtendingConfig, size: int, page_size: int) -> PagedConfig:
    return PagedConfig(
        size=size, page_size=page_size, need_sort=config.need_sort, merge_rule=config.merge_rule, debug=config.debug
    )


class HiSparseBase(ExtendingAllocator, Generic[Logical]):
    """The base of both HiSparse allocators. A key's device slot is its *peer*."""

    compress_ratio: int

    def __init__(
        self, config: ExtendingConfig, logical: Logical, device_size: int, kernels: Kernels, kvcache: KvPool | None
    ) -> None:
        super().__init__(config, logical.device, kvcache)
        self.size, self.size_full = logical.size, logical.size_full
        self.hisparse_page_size = page_size = self.page_size // self.compress_ratio
        self.logical_attn_allocator: Logical = logical
        self.hisparse_attn_allocator = PagedAllocator(
            paged_config(config, device_size, page_size), kernels, self.device
        )
        mapping = torch.zeros(
            self.size_full // self.compress_ratio + page_size + 1, dtype=torch.int64, device=self.device
        )
        mapping[-1:].fill_(-1)
        self.full_to_hisparse_device_index_mapping = self._mapping = mapping
        self._num_keys = (self.size_full // self.page_size + 1) * page_size
        self._peers_by_page = mapping[: self._num_keys].view(-1, page_size)
        self._held: list[Tensor] = []
        self._kernels = kernels

    @abstractmethod
    def _device_batch(self, batch: Batch) -> Batch:
        """Gives the same batch with its lengths counted in device slots."""

    @abstractmethod
    def _map(self, slots: Tensor, peers: Tensor, batch: Batch, device_batch: Batch) -> None:
        """Maps the keys of an extend's result."""

    @abstractmethod
    def _keys_of(self, slots: Tensor) -> Tensor: ...

    def _newest_place(self, num_mapped: int, need_size: int) -> int | None:
        """Says where in a device buffer the last mapped slot must be, or gives None if it need not move."""
        return None

    def clear(self) -> None:
        self.logical_attn_allocator.clear()
        self.hisparse_attn_allocator.clear()
        self._peers_by_page.zero_()
        self._held, self._grouping = [], False

    def available_size(self) -> int:
        return min(self.logical_attn_allocator.available_size(), self._device_room())

    def _device_room(self) -> int:
        """Counts the tokens that the free device slots could serve."""
        return self.hisparse_attn_allocator.available_size() * self.compress_ratio

    def debug_print(self) -> str:
        logical, device_pool = self.logical_attn_allocator, self.hisparse_attn_allocator
        return f"{logical.debug_print()} hisparse_available_size={device_pool.available_size()}"

    def alloc_logical_only(
        self,
        prefix_lens: Tensor,
        prefix_lens_cpu: Tensor,
        seq_lens: Tensor,
        seq_lens_cpu: Tensor,
        last_loc: Tensor,
        extend_num_tokens: int,
    ) -> Tensor | None:
        lengths = prefix_lens, prefix_lens_cpu, seq_lens, seq_lens_cpu
        return self.logical_attn_allocator.alloc_extend(*lengths, last_loc, extend_num_tokens)

    def alloc_decode(self, seq_lens: Tensor, seq_lens_cpu: Tensor, last_loc: Tensor) -> Tensor | None:
        return self.logical_attn_allocator.alloc_decode(seq_lens, seq_lens_cpu, last_loc)

    def check_rows(self, batch: Batch, last_loc: Tensor) -> None:
        self.logical_attn_allocator.check_rows(batch, last_loc)
        device_batch = self._device_batch(batch)
        continues = torch.from_numpy(device_batch.prefix_lens % self.hisparse_page_size > 0).to(self.device)
        peers = torch.where(continues, self.get_last_loc_hisparse_device(last_loc), -1)
        self.hisparse_attn_allocator.check_rows(device_batch, peers)

    def grow(self, batch: Batch, last_loc: Tensor) -> Tensor | None:
        logical, device_batch = self.logical_attn_allocator, self._device_batch(batch)
        if batch.num_pages * self.page_size > logical.available_size():
            return None
        if device_batch.num_pages * self.page_size > self._device_room():
            return None
        slots = logical.grow(batch, last_loc)
        peers = self.hisparse_attn_allocator.grow_peers(device_batch, last_loc, self._mapping)
        assert slots is not None
        assert peers is not None
        self._map(slots, peers, batch, device_batch)
        return slots

    def alloc_device_buffer(self, allocated_indices: Tensor, need_size: int) -> Tensor:
        """Makes a device buffer for a row. It plans on the host, as its work depends on how many slots are mapped."""
        device_pool, page_size = self.hisparse_attn_allocator, self.hisparse_page_size
        check_vectors(allocated_indices)
        check(need_size >= 0 and need_size % page_size == 0, "need_size is not a whole number of device pages")
        if self._debug:
            self._check_keys(allocated_indices)
        peers = self._mapping.index_select(0, allocated_indices).cpu().numpy()
        slots = peers[peers > 0]
        num_mapped = len(slots)
        if 0 < num_mapped < need_size:
            slots = np.concatenate([slots, np.arange(slots[-1], slots[-1] | (page_size - 1)) + 1])
            check(len(slots) % page_size == 0, "the mapped slots are not those of a row from its start")
        missing = max(need_size - len(slots), 0)
        check(missing <= device_pool.available_size(), "the device buffer does not fit in the device pool")
        if (place := self._newest_place(num_mapped, need_size)) is not None:
            slots[[place, num_mapped - 1]] = slots[[num_mapped - 1, place]]
        zero_at(self._mapping, 0, allocated_indices)
        buffer = upload(slots[:need_size], self.device)
        if missing:
            extra = device_pool.alloc(missing)
            assert extra is not None
            return torch.cat([buffer, extra])
        if len(slots) > need_size:
            pages = slots >> (page_size.bit_length() - 1)
            rest, kept = distinct(pages[need_size:]), distinct(pages[:need_size])
            surplus = rest[kept.searchsorted(rest) == kept.searchsorted(rest, "right")]
            device_pool.free_pages_ascending(upload(surplus, self.device))
        return buffer

    def free_hisparse_indices(self, buffer_indices: Tensor) -> None:
        check_vectors(buffer_indices)
        self.hisparse_attn_allocator.free(buffer_indices.masked_select(buffer_indices > 0))

    def free_hisparse(self, free_indices: Tensor) -> None:
        check_vectors(free_indices)
        if self._debug:
            check_range(free_indices, 0, self._num_keys * self.compress_ratio, "slot")
        self._release_keys(self._keys_of(free_indices))

    def _release_keys(self, keys: Tensor) -> None:
        if self._debug:
            self._check_keys(keys)
        self.hisparse_attn_allocator.free(self._kernels.unmap(self._mapping, keys))

    def free_segments(self, segments: Iterable[Segment]) -> None:
        """Frees pieces of one row. Each unmaps whole pages, so slots cut from the next piece are unmapped too."""
        segments = [segment for segment in segments if segment[0].numel()]
        pieces = self._pieces(segments)
        if self._debug and pieces:
            self._check_free(torch.cat([slots for slots, _ in segments]))
        for slots, _ in pieces:
            self._free(slots)

    def _free(self, slots: Tensor) -> None:
        self.logical_attn_allocator.free(slots)
        if self._grouping:
            self._held.append(slots.clone())
        else:
            self._release_pages(slots)

    def _apply_held_frees(self) -> None:
        for slots in drain(self._held):
            self._release_pages(slots)

    def _release_pages(self, slots: Tensor) -> None:
        self.hisparse_attn_allocator.free(self._kernels.unmap(self._peers_by_page, self._pages_of(slots)))

    def _pages_of(self, slots: Tensor) -> Tensor:
        return slots.long() if self.page_size == 1 else self._kernels.distinct_pages(slots, self.page_size)

    def get_last_loc_compressed(self, last_locs: Tensor) -> Tensor:
        if self._debug:
            check_range(last_locs, -1, self._num_keys * self.compress_ratio, "last_loc")
        return (last_locs - (self.compress_ratio - 1)) // self.compress_ratio

    def get_last_loc_hisparse_device(self, last_locs: Tensor) -> Tensor:
        return self._mapping[self.get_last_loc_compressed(last_locs)]

    def _check_free(self, slots: Tensor) -> None:
        self.logical_attn_allocator.check_free(slots)
        keys = self._check_peers(slots)
        left_out = ~torch.isin(keys, self._keys_of(slots))
        check_none(left_out, (keys + 1) * self.compress_ratio - 1, "slot {} is mapped, and is not freed with its page")
        page_pairs = torch.stack([keys, self._mapping[keys]]) // self.hisparse_page_size
        check_unique(torch.unique(page_pairs, dim=1)[1] if len(keys) else keys, "device page")

    def _check_peers(self, slots: Tensor) -> Tensor:
        """Gives the mapped keys in the pages of these slots."""
        pages = self._pages_of(slots)
        rows, offsets = self._peers_by_page[pages].nonzero(as_tuple=True)
        keys: Tensor = pages[rows] * self.hisparse_page_size + offsets
        self._check_keys(keys)
        return keys

    def _check_keys(self, keys: Tensor) -> None:
        check_range(keys, 0, self._num_keys, "index")
        check_unique(keys[keys > 0], "index")
        peers = self._mapping[keys]
        self.hisparse_attn_allocator.check_free(peers[peers > 0])
