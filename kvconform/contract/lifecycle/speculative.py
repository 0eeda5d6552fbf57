"""The index work of speculative decoding, with SGLang's names and argument order.

A *run* is the cells `[start, end)` of one row of the request table. Runs are *packed* when they lie one after another,
in batch order. A request's *window* is the slots of the tokens that one verify step writes: the root, and then the
drafts. The windows of a batch have one width, and `out_cache_loc` holds them packed.

A batch has at least one request. An index tensor is int32 or int64, whether it is an argument or a result. No call
changes an argument other than the one that it is said to fill.
"""

from typing import Literal, Protocol

import torch
from torch import Tensor

from kvconform.contract.configs import Config


class SpeculativeConfig(Config, frozen=True, kw_only=True):
    """The config of speculative decoding's index functions. They hold nothing, so it describes what they are given.

    The request table has `max_requests` rows after its padding row, each of `max_context_len` cells. The pool has
    `size` slots after its padding page.
    """

    component = "speculative.indices"
    size: int
    page_size: int
    max_requests: int
    max_context_len: int
    widths: Literal["server", "int32", "int64"] = "server"
    """The dtype of every index argument other than slots. As in a "server", rows and sequence lengths are int64, while
    accept indices, counts and the ends of a reserve are int32."""
    debug: bool = False

    def __post_init__(self) -> None:
        if self.page_size < 1 or self.page_size.bit_count() != 1:
            raise ValueError(f"page_size must be a power of two, not {self.page_size}")
        self._at_least(self.page_size, "size")
        self._at_least(1, "max_requests", "max_context_len")
        if self.widths not in ("server", "int32", "int64"):
            raise ValueError(f"widths must be server, int32 or int64, not {self.widths!r}")


class MovingPool(Protocol):
    """A KV pool, as far as these functions use it."""

    def move_kv_cache(self, tgt_loc: Tensor, src_loc: Tensor) -> None:
        """Copies whole slots, with all reads before all writes. A pair whose target is slot 0 is padding."""


class PoolOwner(Protocol):
    """An allocator, as far as these functions use it."""

    def get_kvcache(self) -> MovingPool: ...


class TableOwner(Protocol):
    """A request table, as far as these functions use it."""

    @property
    def req_to_token(self) -> Tensor: ...


class VerifiedBatch(Protocol):
    """A batch after its verify step. `seq_lens` are still the lengths before that step."""

    @property
    def req_to_token_pool(self) -> TableOwner: ...

    @property
    def req_pool_indices(self) -> Tensor: ...

    @property
    def seq_lens(self) -> Tensor: ...

    @property
    def out_cache_loc(self) -> Tensor: ...


class SpeculativeIndices(Protocol):
    """The functions that put draft tokens into slots, and that move the accepted ones to their final places."""

    def assign_req_to_token_pool_func(
        self,
        req_pool_indices: Tensor,
        req_to_token: Tensor,
        start_offset: Tensor,
        end_offset: Tensor,
        out_cache_loc: Tensor,
        batch_size: int,
    ) -> None:
        """Fills the runs of `req_to_token` from the packed slots of `out_cache_loc`. A run may be empty."""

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
        """Gives `batch_size * draft_token_num` entries that start with the packed runs. The rest are undefined."""

    def assign_extend_cache_locs_uniform_func(
        self,
        req_pool_indices: Tensor,
        req_to_token: Tensor,
        start_offset: Tensor,
        batch_size: int,
        draft_token_num: int,
        device: torch.device | str,
    ) -> Tensor:
        """Gives the packed runs of `draft_token_num` cells each."""

    def assign_draft_cache_locs_contiguous_func(
        self,
        req_pool_indices: Tensor,
        req_to_token: Tensor,
        seq_lens: Tensor,
        out_cache_loc: Tensor,
        topk: int,
        num_cols: int,
    ) -> None:
        """Fills `out_cache_loc` with the packed runs of `topk * num_cols` cells that start at `seq_lens`."""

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
        """Gives the slots that a draft model writes, as a flat `[requests, topk, num_steps]`.

        With several branches and pages of several slots, each branch has whole pages of its own, and the prefix's
        partial page is copied to the front of each. In SGLang this is the first half of `prepare_for_draft`.
        """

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
        """Copies the KV of the `last_page` positions from `prefix_base` on to the front of each later branch.

        `rows` has the cells of each request of the batch. A branch takes `num_new_pages` pages of them.
        """

    def fill_accept_out_cache_loc_func(
        self, accept_index: Tensor, out_cache_loc: Tensor, accept_out_cache_loc: Tensor, size: int
    ) -> None:
        """Fills the front of `accept_out_cache_loc` with `out_cache_loc[i]` for each accept index that is not -1.

        `accept_index` may have any shape, and `size` is the number of its elements.
        """

    def fill_front_out_cache_loc_func(
        self, num_front: Tensor, out_cache_loc: Tensor, front_out_cache_loc: Tensor
    ) -> None:
        """Fills the front of `front_out_cache_loc` with the first `num_front` slots of each window, packed."""

    def move_accept_tokens_to_target_kvcache(
        self,
        batch: VerifiedBatch,
        accept_index: Tensor,
        num_correct_drafts: Tensor,
        token_to_kv_pool_allocator: PoolOwner,
    ) -> None:
        """Moves the KV of each request's accepted tokens to the front of its window.

        Row `b` of `accept_index` has `num_correct_drafts[b] + 1` indices into `batch.out_cache_loc`, and then -1.
        """

    def get_src_tgt_cache_loc(
        self,
        seq_lens: Tensor,
        out_cache_loc: Tensor,
        accept_index: Tensor,
        num_correct_drafts: Tensor,
        draft_token_num: int,
        page_size: int,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Gives the sources of the move, as many zeros, and how many slots at the end of each window can be freed.

        Here `accept_index` is a vector with no -1. The page of a request's last accepted token is kept.
        """

    def get_target_cache_loc(
        self,
        tgt_cache_loc: Tensor,
        to_free_slots: Tensor,
        num_correct_drafts: Tensor,
        to_free_num_slots: Tensor,
        out_cache_loc: Tensor,
        num_verify_tokens: int,
    ) -> None:
        """Fills its first two arguments, packed, with the front of each window and with its end."""

    def align_evict_mask_to_page_size(
        self, seq_lens: Tensor, evict_mask: Tensor, page_size: int, num_draft_tokens: int
    ) -> None:
        """Clears the flags of `evict_mask` in the page of each request's last kept token.

        The mask has a bool for each slot of `out_cache_loc`. A request keeps as many tokens as it has clear flags.
        """

    def filter_finished_cache_loc_kernel(
        self, out_cache_loc: Tensor, tgt_cache_loc: Tensor, num_correct_drafts: Tensor, num_accept_tokens_filter: Tensor
    ) -> None:
        """Fills the front of `out_cache_loc` with the first `num_accept_tokens_filter` targets of each request.

        `tgt_cache_loc` has `num_correct_drafts + 1` targets for each request. A finished request keeps none.
        """
