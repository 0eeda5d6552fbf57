"""lifecycle.transfer: one end of a prefill/decode transfer.

Allocating ahead never waits for the device. Naming pages waits once: it translates one slot of each page, and brings
the KV pages and the state pages to the host together. Runs and blocks are computed there, in 64 bits.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvconform.contract.allocators import SwaAllocator
from kvconform.contract.lifecycle.transfer import Block, PageIndices, Pages, Role, TransferConfig, TransferReq
from kvconform.contract.pools import BufferInfos
from kvconform.optimized.checks import check, check_vectors
from kvconform.optimized.device import to_device
from kvconform.optimized.kernels import Kernels

Translate = Callable[[Tensor], Tensor]


class TransferEnd:
    def __init__(
        self,
        config: TransferConfig,
        kernels: Kernels,
        device: torch.device,
        create: Callable[..., Any],
        role: Role = "decode",
        kvcache: Any = None,
    ) -> None:
        self._config, self._page, self._kernels, self._device = config, config.page_size, kernels, device
        pool = config.pool()
        self._pool = create(pool) if kvcache is None and pool is not None else kvcache
        self.req_to_token_pool = create(config.table(role))
        self.token_to_kv_pool_allocator = create(config.allocator(), kvcache=self._pool)
        if config.kv == "unified":
            self._pool = self.token_to_kv_pool_allocator

    def get_contiguous_buf_infos(self) -> BufferInfos:
        infos: BufferInfos = self._pool.get_contiguous_buf_infos()
        return infos

    def get_state_buf_infos(self) -> BufferInfos:
        infos: BufferInfos = ([], [], []) if self._config.kv in ("mha", "mla") else self._pool.get_state_buf_infos()
        return infos

    def pre_alloc(self, req: TransferReq, prefix_indices: Tensor | None = None) -> Tensor | None:
        config, page, table, kv = self._config, self._page, self.req_to_token_pool, req.kv
        prompt_len, held = len(req.origin_input_ids), 0 if prefix_indices is None else check_vectors(prefix_indices)
        length = prompt_len + max(len(req.output_ids) - 1, 0)
        check(kv.req_pool_idx is None, "the request has a row already")
        check(prompt_len and length <= config.max_context_len, "the prompt is empty, or the request outgrows a row")
        check(held <= prompt_len and held % page == 0, "the prefix is not whole pages of the prompt")
        tail_len = None
        if config.kv == "swa" and page > 1:
            window = config.sliding_window_size or 0
            reach = max(window, page) + 1 if config.keep_insert_boundary else window
            tail_len = min(reach + (length - reach) % page, length)
            check(held + tail_len <= length, "the prefix reaches into the tail")
        prefix = prefix_indices if held else None
        if not table.available_size() or (slots := self._allocate(prefix, held, length, tail_len)) is None:
            return None
        row = table.alloc([req])[0]
        if prefix is not None:
            table.write((row, slice(0, held)), prefix)
        table.write((row, slice(held, length)), slots)
        kv.kv_committed_len = kv.kv_allocated_len = length
        kv.swa_evicted_seqlen = 0 if tail_len is None else length - tail_len
        kv.cache_protected_len = req.disagg_decode_prefix_len = held
        return slots

    def _allocate(self, prefix: Tensor | None, held: int, length: int, tail_len: int | None) -> Tensor | None:
        """A plain allocator is asked for its room first, as it may merge its lists in a call that it refuses."""
        allocator: SwaAllocator = self.token_to_kv_pool_allocator
        count = length - held
        if self._config.size_swa is None and count > allocator.available_size():
            return None
        if self._page == 1:
            return allocator.alloc(count)
        on_host = torch.tensor([[held], [length], [-1]])
        start, end, no_slot = to_device(on_host, self._device)
        batch = (start, on_host[0], end, on_host[1], no_slot if prefix is None else prefix[-1:].long(), count)
        return allocator.alloc_extend(*batch) if tail_len is None else allocator.alloc_extend_swa_tail(*batch, tail_len)

    def destination_pages(self, req: TransferReq) -> Pages:
        self._check_start(req, req.disagg_decode_prefix_len)
        return self._name(req, req.disagg_decode_prefix_len, len(req.origin_input_ids))

    def send_kv(self, req: TransferReq) -> Pages | None:
        start, ready, length = req.start_send_idx, req.kv.kv_committed_len, len(req.origin_input_ids)
        self._check_start(req, start)
        end = length if ready >= length else ready - ready % self._page
        if end <= start and end < length:
            return None
        pages = self._name(req, start, end)
        req.start_send_idx = end
        return pages

    def _check_start(self, req: TransferReq, start: int) -> None:
        check(req.kv.req_pool_idx is not None, "the request has no row")
        in_prompt = req.disagg_decode_prefix_len <= start <= len(req.origin_input_ids)
        check(in_prompt and start % self._page == 0, "the start is not that of a page of the prompt after the prefix")

    def _name(self, req: TransferReq, start: int, end: int) -> Pages:
        """Names the KV pages of these positions. If they end the prompt, it names the state pages too.

        An allocator whose slots never move need not have the two translations for a transfer.
        """
        allocator, window = self.token_to_kv_pool_allocator, self._config.sliding_window_size
        to_kv: Translate = getattr(allocator, "translate_kv_indices_for_transfer", lambda slots: slots)
        pieces = [(start, to_kv)]
        if end == len(req.origin_input_ids) and window is not None:
            to_window = getattr(allocator, "translate_swa_indices_for_transfer", None)
            first = max(req.disagg_decode_prefix_len, (end - window) & -self._page)
            pieces.append((first, to_window or allocator.translate_loc_from_full_to_swa))
        elif end == len(req.origin_input_ids) and self._config.kv == "dsa":
            pieces.append((req.disagg_decode_prefix_len, to_kv))
        row = self.req_to_token_pool.req_to_token[req.kv.req_pool_idx]
        places = [
            translate(self._kernels.first_slots(row, first, end, self._page)) if first < end else row[:0]
            for first, translate in pieces
        ]
        on_host = (torch.cat(places) if len(places) > 1 else places[0]).cpu().numpy()
        pages, count = (on_host // self._page).astype(np.int32), len(places[0])
        return Pages(pages[:count], pages[count:] if len(places) > 1 else None)

    def group_concurrent_contiguous(
        self, src_indices: PageIndices, dst_indices: PageIndices
    ) -> tuple[list[list[int]], list[list[int]]]:
        runs = list(pairwise(_run_edges(src_indices, dst_indices).tolist()))
        sources, targets = src_indices.tolist(), dst_indices.tolist()
        return [sources[start:end] for start, end in runs], [targets[start:end] for start, end in runs]

    def transfer_blocks(
        self,
        src_data_ptrs: Sequence[int],
        dst_data_ptrs: Sequence[int],
        item_lens: Sequence[int],
        src_indices: PageIndices,
        dst_indices: PageIndices,
    ) -> list[Block]:
        check(len(src_data_ptrs) == len(dst_data_ptrs) == len(item_lens), "the lists of buffers differ in length")
        edges = _run_edges(src_indices, dst_indices)
        buffers = np.array([src_data_ptrs, dst_data_ptrs, item_lens], dtype=np.uint64)  # An address may use bit 63.
        sources, targets, items = buffers[:, buffers[2] > 0, None]
        runs = np.array([src_indices[edges[:-1]], dst_indices[edges[:-1]], np.diff(edges)], dtype=np.uint64)
        columns = sources + runs[0] * items, targets + runs[1] * items, runs[2] * items
        return list(zip(*(column.ravel().tolist() for column in columns), strict=True))


def _run_edges(sources: PageIndices, targets: PageIndices) -> NDArray[np.intp]:
    """Gives the index at which each run starts, and then the number of pages."""
    check(len(sources) == len(targets), "the lists of pages differ in length")
    check(min(sources.min(initial=0), targets.min(initial=0)) >= 0, "a page is negative")
    is_edge = np.ones(len(sources) + 1, dtype=bool)
    is_edge[1:-1] = (sources[1:] - sources[:-1] != 1) | (targets[1:] - targets[:-1] != 1)
    return np.flatnonzero(is_edge)


CLASSES = {"lifecycle.transfer": TransferEnd}
