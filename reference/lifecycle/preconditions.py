"""What makes a call of the lifecycle legal. Each function raises IllegalCallError or does nothing.

The lifecycle calls a cache, an allocator and a request table, whose preconditions then apply too.
"""

from collections.abc import Sequence
from typing import Any

from kvconform.contract import IllegalCallError
from kvconform.contract.caches.requests import Req
from kvconform.reference.preconditions import require, require_same_length, require_within

# Allocation


def admit(req: Req) -> None:
    require(req.lock is None and req.kv.req_pool_idx is None, "the request is admitted already")


def batch(reqs: Sequence[Req], lengths: Sequence[int], table: Any) -> None:
    """The batch has distinct requests, and for each a length that fits a row of the table."""
    require(len(reqs) > 0, "a batch needs at least one request")
    require(len({id(req) for req in reqs}) == len(reqs), "a request is named twice")
    require_same_length(reqs=reqs, lengths=lengths)
    require_within(lengths, 0, table.max_context_len, "length")


def extend(reqs: Sequence[Req], seq_lens: Sequence[int], table: Any) -> None:
    """Each request is admitted, has no slots past its prefix, and has the tokens to grow to its length."""
    batch(reqs, seq_lens, table)
    for req, seq_len in zip(reqs, seq_lens, strict=True):
        if req.prefix_indices is None:
            raise IllegalCallError("the request is not admitted")
        prefix_len = len(req.prefix_indices)
        require(
            req.kv.req_pool_idx is None or prefix_len == req.kv.kv_allocated_len,
            "the row reaches past the prefix: call maybe_cache_unfinished_req between extends",
        )
        require_within([seq_len], prefix_len, len(req.origin_input_ids) + len(req.output_ids), "length")


def decode(reqs: Sequence[Req], seq_lens: Sequence[int], table: Any) -> None:
    batch(reqs, seq_lens, table)
    require(all(req.kv.req_pool_idx is not None for req in reqs), "a request holds no row")
    require(all(req.kv.kv_committed_len == req.kv.kv_allocated_len for req in reqs), "a request has spare slots")


# Tracking


def tracking(reqs: Sequence[Req], tree_cache: Any) -> None:
    require(getattr(tree_cache, "mamba_track_grid", None) is not None, "the cache has no mamba_track_interval")
    require(len({id(req) for req in reqs}) == len(reqs), "a request is named twice")
    require(all(req.kv.mamba_ping_pong_track_buffer is not None for req in reqs), "a request has no tracking slots")


def track_extend(reqs: Sequence[Req], tree_cache: Any) -> None:
    tracking(reqs, tree_cache)
    require(all(req.fill_len == req.kv.kv_committed_len for req in reqs), "a request has decoded since its extend")


def track_decode(reqs: Sequence[Req], num_new_tokens: Sequence[int], tree_cache: Any) -> None:
    tracking(reqs, tree_cache)
    require_same_length(reqs=reqs, num_new_tokens=num_new_tokens)
    for req, count in zip(reqs, num_new_tokens, strict=True):
        require_within([count], 0, req.kv.kv_committed_len - req.fill_len, "number of new tokens")


# Release


def release(req: Req, tree_cache: Any) -> None:
    """The request has a row, with spare slots only if the config expects them.

    It may have no row if its extend was refused, or in a Mamba tree, where admission alone can give it a state.
    """
    kv = req.kv
    if kv.req_pool_idx is None:
        require(tree_cache.supports_mamba() or req.extend_refused, "the request holds no row")
    elif kv.kv_allocated_len != kv.kv_committed_len:
        require(
            tree_cache.config.speculative or tree_cache.config.strip_thinking_cache,
            f"{kv.kv_allocated_len} slots are allocated and {kv.kv_committed_len} committed, with no speculation",
        )


# Retraction


def retraction_backend(tree_cache: Any, backend: str) -> None:
    require(backend in ("cpu_tensor", "host_pool"), f"unknown backend {backend!r}; there are cpu_tensor, host_pool")
    require(backend == "cpu_tensor" or hasattr(tree_cache, "retraction_backup"), "host_pool needs a tiered cache")


def committed(req: Req, length: int) -> None:
    require(length <= req.kv.kv_committed_len, f"only {req.kv.kv_committed_len} of {length} positions are committed")


def host_backup(req: Req) -> None:
    """The request has no backup yet, whose host slots a second one would leak."""
    require(req.kv.retraction_backup is None, "the request has a backup already")


def restore(backend_of_backup: str | None, backend: str) -> None:
    require(backend_of_backup == backend, f"there is no {backend} backup")


def restore_length(saved: int, present: int) -> None:
    require(saved == present, f"the backup has {saved} positions, not {present}")


def discard(backend_of_backup: str | None, backend: str) -> None:
    require(backend_of_backup in (None, backend), f"the backup is not of {backend}")
