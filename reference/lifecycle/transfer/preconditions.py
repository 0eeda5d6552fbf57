"""What makes a call at one end of a transfer legal. Each check raises IllegalCallError or does nothing."""

from collections.abc import Sequence

from kvconform.contract.lifecycle.transfer import PageIndices, TransferReq
from kvconform.reference.preconditions import require, require_same_length, require_within


def pre_alloc(req: TransferReq, prefix: list[int], fill_len: int, page_size: int, max_context_len: int) -> None:
    """The request is new and fits a row, and its prefix is whole pages of its prompt."""
    require(req.kv.req_pool_idx is None, "the request has a row already")
    require(len(req.origin_input_ids) > 0, "the prompt is empty")
    require_within([fill_len], 1, max_context_len, "length")
    require_within([len(prefix)], 0, len(req.origin_input_ids), "prefix length")
    require(len(prefix) % page_size == 0, f"a prefix of {len(prefix)} slots is not whole pages")


def tail(prefix_len: int, tail_start: int) -> None:
    """The tail needs window slots of its own, so it cannot lie in a shared prefix."""
    require(prefix_len <= tail_start, f"a prefix of {prefix_len} slots reaches into the tail, from {tail_start} on")


def named_pages(req: TransferReq, start: int, page_size: int) -> None:
    """The request has a row, and its pages are named from the start of a page of its prompt."""
    require(req.kv.req_pool_idx is not None, "the request has no row")
    require_within([start], req.disagg_decode_prefix_len, len(req.origin_input_ids), "start position")
    require(start % page_size == 0, f"position {start} does not start a page")


def runs(src_indices: PageIndices, dst_indices: PageIndices) -> None:
    require_same_length(src_indices=src_indices, dst_indices=dst_indices)
    for page in [*src_indices, *dst_indices]:
        require(page >= 0, f"page {page} is negative")


def buffers(src_data_ptrs: Sequence[int], dst_data_ptrs: Sequence[int], item_lens: Sequence[int]) -> None:
    require_same_length(src_data_ptrs=src_data_ptrs, dst_data_ptrs=dst_data_ptrs, item_lens=item_lens)
