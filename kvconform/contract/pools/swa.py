"""The KV pool of a model with full-attention layers and sliding-window layers."""

from typing import Any, NamedTuple, Protocol

from torch import Tensor

from kvconform.contract.configs import Config, DtypeName, MhaConfig
from kvconform.contract.pools import BufferInfos, KvPool, Layer, Scale, TransferCounter


class SwaPoolConfig(Config, frozen=True, kw_only=True):
    """The config of a full pool of `size` slots and a window pool of `size_swa`.

    Where a `swa_` field is None, the window pool has the full pool's value.
    """

    component = "pool.swa"
    size: int
    size_swa: int
    page_size: int
    dtype: DtypeName
    full_attention_layer_ids: tuple[int, ...]
    swa_attention_layer_ids: tuple[int, ...]
    head_num: int
    head_dim: int
    v_head_dim: int | None = None
    swa_head_num: int | None = None
    swa_head_dim: int | None = None
    swa_v_head_dim: int | None = None
    debug: bool = False

    def __post_init__(self) -> None:
        full, window = self.full_attention_layer_ids, self.swa_attention_layer_ids
        if not (full and window) or len({*full, *window}) < len(full) + len(window) or min(*full, *window) < 0:
            raise ValueError(f"each kind needs layers of its own, with ids from 0 on, not {full} and {window}")
        own = ("size_swa", "swa_head_num", "swa_head_dim", "swa_v_head_dim")
        self._at_least(1, *(name for name in own if getattr(self, name) is not None))
        if self.page_size > 0 and self.size_swa % self.page_size:
            raise ValueError(f"size_swa {self.size_swa} is not a multiple of page_size {self.page_size}")
        self.parts()

    def parts(self) -> tuple[MhaConfig, MhaConfig]:
        """Gives the configs of the full pool and of the window pool. Each counts its layers from 0."""
        shared: dict[str, Any] = {"page_size": self.page_size, "dtype": self.dtype, "debug": self.debug}
        full = MhaConfig(
            **shared,
            size=self.size,
            layer_num=len(self.full_attention_layer_ids),
            head_num=self.head_num,
            head_dim=self.head_dim,
            v_head_dim=self.v_head_dim,
        )
        window = MhaConfig(
            **shared,
            size=self.size_swa,
            layer_num=len(self.swa_attention_layer_ids),
            head_num=self.swa_head_num or self.head_num,
            head_dim=self.swa_head_dim or self.head_dim,
            v_head_dim=self.swa_v_head_dim or self.v_head_dim,
        )
        return full, window


class WriteLoc(NamedTuple):
    """The same tokens' slots in both pools, so that one argument serves every layer. SGLang's is `KVWriteLoc`."""

    loc: Tensor
    swa_loc: Tensor


class SwaPool(Protocol):
    """Two MHA pools behind one interface. Each call goes to the pool that has the layer.

    A layer's number in its pool is its place in that pool's list of ids.
    """

    size: int
    size_swa: int
    page_size: int
    layer_num: int
    full_kv_pool: KvPool
    swa_kv_pool: KvPool
    full_to_swa_index_mapping: Tensor | None

    def register_mapping(self, full_to_swa_index_mapping: Tensor) -> None:
        """Keeps the allocator's own tensor, and so sees later changes. 0 is unmapped. The last element is -1."""

    def translate_loc_from_full_to_swa(self, kv_indices: Tensor) -> Tensor:
        """Gives each full slot's window slot, 0 if it has none, and -1 for -1."""

    def set_kv_buffer(
        self,
        layer: Layer,
        loc_info: Tensor | WriteLoc,
        cache_k: Tensor,
        cache_v: Tensor,
        k_scale: Scale = None,
        v_scale: Scale = None,
    ) -> None:
        """Stores rows in the layer's pool. It translates nothing, so a window layer takes window slots."""

    def get_key_buffer(self, layer_id: int) -> Tensor: ...

    def get_value_buffer(self, layer_id: int) -> Tensor: ...

    def get_kv_buffer(self, layer_id: int) -> tuple[Tensor, Tensor]: ...

    def register_layer_transfer_counter(self, layer_transfer_counter: TransferCounter | None) -> None:
        """Sets the counter on which getters wait. They wait for the layer's id, not for its number in its pool."""

    def move_kv_cache(self, tgt_loc: Tensor, src_loc: Tensor) -> None:
        """Moves full slots, and their window slots too. An unmapped slot stands for slot 0 of the window pool."""

    def get_cpu_copy(self, indices: Tensor) -> Any:
        """Takes a snapshot of these full slots, with window rows for those that are mapped."""

    def load_cpu_copy(self, kv_cache_cpu: Any, indices: Tensor) -> None:
        """Restores window rows where the slot was mapped then and is mapped now."""

    def get_contiguous_buf_infos(self) -> BufferInfos:
        """Describes the full pool's buffers."""

    def get_state_buf_infos(self) -> BufferInfos:
        """Describes the window pool's buffers."""

    def get_kv_size_bytes(self) -> tuple[int, int]: ...
