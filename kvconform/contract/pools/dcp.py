"""Decode context parallelism (DCP): slots are numbered over all ranks, and each rank's pool holds its own share.

Of `dcp_size` ranks, rank `slot % dcp_size` *owns* a slot, and keeps it in *row* `slot // dcp_size` of its buffers.
In these configs, `size` and `page_size` count the rows of one rank. Row 0 of every rank is padding.
"""

from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from kvconform.contract.configs import E4M3_NAMES, MhaConfig, MlaConfig, PagedConfig
from kvconform.contract.pools import Layer, Scale
from kvconform.contract.pools.dsa import IndexPool
from kvconform.contract.pools.host import HostMlaConfig, HostPool


class DcpMhaConfig(MhaConfig, frozen=True, kw_only=True):
    """The config of one rank's MHA pool."""

    component = "pool.dcp_mha"
    dcp_size: int
    dcp_rank: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_rank(self)


class DcpMlaConfig(MlaConfig, frozen=True, kw_only=True):
    """The config of one rank's MLA pool."""

    component = "pool.dcp_mla"
    dcp_size: int
    dcp_rank: int = 0
    dcp_replicated: bool = False
    """If set, every rank holds every token, as for a draft model. A slot is then its own row."""

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_rank(self)


class DcpDsaConfig(MlaConfig, frozen=True, kw_only=True):
    """The config of one rank's DSA pool, which has its share of the MLA rows and the index keys of all slots."""

    component = "pool.dcp_dsa"
    page_size: int = 64
    dcp_size: int
    dcp_rank: int = 0
    fp8_dtype: str = "float8_e4m3fn"
    """The format of the index keys: "float8_e4m3fn" or "float8_e4m3fnuz"."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._one_of(E4M3_NAMES, "fp8_dtype")
        _check_rank(self)


class DcpHostMlaConfig(HostMlaConfig, frozen=True, kw_only=True):
    """The config of one rank's host pool. `host_size` counts rows too. The factory takes `device_pool=`."""

    component = "pool.dcp_host_mla"
    dcp_size: int
    dcp_rank: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_rank(self)

    def parts(self) -> tuple[DcpMlaConfig]:
        names = (*MlaConfig.__struct_fields__, "dcp_size", "dcp_rank")
        return (DcpMlaConfig(**{name: getattr(self, name) for name in names}),)


DcpConfig = DcpMhaConfig | DcpMlaConfig | DcpDsaConfig | DcpHostMlaConfig


def _check_rank(config: DcpConfig) -> None:
    if config.dcp_size < 1:
        raise ValueError(f"dcp_size must be at least 1, not {config.dcp_size}")
    if not 0 <= config.dcp_rank < config.dcp_size:
        raise ValueError(f"dcp_rank must be from 0 to {config.dcp_size - 1}, not {config.dcp_rank}")


class Share(NamedTuple):
    """The slots that one pool holds: those that leave the remainder `rank` when they are divided by `span`."""

    span: int
    rank: int


def share_of(config: DcpConfig) -> Share:
    """Gives the share of the config's rank. That of a replicated pool is every slot."""
    return Share(1, 0) if getattr(config, "dcp_replicated", False) else Share(config.dcp_size, config.dcp_rank)


def widened_allocator(config: DcpConfig) -> PagedConfig:
    """Gives the config of the allocator for these pools. Each of its pages is one page of rows on every rank.

    Every rank runs the same allocator. Its page size must be a power of two, and so must the number of ranks.
    """
    span = share_of(config).span
    return PagedConfig(size=config.size * span, page_size=config.page_size * span, debug=config.debug)


class DcpPool(Protocol):
    """One rank's pool. Every rank gets each call with the same slots, and does its own part of it.

    The slots of a CPU copy are *in turn*: `indices[i] % dcp_size == i % dcp_size`. A request's slots are so from its
    first token on, whatever their number.
    """

    size: int
    page_size: int

    def get_key_buffer(self, layer_id: int) -> Tensor:
        """Gives a view of one layer's keys, by this rank's rows."""

    def get_value_buffer(self, layer_id: int) -> Tensor:
        """Gives a view of one layer's values, by this rank's rows."""

    def filter_dcp_local_kv_indices(self, kv_indices: Tensor) -> Tensor:
        """Gives the rows of the slots that this rank owns, in their order and dtype. It waits for their number."""

    def get_dcp_lens(self, lens: Tensor, start: Tensor | None = None) -> Tensor:
        """Counts this rank's tokens among `lens[b]` positions from `start[b]`, or from 0, in the dtype of `lens`."""

    def move_kv_cache(self, tgt_loc: Tensor, src_loc: Tensor) -> None:
        """Copies whole slots in every layer, all reads first. A target and its source must have one owner.

        A pair whose target is padding is skipped, and its source may be -1.
        """

    def get_cpu_copy(self, indices: Tensor) -> Any:
        """Takes a snapshot of this rank's share of these slots, which are in turn."""

    def load_cpu_copy(self, kv_cache_cpu: Any, indices: Tensor) -> None:
        """Writes this rank's snapshot to its share of as many other slots, which are in turn."""


class DcpMhaPool(DcpPool, Protocol):
    """One rank's MHA pool."""

    def set_kv_buffer(
        self,
        layer: Layer,
        loc: Tensor,
        cache_k: Tensor,
        cache_v: Tensor,
        k_scale: Scale = None,
        v_scale: Scale = None,
        layer_id_override: int | None = None,
        dcp_kv_mask: Tensor | None = None,
    ) -> None:
        """Stores the tokens whose entry of the bool `dcp_kv_mask` is true, or all if there is no mask.

        The caller divides and masks: `loc` has each token's row on its owner, and so may repeat where it is masked.
        """


class DcpMlaPool(DcpPool, Protocol):
    """One rank's MLA pool. Its `set_kv_buffer` is no part of the contract, as SGLang refuses it under DCP."""

    def owned_write_rows(self, loc: Tensor) -> Tensor:
        """Gives each slot's row in the slots' dtype, or -1 for slot 0, slot -1 and the slots of other ranks."""

    def set_mla_kv_buffer(self, layer: Layer, loc: Tensor, cache_k_nope: Tensor, cache_k_rope: Tensor) -> None:
        """Stores the tokens whose slots this rank owns. Slots 0 and -1 are padding."""

    def get_mla_kv_buffer(
        self, layer: Layer, loc: Tensor, dst_dtype: torch.dtype | None = None
    ) -> tuple[Tensor, Tensor]:
        """Gives copies of both parts of these rows. `loc` has rows, as `filter_dcp_local_kv_indices` gives them."""


class DcpDsaPool(DcpMlaPool, IndexPool, Protocol):
    """One rank's DSA pool. Every rank has an index key for every slot, in pages of `page_size` slots.

    A move carries the keys of all its slots. A CPU copy carries whole index pages, so its slots must be a request's
    from its first token on.
    """


class DcpHostPool(HostPool, Protocol):
    """One rank's host pool. All its calls take and give slots that are numbered over all ranks.

    `size`, `page_size` and `page_num` count rows. A transfer's slots are in turn on both sides, and their number is a
    multiple of `dcp_size`. A data page is this rank's share of the widened page that starts at that slot.
    """

    logical_size: int
    """The number of host slots: `size * dcp_size`."""
    logical_page_size: int
    """The slots in a widened page, of which `alloc` takes a whole number: `page_size * dcp_size`."""
