"""A request as the memory layer sees it. The fields have SGLang's names where SGLang has them."""

from array import array
from collections.abc import MutableSequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor


class OutOfSlotsError(RuntimeError):
    """Even after eviction there are too few rows, slots or states. The call has given back what it took."""


@dataclass(eq=False)
class ReqKv:
    """What a request holds outside the tree. Its row, by position:

    [0, protected)          the tree's, and locked
    [protected, committed)  its own, computed; without window slots before `swa_evicted_seqlen`
    [committed, allocated)  its own, spare
    """

    req_pool_idx: int | None = None
    cache_protected_len: int = 0
    kv_committed_len: int = 0
    kv_allocated_len: int = 0
    swa_evicted_seqlen: int = 0
    retraction_backup: Any = None
    mamba_pool_idx: Tensor | None = None
    mamba_needs_clear: bool = False
    mamba_ping_pong_track_buffer: Tensor | None = None
    mamba_next_track_idx: int | None = None
    mamba_last_track_idx: int | None = None
    cache_inserted_len: int = 0
    """The longest key that the request has inserted since its admission."""
    mamba_last_track_seqlen: int | None = None
    """The depth of the state at `mamba_last_track_idx`. It is None if that slot has no state for the tree."""
    mamba_prev_track_seqlen: int | None = None
    """The depth of the state at the other place, if a decode has left one there."""


@dataclass(eq=False)
class Req:
    """One request. Its tokens are `origin_input_ids + output_ids`, so both must be of one type."""

    origin_input_ids: Any
    output_ids: MutableSequence[int] = field(default_factory=lambda: array("q"))
    extra_key: str | None = None
    cache_salt: str | None = None
    priority: int = 0
    skip_radix_cache_insert: bool = False
    reasoning_tokens: int = 0
    kv: ReqKv = field(default_factory=ReqKv)
    prefix_indices: Tensor | None = None
    """The slots after which the next extend starts. It is None before admission and after release."""
    fill_len: int = 0
    """The length that the request's last extend reached."""
    extend_refused: bool = False
    """The request's last extend ran out of memory, so it may be released without a row."""
    last_node: Any = None
    lock: Any = None
    """What `inc_lock_ref(last_node)` gave, while that lock is held."""
    branching_seqlen: int | None = None
    """How far the request's match had KV, if it ended earlier for want of a window or a state."""
    is_finished: bool = False
    """The request is being released, so a checkpoint gives the tree its own state and not a copy."""
