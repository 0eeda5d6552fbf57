"""allocator.hisparse_dsv4: the HiSparse allocator of DeepSeek-V4, where every fourth logical slot has a key."""

from collections.abc import Iterable

import msgspec
import numpy as np
import torch
from torch import Tensor

from kvconform.contract import IllegalCallError
from kvconform.contract.allocators import MappedPool, Segment
from kvconform.contract.allocators.hisparse import HiSparseDsv4Config
from kvconform.contract.pools import KvPool
from kvconform.optimized.allocators.base import drain
from kvconform.optimized.allocators.batch import Batch, Extend
from kvconform.optimized.allocators.hisparse import HiSparseBase
from kvconform.optimized.allocators.swa import SwaAllocator
from kvconform.optimized.checks import check_vectors
from kvconform.optimized.device import upload
from kvconform.optimized.kernels import Kernels


class _LogicalSide(SwaAllocator):
    _group_holds_peers = False


class HiSparseDsv4Allocator(HiSparseBase[SwaAllocator]):
    compress_ratio = 4

    def __init__(
        self, config: HiSparseDsv4Config, kernels: Kernels, device: torch.device, kvcache: KvPool | None = None
    ) -> None:
        device_pool = getattr(kvcache, "c4_kv_pool", kvcache)
        logical_config = msgspec.structs.replace(config, free_rule="anywhere")
        logical = _LogicalSide(logical_config, kernels, device, None if kvcache is device_pool else kvcache)
        super().__init__(config, logical, config.size_hisparse, kernels, kvcache)
        if isinstance(device_pool, MappedPool):
            device_pool.register_mapping(self._mapping)
        self._held_full: list[Tensor] = []
        # The device pool has no part in these.
        self.size_swa, self.swa_available_size = logical.size_swa, logical.swa_available_size
        self.free_swa = logical.free_swa
        self.full_to_swa_index_mapping = logical.full_to_swa_index_mapping
        self.translate_loc_from_full_to_swa = logical.translate_loc_from_full_to_swa
        self.set_full_to_swa_mapping = logical.set_full_to_swa_mapping
        self.clear_full_to_swa_mapping = logical.clear_full_to_swa_mapping

    def clear(self) -> None:
        super().clear()
        self._held_full = []

    def full_available_size(self) -> int:
        return min(self.logical_attn_allocator.full_available_size(), self._device_room())

    def alloc(self, need_size: int) -> Tensor | None:
        raise IllegalCallError("alloc is not for this allocator; rows grow by alloc_extend")

    def alloc_extend_swa_tail(
        self,
        prefix_lens: Tensor,
        prefix_lens_cpu: Tensor,
        seq_lens: Tensor,
        seq_lens_cpu: Tensor,
        last_loc: Tensor,
        extend_num_tokens: int,
        swa_tail_len: int,
    ) -> Tensor | None:
        lengths = prefix_lens, prefix_lens_cpu, seq_lens, seq_lens_cpu
        return self.logical_attn_allocator.alloc_extend_swa_tail(*lengths, last_loc, extend_num_tokens, swa_tail_len)

    def free_compressed(self, compressed_indices: Tensor) -> None:
        check_vectors(compressed_indices)
        self._release_keys(compressed_indices)

    def free_full(self, free_index: Tensor) -> None:
        if self._page_start_rule and self._debug:
            self._check_free(free_index)
        self.logical_attn_allocator.free_full(free_index)
        self._free_device_pages_of([free_index] if self._page_start_rule else [])

    def free_full_segments(self, segments: Iterable[Segment]) -> None:
        segments = list(segments)
        pieces = [slots for slots, _ in self._pieces(segments)] if self._page_start_rule else []
        if pieces and self._debug:
            self._check_free(torch.cat(pieces))
        self.logical_attn_allocator.free_full_segments(segments)
        self._free_device_pages_of(pieces)

    def _free_device_pages_of(self, pieces: list[Tensor]) -> None:
        """Frees the device pages of slots that `free_full` has freed, or holds them for the open group."""
        for slots in pieces:
            if self._grouping:
                self._held_full.append(slots.clone())
            elif slots.numel():
                self._release_pages(slots)

    def _apply_held_frees(self) -> None:
        super()._apply_held_frees()
        for slots in drain(self._held_full):
            self._release_pages(slots)

    def free_group_begin(self) -> None:
        super().free_group_begin()
        self.logical_attn_allocator.free_group_begin()

    def free_group_end(self) -> None:
        if self._debug and (held := self._held + self._held_full):
            self._check_peers(torch.cat(held))
        self.logical_attn_allocator.free_group_end()
        super().free_group_end()

    def _device_batch(self, batch: Batch) -> Batch:
        return Extend(batch.prefix_lens >> 2, (batch.prefix_lens + batch.new_tokens) >> 2, self.hisparse_page_size, 4)

    def _map(self, slots: Tensor, peers: Tensor, batch: Batch, device_batch: Batch) -> None:
        """Maps the new keys. The host picks out the slots with a key by their positions, as a mask would wait."""
        tokens, keys = batch.new_tokens, device_batch.new_tokens
        first_with_key = tokens.cumsum() - tokens + (3 - batch.prefix_lens) % 4
        places = np.repeat(first_with_key - 4 * (keys.cumsum() - keys), keys) + 4 * np.arange(device_batch.num_tokens)
        if len(places):
            self._kernels.map_keys(self._mapping, slots, upload(places, self.device), peers, 4)

    def _keys_of(self, slots: Tensor) -> Tensor:
        return slots.masked_select(slots & 3 == 3) >> 2

    def _newest_place(self, num_mapped: int, need_size: int) -> int | None:
        last_page = need_size - self.hisparse_page_size
        return last_page if 0 <= last_page < num_mapped else None


CLASSES = {"allocator.hisparse_dsv4": HiSparseDsv4Allocator}
