"""speculative.indices: the slots of draft tokens, and the move of the accepted ones."""

from itertools import islice

import torch
from torch import Tensor

from kvconform.contract.lifecycle.speculative import MovingPool, PoolOwner, SpeculativeConfig, VerifiedBatch
from kvconform.reference.indices import as_list, as_tensor
from kvconform.reference.lifecycle.speculative import preconditions


class SpeculativeIndices:
    """The index functions of speculative decoding. Each is a loop over the requests of a batch."""

    def __init__(self, config: SpeculativeConfig) -> None:
        """The functions hold nothing, and always check their calls."""

    def assign_req_to_token_pool_func(
        self,
        req_pool_indices: Tensor,
        req_to_token: Tensor,
        start_offset: Tensor,
        end_offset: Tensor,
        out_cache_loc: Tensor,
        batch_size: int,
    ) -> None:
        """Hands the slots out to the runs, request after request. Rules: speculative.reserve."""
        runs = preconditions.runs(req_to_token, req_pool_indices, start_offset, end_offset, batch_size)
        preconditions.reserve(runs, out_cache_loc)
        slots = iter(as_list(out_cache_loc))
        for row, start, end in runs:
            req_to_token[row, start:end] = as_tensor(islice(slots, end - start))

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
        """Reads the runs, request after request, and adds zeros for the undefined rest. Rules: speculative.window."""
        runs = preconditions.runs(req_to_token, req_pool_indices, start_offset, end_offset, batch_size)
        slots = [slot for row, start, end in runs for slot in as_list(req_to_token[row, start:end])]
        preconditions.tree(draft_token_num=draft_token_num)
        result = as_tensor([0] * (batch_size * draft_token_num))
        _fill((result, slots))
        return result

    def assign_extend_cache_locs_uniform_func(
        self,
        req_pool_indices: Tensor,
        req_to_token: Tensor,
        start_offset: Tensor,
        batch_size: int,
        draft_token_num: int,
        device: torch.device | str,
    ) -> Tensor:
        """Reads runs of one length. Rules: speculative.window."""
        end_offset = start_offset + draft_token_num
        return self.assign_extend_cache_locs_func(
            req_pool_indices, req_to_token, start_offset, end_offset, batch_size, draft_token_num, device
        )

    def assign_draft_cache_locs_contiguous_func(
        self,
        req_pool_indices: Tensor,
        req_to_token: Tensor,
        seq_lens: Tensor,
        out_cache_loc: Tensor,
        topk: int,
        num_cols: int,
    ) -> None:
        """Reads the slots of branches that lie one right after another. Rules: speculative.branches."""
        preconditions.tree(topk=topk, num_cols=num_cols)
        slots = self.assign_extend_cache_locs_uniform_func(
            req_pool_indices, req_to_token, seq_lens, len(seq_lens), topk * num_cols, "cpu"
        )
        _fill((out_cache_loc, as_list(slots)))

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
        """Gives each branch its slots. Here are two branches of two steps, at page size 4, after 5 tokens:

            position   0 1 2 3 | 4 5 6 7 | 8 9 10 11
            content    p p p p | p a a . | p b b  .

        Position 8 gets a copy of position 4, so that the second branch can read whole pages.

        Rules: speculative.branches, speculative.branch-pages.
        """
        preconditions.tree(topk=topk, num_steps=num_steps, page_size=page_size)
        if topk == 1 or page_size == 1:
            return self.assign_extend_cache_locs_uniform_func(
                req_pool_indices, req_to_token, seq_lens, len(seq_lens), topk * num_steps, "cpu"
            )
        preconditions.runs(req_to_token, req_pool_indices, seq_lens, seq_lens, len(seq_lens))
        rows, last_page = req_to_token[req_pool_indices], seq_lens % page_size
        num_new_pages = (last_page + num_steps + page_size - 1) // page_size
        self.duplicate_prefix_tail_to_draft_branches(
            token_to_kv_pool, rows, seq_lens - last_page, last_page, num_new_pages, topk, page_size
        )
        slots = []
        for row, seq_len, num_pages in zip(rows, as_list(seq_lens), as_list(num_new_pages), strict=True):
            for branch in range(topk):
                start = seq_len + branch * num_pages * page_size
                slots += as_list(row[start : start + num_steps])
        return as_tensor(slots)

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
        """Copies the prefix's partial page to each branch but the first. Rules: speculative.tail-copy."""
        preconditions.branches(rows, prefix_base, last_page, num_new_pages, topk, page_size)
        targets, sources = [], []
        requests = zip(rows, as_list(prefix_base), as_list(last_page), as_list(num_new_pages), strict=True)
        for row, base, length, num_pages in requests:
            for branch in range(1, topk):
                start = base + branch * num_pages * page_size
                targets += as_list(row[start : start + length])
                sources += as_list(row[base : base + length])
        token_to_kv_pool.move_kv_cache(as_tensor(targets), as_tensor(sources))

    def fill_accept_out_cache_loc_func(
        self, accept_index: Tensor, out_cache_loc: Tensor, accept_out_cache_loc: Tensor, size: int
    ) -> None:
        """Looks up the slots of the accepted tokens. Rules: speculative.sources."""
        preconditions.fill_accept(accept_index, out_cache_loc, accept_out_cache_loc, size)
        slots = as_list(out_cache_loc)
        _fill((accept_out_cache_loc, [slots[index] for index in as_list(accept_index.flatten()) if index != -1]))

    def fill_front_out_cache_loc_func(
        self, num_front: Tensor, out_cache_loc: Tensor, front_out_cache_loc: Tensor
    ) -> None:
        """Takes the front of each window. Rules: speculative.targets."""
        _fill((front_out_cache_loc, _fronts(preconditions.windows(out_cache_loc, len(num_front)), num_front)))

    def move_accept_tokens_to_target_kvcache(
        self,
        batch: VerifiedBatch,
        accept_index: Tensor,
        num_correct_drafts: Tensor,
        token_to_kv_pool_allocator: PoolOwner,
    ) -> None:
        """Moves a request's n-th accepted token to the n-th slot of its window.

        It does not read the request table, as a finished request's row may have a new owner by now.

        Rules: speculative.move, speculative.reads-back, speculative.others-keep.
        """
        windows = preconditions.windows(batch.out_cache_loc, len(batch.seq_lens))
        preconditions.paths(accept_index, num_correct_drafts, windows)
        slots = as_list(batch.out_cache_loc)
        sources = [slots[index] for index in as_list(accept_index.flatten()) if index != -1]
        targets = _fronts(windows, num_correct_drafts + 1)
        token_to_kv_pool_allocator.get_kvcache().move_kv_cache(as_tensor(targets), as_tensor(sources))

    def get_src_tgt_cache_loc(
        self,
        seq_lens: Tensor,
        out_cache_loc: Tensor,
        accept_index: Tensor,
        num_correct_drafts: Tensor,
        draft_token_num: int,
        page_size: int,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Looks up the sources, and counts each window's slots in pages with no accepted token.

        Rules: speculative.sources, speculative.spare, speculative.whole-pages.
        """
        preconditions.get_src_tgt(seq_lens, out_cache_loc, accept_index, num_correct_drafts, draft_token_num, page_size)
        slots, num_spare = as_list(out_cache_loc), []
        for seq_len, num_correct in zip(as_list(seq_lens), as_list(num_correct_drafts), strict=True):
            last_page = (seq_len + num_correct) // page_size
            positions = range(seq_len, seq_len + draft_token_num)
            num_spare.append(sum(position // page_size > last_page for position in positions))
        sources = [slots[index] for index in as_list(accept_index)]
        return as_tensor(sources), as_tensor([0] * len(sources)), as_tensor(num_spare)

    def get_target_cache_loc(
        self,
        tgt_cache_loc: Tensor,
        to_free_slots: Tensor,
        num_correct_drafts: Tensor,
        to_free_num_slots: Tensor,
        out_cache_loc: Tensor,
        num_verify_tokens: int,
    ) -> None:
        """Takes targets from the front of each window, and spare slots from its end. Rules: speculative.targets."""
        windows = preconditions.windows(out_cache_loc, len(num_correct_drafts), num_verify_tokens)
        preconditions.counts(to_free_num_slots, windows)
        spare = []
        for window, count in zip(windows, as_list(to_free_num_slots), strict=True):
            spare += window[len(window) - count :]
        _fill((tgt_cache_loc, _fronts(windows, num_correct_drafts + 1)), (to_free_slots, spare))

    def align_evict_mask_to_page_size(
        self, seq_lens: Tensor, evict_mask: Tensor, page_size: int, num_draft_tokens: int
    ) -> None:
        """Keeps the rest of the last kept token's page. Rules: speculative.spare, speculative.whole-pages."""
        preconditions.evict_mask(seq_lens, evict_mask, page_size, num_draft_tokens)
        for seq_len, flags in zip(as_list(seq_lens), evict_mask.view(-1, num_draft_tokens), strict=True):
            last_page = (seq_len + flags.tolist().count(False) - 1) // page_size
            for token in range(num_draft_tokens):
                if (seq_len + token) // page_size == last_page:
                    flags[token] = False

    def filter_finished_cache_loc_kernel(
        self, out_cache_loc: Tensor, tgt_cache_loc: Tensor, num_correct_drafts: Tensor, num_accept_tokens_filter: Tensor
    ) -> None:
        """Takes the front of each request's targets. Rules: speculative.targets."""
        preconditions.targets(tgt_cache_loc, num_correct_drafts)
        slots = iter(as_list(tgt_cache_loc))
        targets = [list(islice(slots, num_correct + 1)) for num_correct in as_list(num_correct_drafts)]
        _fill((out_cache_loc, _fronts(targets, num_accept_tokens_filter)))


def _fronts(windows: list[list[int]], counts: Tensor) -> list[int]:
    """Packs the first few slots of each window."""
    preconditions.counts(counts, windows)
    return [slot for window, count in zip(windows, as_list(counts), strict=True) for slot in window[:count]]


def _fill(*outputs: tuple[Tensor, list[int]]) -> None:
    """Writes each list to the front of its tensor, once all are known to fit."""
    for out, slots in outputs:
        preconditions.room(out, len(slots))
    for out, slots in outputs:
        out[: len(slots)] = as_tensor(slots)


CLASSES = {"speculative.indices": SpeculativeIndices}
