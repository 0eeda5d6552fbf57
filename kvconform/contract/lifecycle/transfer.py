"""Prefill/decode transfer: one server computes a prompt's KV, and another receives it into slots that it took ahead.

The contract has the indices and the addresses. Moving the bytes is the job of a transfer engine, which is outside it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol, get_args

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from kvconform.contract.allocators.unified import UnifiedSwaConfig
from kvconform.contract.caches.requests import Req
from kvconform.contract.configs import (
    AllocatorConfig,
    Config,
    DtypeName,
    MhaConfig,
    MlaConfig,
    PagedConfig,
    ReqToTokenConfig,
    SegmentedConfig,
    SwaConfig,
    TokenConfig,
)
from kvconform.contract.pools import BufferInfos
from kvconform.contract.pools.decode_table import DecodeReqToTokenConfig
from kvconform.contract.pools.dsa import DsaConfig
from kvconform.contract.pools.swa import SwaPoolConfig

Role = Literal["prefill", "decode"]
ROLES: tuple[Role, ...] = get_args(Role)
KvKind = Literal["mha", "mla", "dsa", "swa", "unified"]

PageIndices = NDArray[np.integer[Any]]
"""Physical pages in token order, on the host. Page `p` of a buffer starts `p` items after the buffer's address."""

Block = tuple[int, int, int]
"""One copy for a transfer engine: the source address, the destination address and the number of bytes."""


class TransferConfig(SegmentedConfig, frozen=True, kw_only=True):
    """The config of either *end* of a transfer: an allocator, a request table and a small KV pool of the kind `kv`.

    The kinds "swa" and "unified" need `size_swa` and `sliding_window_size`. Those and "dsa" have *state buffers* beside
    the KV, which hold the window layers or the index keys.
    """

    component = "lifecycle.transfer"
    max_requests: int
    max_context_len: int
    pre_alloc_size: int = 0
    """The decode end's table has so many rows more than `max_requests`."""
    kv: KvKind = "mha"
    dtype: DtypeName = "bfloat16"
    v_head_dim: int | None = None
    """With "mha" and "swa", K has two heads of 2 elements. This gives V's heads another width."""
    size_swa: int | None = None
    sliding_window_size: int | None = None
    keep_insert_boundary: bool = False
    """The decode end has a tree, so its tail also covers a window before the row's last whole page ends."""
    lazy_compaction: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.kv not in get_args(KvKind):
            raise ValueError(f"kv must be one of {', '.join(get_args(KvKind))}, not {self.kv!r}")
        for name in ("size_swa", "sliding_window_size"):
            if (getattr(self, name) is None) == (self.kv in ("swa", "unified")):
                raise ValueError(f"kv swa and kv unified need {name}, and no other kind takes it")
        if self.sliding_window_size is not None:
            self._at_least(1, "sliding_window_size")
        if self.lazy_compaction and self.kv != "unified":
            raise ValueError("lazy_compaction needs kv unified")
        self._at_least(1, "max_requests")
        self.parts()

    def options(self) -> tuple[str, ...]:
        return tuple(name for name in self.allocator().options() if name in self.__struct_fields__)

    def parts(self) -> tuple[Config, ...]:
        return (self.allocator(), *map(self.table, ROLES), *filter(None, [self.pool()]))

    def allocator(self) -> AllocatorConfig:
        if self.size_swa is None and self.page_size == 1:
            return TokenConfig(size=self.size, need_sort=self.need_sort, debug=self.debug)
        shared = {name: getattr(self, name) for name in SegmentedConfig.__struct_fields__}
        if self.size_swa is None:
            return PagedConfig(**shared)
        if self.kv == "swa":
            return SwaConfig(**shared, size_swa=self.size_swa)
        shared |= {"free_rule": "anywhere", "lazy_compaction": self.lazy_compaction}
        return UnifiedSwaConfig(**shared, size_swa=self.size_swa, full_layers=2, swa_layers=1, layer_bytes=8)

    def table(self, role: Role) -> ReqToTokenConfig | DecodeReqToTokenConfig:
        if role not in ROLES:
            raise ValueError(f"role must be prefill or decode, not {role!r}")
        shared: dict[str, Any] = {"size": self.max_requests, "max_context_len": self.max_context_len}
        if role == "prefill":
            return ReqToTokenConfig(**shared, debug=self.debug)
        return DecodeReqToTokenConfig(**shared, pre_alloc_size=self.pre_alloc_size, debug=self.debug)

    def pool(self) -> Config | None:
        """Gives the config of the KV pool, which has two layers. The unified allocator is its own pool."""
        shared = {name: getattr(self, name) for name in ("size", "page_size", "dtype", "debug")}
        if self.kv in ("mla", "dsa"):
            kind = MlaConfig if self.kv == "mla" else DsaConfig
            return kind(**shared, layer_num=2, kv_lora_rank=4, qk_rope_head_dim=2)
        shared |= {"head_num": 2, "head_dim": 2, "v_head_dim": self.v_head_dim}
        if self.kv == "swa" and self.size_swa is not None:
            return SwaPoolConfig(
                **shared, size_swa=self.size_swa, full_attention_layer_ids=(0, 2), swa_attention_layer_ids=(1,)
            )
        return MhaConfig(**shared, layer_num=2) if self.kv == "mha" else None


@dataclass(eq=False)
class TransferReq(Req):
    """A request at one end of a transfer. Only its prompt, `origin_input_ids`, travels."""

    disagg_decode_prefix_len: int = 0
    """How many tokens the decode end has already, in whole pages. The prefill end is told before its first send."""
    start_send_idx: int = 0
    """The position at which the prefill end's next send starts. It begins at `disagg_decode_prefix_len`."""


class Pages(NamedTuple):
    """The pages that one end names. The two ends' lists pair up entry by entry."""

    page_indices: PageIndices
    state_indices: PageIndices | None
    """The pages of the state buffers. It is None if there are none, and in every send but the last."""


class TransferAllocator(Protocol):
    """What an allocator may add for a transfer. An allocator whose slots never move can do without."""

    def translate_kv_indices_for_transfer(self, kv_indices: Tensor) -> Tensor:
        """Gives each slot's place in the KV buffers. Where slots are places, that is the argument itself."""

    def translate_swa_indices_for_transfer(self, kv_indices: Tensor) -> Tensor:
        """Gives each slot's place in the window buffers, as `page * page_size + offset`, or 0 if it has none."""


class MovingAllocator(TransferAllocator, Protocol):
    """What the unified allocator needs for a transfer, since it holds the bytes itself and moves its pages."""

    def get_contiguous_buf_infos(self) -> BufferInfos:
        """Describes the one buffer, with a page of all full layers as the item."""

    def get_state_buf_infos(self) -> BufferInfos:
        """Describes the same buffer, with a page of all window layers as the item."""

    def set_disagg_move_gate(self, gate: Callable[[], bool]) -> None:
        """From now on, no page moves while `gate()` is false. It needs `lazy_compaction`."""


class TransferEnd(Protocol):
    """One end of a transfer. Its factory also takes `role=`, and `kvcache=` for a pool in place of the small one."""

    token_to_kv_pool_allocator: Any
    req_to_token_pool: Any

    def get_contiguous_buf_infos(self) -> BufferInfos:
        """Describes the KV buffers, which a server registers with its transfer engine."""

    def get_state_buf_infos(self) -> BufferInfos:
        """Describes the state buffers. The three lists are empty if there are none."""

    def pre_alloc(self, req: TransferReq, prefix_indices: Tensor | None = None) -> Tensor | None:
        """At the decode end, gives a request a row and slots for all tokens but a last output, and returns the slots.

        `prefix_indices` are whole pages that the end holds already, and the row starts with them. A paged SWA allocator
        gives window slots to the row's *tail* only. If the row or the slots are lacking, it takes nothing and gives
        None. It evicts nothing.
        """

    def destination_pages(self, req: TransferReq) -> Pages:
        """At the decode end, names the pages into which the prompt after the prefix must be written."""

    def send_kv(self, req: TransferReq) -> Pages | None:
        """At the prefill end, names the pages that are committed and not yet sent, and advances `start_send_idx`.

        Until the prompt is complete, a partly filled page waits, and a call with no new page gives None. The last
        send ends with the prompt even if the row is longer, and it alone has the state pages.
        """

    def group_concurrent_contiguous(
        self, src_indices: PageIndices, dst_indices: PageIndices
    ) -> tuple[list[list[int]], list[list[int]]]:
        """Cuts both lists, at the same places, into the longest *runs* in which both count up by 1."""

    def transfer_blocks(
        self,
        src_data_ptrs: Sequence[int],
        dst_data_ptrs: Sequence[int],
        item_lens: Sequence[int],
        src_indices: PageIndices,
        dst_indices: PageIndices,
    ) -> list[Block]:
        """Gives one block for each buffer and run, in any order. A buffer whose item has no bytes gets none."""
