"""speculative.indices over five kernels. No call waits for the device, unless `debug` is on.

The host never learns how many tokens were accepted. So a move has a fixed length, and its spare pairs are padding.
"""

import torch
from torch import Tensor

from kvconform.contract.lifecycle.speculative import MovingPool, PoolOwner, SpeculativeConfig, VerifiedBatch
from kvconform.optimized.checks import check, check_none, check_range, check_unique, check_vectors
from kvconform.optimized.kernels.speculative import SpeculativeKernels


class SpeculativeIndices:
    """The index functions of speculative decoding. The protocol of the same name says what each does."""

    def __init__(self, config: SpeculativeConfig, *, kernels: SpeculativeKernels, device: torch.device) -> None:
        self._kernels, self._debug = kernels, config.debug

    def assign_req_to_token_pool_func(
        self,
        req_pool_indices: Tensor,
        req_to_token: Tensor,
        start_offset: Tensor,
        end_offset: Tensor,
        out_cache_loc: Tensor,
        batch_size: int,
    ) -> None:
        _check_batch(req_pool_indices, start_offset, end_offset, size=batch_size)
        self._check_runs(req_to_token, req_pool_indices, start_offset, end_offset, out_cache_loc)
        if self._debug:
            check_unique(req_pool_indices, "row")
        if len(out_cache_loc):
            self._kernels.write_runs(req_to_token, req_pool_indices, start_offset, end_offset, out_cache_loc)

    def assign_extend_cache_locs_func(
        self,
        req_pool_indices: Tensor,
        req_to_token: Tensor,
        start_offset: Tensor,
        end_offset: Tensor,
        batch_size: int,
        draft_token_num: int,
        device: torch.device | str,
    ) -> Tensor:
        _check_batch(req_pool_indices, start_offset, end_offset, size=batch_size)
        _check_positive(draft_token_num=draft_token_num)
        slots = req_to_token.new_zeros(batch_size * draft_token_num, dtype=torch.int64)
        self._check_runs(req_to_token, req_pool_indices, start_offset, end_offset, slots)
        self._kernels.read_runs(req_to_token, req_pool_indices, start_offset, end_offset, slots)
        return slots

    def assign_extend_cache_locs_uniform_func(
        self,
        req_pool_indices: Tensor,
        req_to_token: Tensor,
        start_offset: Tensor,
        batch_size: int,
        draft_token_num: int,
        device: torch.device | str,
    ) -> Tensor:
        _check_batch(req_pool_indices, size=batch_size)
        _check_positive(draft_token_num=draft_token_num)
        slots = req_to_token.new_empty(batch_size * draft_token_num, dtype=torch.int64)
        self._read_contiguous(req_to_token, req_pool_indices, start_offset, slots, draft_token_num)
        return slots

    def assign_draft_cache_locs_contiguous_func(
        self,
        req_pool_indices: Tensor,
        req_to_token: Tensor,
        seq_lens: Tensor,
        out_cache_loc: Tensor,
        topk: int,
        num_cols: int,
    ) -> None:
        _check_positive(topk=topk, num_cols=num_cols)
        self._read_contiguous(req_to_token, req_pool_indices, seq_lens, out_cache_loc, topk * num_cols)

    def prepare_draft_cache_locs(
        self,
        token_to_kv_pool: MovingPool,
        req_pool_indices: Tensor,
        req_to_token: Tensor,
        seq_lens: Tensor,
        topk: int,
        num_steps: int,
        page_size: int,
    ) -> Tensor:
        batch_size = _check_batch(req_pool_indices, seq_lens)
        _check_positive(topk=topk, num_steps=num_steps, page_size=page_size)
        slots = req_to_token.new_empty(batch_size * topk * num_steps, dtype=torch.int64)
        if topk == 1 or page_size == 1:
            self._read_contiguous(req_to_token, req_pool_indices, seq_lens, slots, topk * num_steps)
            return slots
        last_page = seq_lens % page_size
        tails = seq_lens - last_page, last_page, (last_page + (num_steps + page_size - 1)) // page_size
        self._copy_tails(token_to_kv_pool, req_to_token, req_pool_indices, *tails, topk, page_size)
        self._kernels.read_branches(req_to_token, req_pool_indices, seq_lens, slots, topk, num_steps, page_size)
        return slots

    def duplicate_prefix_tail_to_draft_branches(
        self,
        token_to_kv_pool: MovingPool,
        rows: Tensor,
        prefix_base: Tensor,
        last_page: Tensor,
        num_new_pages: Tensor,
        topk: int,
        page_size: int,
    ) -> None:
        _check_batch(prefix_base, last_page, num_new_pages, size=len(rows))
        _check_positive(topk=topk, page_size=page_size)
        self._copy_tails(token_to_kv_pool, rows, _each(rows), prefix_base, last_page, num_new_pages, topk, page_size)

    def fill_accept_out_cache_loc_func(
        self, accept_index: Tensor, out_cache_loc: Tensor, accept_out_cache_loc: Tensor, size: int
    ) -> None:
        indices = accept_index.flatten()
        check(check_vectors(indices) == size, f"size is {size}, but there are {len(indices)} accept indices")
        _check_positive(size=size, num_slots=check_vectors(out_cache_loc))
        _check_room(accept_out_cache_loc, size)
        if self._debug:
            check_range(indices, -1, len(out_cache_loc), "accept index")
        self._kernels.pack_accepted(indices, out_cache_loc, accept_out_cache_loc[:size])

    def fill_front_out_cache_loc_func(
        self, num_front: Tensor, out_cache_loc: Tensor, front_out_cache_loc: Tensor
    ) -> None:
        windows = _windows(out_cache_loc, _check_batch(num_front))
        self._pack(windows, _each(windows), (torch.zeros_like(num_front), num_front, front_out_cache_loc))

    def move_accept_tokens_to_target_kvcache(
        self,
        batch: VerifiedBatch,
        accept_index: Tensor,
        num_correct_drafts: Tensor,
        token_to_kv_pool_allocator: PoolOwner,
    ) -> None:
        windows = _windows(batch.out_cache_loc, _check_batch(batch.seq_lens, num_correct_drafts))
        check(accept_index.dim() == 2 and len(accept_index) == len(windows), "expected a row of indices per request")
        if self._debug:
            _check_paths(accept_index, num_correct_drafts, windows.shape[1])
        targets, sources = windows.new_zeros((2, accept_index.numel()), dtype=torch.int64)
        self.fill_accept_out_cache_loc_func(accept_index, batch.out_cache_loc, sources, len(sources))
        self.fill_front_out_cache_loc_func(num_correct_drafts + 1, batch.out_cache_loc, targets)
        token_to_kv_pool_allocator.get_kvcache().move_kv_cache(targets, sources)

    def get_src_tgt_cache_loc(
        self,
        seq_lens: Tensor,
        out_cache_loc: Tensor,
        accept_index: Tensor,
        num_correct_drafts: Tensor,
        draft_token_num: int,
        page_size: int,
    ) -> tuple[Tensor, Tensor, Tensor]:
        _windows(out_cache_loc, _check_batch(seq_lens, num_correct_drafts), draft_token_num)
        check_vectors(accept_index)
        self._check_lengths(seq_lens, page_size)
        if self._debug:
            check_range(num_correct_drafts, 0, draft_token_num, "number of correct drafts")
            check_range(accept_index, 0, len(out_cache_loc), "accept index")
        sources = out_cache_loc[accept_index.long()]
        num_kept = num_correct_drafts + page_size - (seq_lens + num_correct_drafts) % page_size
        return sources, torch.zeros_like(sources), (draft_token_num - num_kept).clamp_(min=0)

    def get_target_cache_loc(
        self,
        tgt_cache_loc: Tensor,
        to_free_slots: Tensor,
        num_correct_drafts: Tensor,
        to_free_num_slots: Tensor,
        out_cache_loc: Tensor,
        num_verify_tokens: int,
    ) -> None:
        windows = _windows(out_cache_loc, _check_batch(num_correct_drafts, to_free_num_slots), num_verify_tokens)
        zeros = torch.zeros_like(num_correct_drafts)
        fronts = zeros, num_correct_drafts + 1, tgt_cache_loc
        ends = num_verify_tokens - to_free_num_slots, zeros + num_verify_tokens, to_free_slots
        self._pack(windows, _each(windows), fronts, ends)

    def align_evict_mask_to_page_size(
        self, seq_lens: Tensor, evict_mask: Tensor, page_size: int, num_draft_tokens: int
    ) -> None:
        batch_size = _check_batch(seq_lens)
        _check_positive(num_draft_tokens=num_draft_tokens)
        fits = evict_mask.dtype == torch.bool and evict_mask.shape == (batch_size * num_draft_tokens,)
        check(fits, "expected a bool for each token")
        self._check_lengths(seq_lens, page_size)
        flags = evict_mask.view(batch_size, num_draft_tokens)
        last_kept = num_draft_tokens - 1 - flags.sum(1, keepdim=True)
        if self._debug:
            check(last_kept.min() >= 0, "a request keeps no token")
        starts, tokens = seq_lens[:, None], torch.arange(num_draft_tokens, device=flags.device)
        flags &= (starts + tokens) // page_size != (starts + last_kept) // page_size

    def filter_finished_cache_loc_kernel(
        self, out_cache_loc: Tensor, tgt_cache_loc: Tensor, num_correct_drafts: Tensor, num_accept_tokens_filter: Tensor
    ) -> None:
        _check_room(tgt_cache_loc, _check_batch(num_correct_drafts, num_accept_tokens_filter))
        lengths = num_correct_drafts + 1
        if self._debug:
            check(lengths.min() > 0, "a number of correct drafts is negative")
            check_none(num_accept_tokens_filter > lengths, num_accept_tokens_filter, "a request has no {} targets")
            _check_room(tgt_cache_loc, int(lengths.sum()))
        starts = lengths.cumsum(0) - lengths
        runs = starts, starts + num_accept_tokens_filter, out_cache_loc
        self._pack(tgt_cache_loc[None], torch.zeros_like(starts), runs)

    def _read_contiguous(self, table: Tensor, rows: Tensor, starts: Tensor, out: Tensor, length: int) -> None:
        count = _check_batch(rows, starts) * length
        _check_room(out, count)
        if self._debug:
            self._check_runs(table, rows, starts, starts + length, out)
        self._kernels.read_branches(table, rows, starts, out[:count], 1, length, 1)

    def _copy_tails(
        self,
        pool: MovingPool,
        table: Tensor,
        rows: Tensor,
        bases: Tensor,
        lengths: Tensor,
        num_pages: Tensor,
        topk: int,
        page_size: int,
    ) -> None:
        if self._debug:
            check_range(lengths, 0, page_size, "last_page")
            check_none(num_pages < 1, num_pages, "a branch cannot have {} pages")
            _check_cells(table, rows, bases, bases + num_pages * (topk * page_size))
        if topk > 1:
            pool.move_kv_cache(*self._kernels.tail_copies(table, rows, bases, lengths, num_pages, topk, page_size))

    def _pack(self, table: Tensor, rows: Tensor, *outputs: tuple[Tensor, Tensor, Tensor]) -> None:
        """Packs runs for each `(starts, ends, out)`. It checks all of them before it fills any."""
        for starts, ends, out in outputs:
            self._check_runs(table, rows, starts, ends, out)
        for starts, ends, out in outputs:
            if len(out):
                self._kernels.read_runs(table, rows, starts, ends, out)

    def _check_runs(self, table: Tensor, rows: Tensor, starts: Tensor, ends: Tensor, packed: Tensor) -> None:
        check_vectors(packed)
        if self._debug:
            _check_cells(table, rows, starts, ends)
            _check_room(packed, int((ends - starts).sum()))

    def _check_lengths(self, seq_lens: Tensor, page_size: int) -> None:
        _check_positive(page_size=page_size)
        if self._debug:
            check_none(seq_lens < 0, seq_lens, "length {} is negative")


def _each(requests: Tensor) -> Tensor:
    return torch.arange(len(requests), device=requests.device)


def _windows(slots: Tensor, batch_size: int, width: int | None = None) -> Tensor:
    """Views the slots with a row for each request."""
    count = check_vectors(slots)
    width = count // batch_size if width is None else width
    check(count == batch_size * width > 0, f"{count} slots are not {batch_size} windows of {width}")
    return slots.view(batch_size, width)


def _check_batch(*vectors: Tensor, size: int | None = None) -> int:
    """Checks that each vector has an entry for each request, and gives the number of requests."""
    found = check_vectors(*vectors)
    check(size in (None, found), f"a batch of {size} requests has {found} entries")
    check(found, "the batch is empty")
    return found


def _check_positive(**sizes: int) -> None:
    for name, size in sizes.items():
        check(size >= 1, f"{name} must be at least 1, not {size}")


def _check_room(slots: Tensor, count: int) -> None:
    check(check_vectors(slots) >= count, f"a vector of {len(slots)} slots is too short for {count}")


def _check_cells(table: Tensor, rows: Tensor, starts: Tensor, ends: Tensor) -> None:
    check_range(rows, 0, len(table), "row")
    check_range(torch.cat([starts.long(), ends.long()]), 0, table.shape[1] + 1, "position")
    check_none(ends < starts, ends, "a run ends at {}, before its start")


def _check_paths(accept_index: Tensor, num_correct_drafts: Tensor, width: int) -> None:
    check_range(num_correct_drafts, 0, min(width, accept_index.shape[1]), "number of correct drafts")
    is_used = torch.arange(accept_index.shape[1], device=accept_index.device) <= num_correct_drafts[:, None]
    is_own = accept_index // width == _each(accept_index)[:, None]
    check_none(is_used & ~is_own, accept_index, "accept index {} is outside its request's window")
    check_none(~is_used & (accept_index != -1), accept_index, "accept index {} follows the last accepted token")


CLASSES = {"speculative.indices": SpeculativeIndices}
