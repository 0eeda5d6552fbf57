"""lifecycle.transfer: one end of a prefill/decode transfer. A prompt's positions, at the decode end:

[0, prefix)       held already, and not sent
[prefix, tail)    sent in the KV buffers
[tail, length)    sent in the KV buffers, and with a window also in the window buffers
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from kvconform.contract.allocators import SwaAllocator
from kvconform.contract.lifecycle.transfer import Block, PageIndices, Pages, Role, TransferConfig, TransferReq
from kvconform.contract.pools import BufferInfos
from kvconform.reference.allocators.rows import pages_for
from kvconform.reference.caches.rows import page_align_floor
from kvconform.reference.indices import as_list, as_tensor
from kvconform.reference.lifecycle.transfer import preconditions


class TransferEnd:
    """An allocator, a request table and a KV pool, with the calls that a server makes on them for a transfer."""

    def __init__(
        self, config: TransferConfig, create: Callable[..., Any], role: Role = "decode", kvcache: Any = None
    ) -> None:
        self._config, self._page_size = config, config.page_size
        if kvcache is None and (pool := config.pool()) is not None:
            kvcache = create(pool)
        self.token_to_kv_pool_allocator = create(config.allocator(), kvcache=kvcache)
        self.req_to_token_pool = create(config.table(role))
        self._buffers = self.token_to_kv_pool_allocator if config.kv == "unified" else kvcache
        self._has_state = config.kv in ("dsa", "swa", "unified")
        self._has_tail = config.kv == "swa" and config.page_size > 1

    def get_contiguous_buf_infos(self) -> BufferInfos:
        """Describes the KV buffers. Rules: transfer.in-bounds."""
        infos: BufferInfos = self._buffers.get_contiguous_buf_infos()
        return infos

    def get_state_buf_infos(self) -> BufferInfos:
        """Describes the state buffers, if there are any. Rules: transfer.in-bounds."""
        infos: BufferInfos = self._buffers.get_state_buf_infos() if self._has_state else ([], [], [])
        return infos

    # Allocation ahead

    def pre_alloc(self, req: TransferReq, prefix_indices: Tensor | None = None) -> Tensor | None:
        """Gives the request a row and its slots after the prefix, or takes nothing and gives None.

        The last output token is the input of the next decode step, which will take its slot.

        Rules: transfer.allocate-ahead, transfer.tail.
        """
        table, prefix = self.req_to_token_pool, [] if prefix_indices is None else as_list(prefix_indices)
        length = len(req.origin_input_ids) + len(req.output_ids[:-1])
        preconditions.pre_alloc(req, prefix, length, self._page_size, self._config.max_context_len)
        tail_start = self._tail_start(length) if self._has_tail else len(prefix)
        preconditions.tail(len(prefix), tail_start)
        if table.available_size() == 0 or not self._has_room(length - len(prefix), length - tail_start):
            return None
        if (slots := self._take_slots(prefix, length, length - tail_start)) is None:
            return None
        (row,) = table.alloc([req])
        table.write((row, slice(0, length)), as_tensor(prefix + as_list(slots)))
        req.kv.kv_committed_len = req.kv.kv_allocated_len = length
        req.kv.swa_evicted_seqlen = tail_start if self._has_tail else 0
        req.kv.cache_protected_len = req.disagg_decode_prefix_len = len(prefix)
        return slots

    def _tail_start(self, length: int) -> int:
        """Gives the first position that gets a window slot. Rules: transfer.tail."""
        kept = self._config.sliding_window_size or 0
        if self._config.keep_insert_boundary:
            kept = max(kept, self._page_size) + 1
        return page_align_floor(max(length - kept, 0), self._page_size)

    def _has_room(self, num_slots: int, num_window_slots: int) -> bool:
        """Asks before allocating, so that a refusal merges no free list. The unified allocator must try for itself."""
        allocator = self.token_to_kv_pool_allocator
        full, window = (pages_for(count, self._page_size) * self._page_size for count in (num_slots, num_window_slots))
        if self._config.kv == "swa":
            return bool(full <= allocator.full_available_size() and window <= allocator.swa_available_size())
        return bool(self._config.kv == "unified" or full <= allocator.available_size())

    def _take_slots(self, prefix: list[int], length: int, tail_len: int) -> Tensor | None:
        allocator: SwaAllocator = self.token_to_kv_pool_allocator
        count = length - len(prefix)
        if self._page_size == 1:
            return allocator.alloc(count)
        starts, ends, last_loc = as_tensor([len(prefix)]), as_tensor([length]), as_tensor(prefix[-1:] or [-1])
        if self._has_tail:
            return allocator.alloc_extend_swa_tail(starts, starts, ends, ends, last_loc, count, tail_len)
        return allocator.alloc_extend(starts, starts, ends, ends, last_loc, count)

    # Naming pages

    def destination_pages(self, req: TransferReq) -> Pages:
        """Names the pages of the prompt after the prefix, and the state pages. Rules: transfer.pages."""
        start = req.disagg_decode_prefix_len
        preconditions.named_pages(req, start, self._page_size)
        return Pages(self._kv_pages(req, start, len(req.origin_input_ids)), self._state_pages(req))

    def send_kv(self, req: TransferReq) -> Pages | None:
        """Names the pages that are ready and not yet sent. Rules: transfer.chunks, transfer.pages."""
        start, length = req.start_send_idx, len(req.origin_input_ids)
        preconditions.named_pages(req, start, self._page_size)
        if req.kv.kv_committed_len >= length:
            req.start_send_idx = length
            return Pages(self._kv_pages(req, start, length), self._state_pages(req))
        end = page_align_floor(req.kv.kv_committed_len, self._page_size)
        if end <= start:
            return None
        req.start_send_idx = end
        return Pages(self._kv_pages(req, start, end), None)

    def _kv_pages(self, req: TransferReq, start: int, end: int) -> PageIndices:
        slots = self.req_to_token_pool.req_to_token[req.kv.req_pool_idx, start:end]
        return self._pages_of(self.token_to_kv_pool_allocator.translate_kv_indices_for_transfer(slots))

    def _state_pages(self, req: TransferReq) -> PageIndices | None:
        """Names the index pages after the prefix, or the pages of the last window. Rules: transfer.state-pages."""
        start, length = req.disagg_decode_prefix_len, len(req.origin_input_ids)
        if self._config.sliding_window_size is None:
            return self._kv_pages(req, start, length) if self._has_state else None
        start = max(start, page_align_floor(length - self._config.sliding_window_size, self._page_size))
        slots = self.req_to_token_pool.req_to_token[req.kv.req_pool_idx, start:length]
        return self._pages_of(self.token_to_kv_pool_allocator.translate_swa_indices_for_transfer(slots))

    def _pages_of(self, places: Tensor) -> PageIndices:
        return np.array([place // self._page_size for place in as_list(places)[:: self._page_size]], dtype=np.int32)

    # Joining pages

    def group_concurrent_contiguous(
        self, src_indices: PageIndices, dst_indices: PageIndices
    ) -> tuple[list[list[int]], list[list[int]]]:
        """A pair of pages joins the last run if it follows that run on both sides. Rules: transfer.runs."""
        preconditions.runs(src_indices, dst_indices)
        src_runs: list[list[int]] = []
        dst_runs: list[list[int]] = []
        for src, dst in zip(map(int, src_indices), map(int, dst_indices), strict=True):
            if not src_runs or src != src_runs[-1][-1] + 1 or dst != dst_runs[-1][-1] + 1:
                src_runs.append([])
                dst_runs.append([])
            src_runs[-1].append(src)
            dst_runs[-1].append(dst)
        return src_runs, dst_runs

    def transfer_blocks(
        self,
        src_data_ptrs: Sequence[int],
        dst_data_ptrs: Sequence[int],
        item_lens: Sequence[int],
        src_indices: PageIndices,
        dst_indices: PageIndices,
    ) -> list[Block]:
        """Gives a block for each buffer and run. Rules: transfer.blocks, transfer.reads-back, transfer.nothing-else."""
        preconditions.buffers(src_data_ptrs, dst_data_ptrs, item_lens)
        runs = list(zip(*self.group_concurrent_contiguous(src_indices, dst_indices), strict=True))
        return [
            (src_ptr + src_run[0] * item_len, dst_ptr + dst_run[0] * item_len, len(src_run) * item_len)
            for src_ptr, dst_ptr, item_len in zip(src_data_ptrs, dst_data_ptrs, item_lens, strict=True)
            for src_run, dst_run in runs
            if item_len > 0
        ]


CLASSES = {"lifecycle.transfer": TransferEnd}
