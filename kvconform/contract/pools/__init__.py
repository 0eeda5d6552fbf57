"""The pools' interfaces, with SGLang's names and argument order. No call changes or keeps a tensor argument."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

Scale = float | Tensor | None
"""A finite, positive divisor, as a number or a tensor of one element."""

Cells = tuple[int, slice] | tuple[Tensor, Tensor]
"""Cells of the request table: a run of one row, or a row and a position for each."""

BufferInfos = tuple[list[int], list[int], list[int]]
"""Three lists with an entry for each buffer: its address, its bytes, and the bytes of one *item*, usually a page."""


class RequestKv(Protocol):
    """The part of a request that names its row in the request table, or None if it has no row."""

    req_pool_idx: int | None


class Request(Protocol):
    """A request, as far as the request table looks at it."""

    @property
    def kv(self) -> RequestKv: ...


class Layer(Protocol):
    """An attention layer, of which a pool reads only the id."""

    layer_id: int


class TransferCounter(Protocol):
    """What a pool's getters wait on while layers are loaded from the host."""

    def wait_until(self, threshold: int, /) -> None:
        """Returns once the pool's layer of that number, counted from 0, has been loaded."""


class ReqToTokenPool(Protocol):
    """The request table. Cell `[r, p]` of `req_to_token` is the slot of token `p` in row `r`. Row 0 is padding."""

    size: int
    max_context_len: int
    req_to_token: Tensor
    req_generation: Tensor
    free_slots: list[int]

    def available_size(self) -> int:
        """Counts the free rows."""

    def alloc_rows(self, need_size: int) -> list[int] | None:
        """Takes the last rows of the free list, in list order, and adds 1 to their generations."""

    def alloc(self, reqs: Sequence[Request]) -> list[int] | None:
        """Gives a row to each request that has none, and returns every request's row."""

    def free_rows(self, indices: Sequence[int]) -> None:
        """Appends the rows to the free list. Their cells stay."""

    def free(self, req: Request) -> None:
        """Frees the request's row and takes it from the request."""

    def clear(self) -> None:
        """Resets the free list and, by `generation_rule`, the generations. The cells stay."""

    def write(self, indices: Cells, values: Tensor) -> None:
        """Sets these cells to the values, and changes no other cell."""

    def get_last_loc(self, req_pool_indices: Tensor, prefix_lens: Tensor) -> Tensor:
        """Gives the last slot of each prefix as int64, or -1 for an empty prefix."""


class KvPool(Protocol):
    """A pool of KV rows `[tokens, heads, dim]`. Layer ids run from `start_layer` to `end_layer`, both included.

    A write skips rows whose target is a padding slot: 0, or -1 on a backend that declares it. No other target may
    repeat. Reads may repeat.
    """

    size: int
    page_size: int
    dtype: torch.dtype
    store_dtype: torch.dtype
    layer_num: int
    start_layer: int
    end_layer: int

    def set_kv_buffer(
        self, layer: Layer, loc: Tensor, cache_k: Tensor, cache_v: Any, *, layer_id_override: int | None = None
    ) -> None:
        """Stores rows, cast to the pool's dtype. MHA takes `k_scale` and `v_scale` after `cache_v`."""

    def get_key_buffer(self, layer_id: int) -> Tensor:
        """Gives a view of one layer's keys, in `dtype`. Like every getter, it first waits for the transfer counter."""

    def get_value_buffer(self, layer_id: int) -> Tensor:
        """Gives a view of one layer's values, in `dtype`."""

    def get_kv_buffer(self, layer_id: int) -> tuple[Tensor, Tensor]:
        """Gives views of one layer's keys and values."""

    def register_layer_transfer_counter(self, layer_transfer_counter: TransferCounter | None) -> None:
        """Sets the counter on which the getters wait. With None they wait for nothing."""

    def move_kv_cache(self, tgt_loc: Tensor, src_loc: Tensor) -> None:
        """Copies whole slots in every layer. All reads come before all writes.

        A pair whose target is padding may have -1 as its source.
        """

    def get_cpu_copy(self, indices: Tensor) -> Any:
        """Takes a snapshot of these slots in every layer. Each pool chooses the snapshot's form."""

    def load_cpu_copy(self, kv_cache_cpu: Any, indices: Tensor) -> None:
        """Writes row `i` of a snapshot to `indices[i]`."""

    def get_contiguous_buf_infos(self) -> BufferInfos:
        """Describes each layer's buffers, with one page as the item."""

    def get_kv_size_bytes(self) -> int | tuple[int, int]:
        """Counts the pool's bytes, with the padding page. An MHA pool gives those of K and of V apart."""


class MhaPool(KvPool, Protocol):
    """A pool with a row of keys and a row of values for each token."""

    def set_kv_buffer_prefix_valid(
        self,
        layer: Layer,
        loc_2d: Tensor,
        commit_lens: Tensor,
        cache_k: Tensor,
        cache_v: Tensor,
        k_scale: Scale = None,
        v_scale: Scale = None,
        layer_id_override: int | None = None,
    ) -> None:
        """Stores the first `commit_lens[b]` rows of request `b`, whose slots are row `b` of `loc_2d`."""


class MlaPool(KvPool, Protocol):
    """A pool with one row per token: the latent ("nope") part, then the rope part. The value is the latent part."""

    def set_mla_kv_buffer(self, layer: Layer, loc: Tensor, cache_k_nope: Tensor, cache_k_rope: Tensor) -> None:
        """Stores rows from their two parts, cast to the pool's dtype."""

    def get_mla_kv_buffer(
        self, layer: Layer, loc: Tensor, dst_dtype: torch.dtype | None = None
    ) -> tuple[Tensor, Tensor]:
        """Gives copies of both parts of these rows, cast to `dst_dtype` if one is given."""
