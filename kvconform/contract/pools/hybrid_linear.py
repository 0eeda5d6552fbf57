"""The KV pool of a model with full-attention layers and linear (Mamba) layers."""

from typing import Any, Protocol

from torch import Tensor

from kvconform.contract.configs import Config, DtypeName, MhaConfig, MlaConfig
from kvconform.contract.pools import BufferInfos, KvPool, Layer, Scale, TransferCounter
from kvconform.contract.pools.hybrid_table import HybridReqToTokenConfig, MambaPool, StateDtypeName


class HybridLinearConfig(Config, frozen=True, kw_only=True):
    """The config of `size` KV slots for the full-attention layers, and `mamba_size` states for the linear layers.

    Layer ids are the model's, and `start_layer` is the first of this pipeline stage. With `use_mla` a row has
    `kv_lora_rank` and `qk_rope_head_dim` elements, and without it K and V each have `head_num` heads of `head_dim`.
    The fields for the states are those of `HybridReqToTokenConfig`.
    """

    component = "pool.hybrid_linear"
    size: int
    page_size: int
    dtype: DtypeName
    full_attention_layer_ids: tuple[int, ...]
    mamba_layer_ids: tuple[int, ...]
    mamba_size: int
    start_layer: int = 0
    head_num: int = 1
    head_dim: int = 1
    use_mla: bool = False
    kv_lora_rank: int = 1
    qk_rope_head_dim: int = 1
    conv_shapes: tuple[tuple[int, ...], ...] = ((1,),)
    conv_dtype: StateDtypeName = "bfloat16"
    temporal_shape: tuple[int, ...] = (1,)
    temporal_dtype: StateDtypeName = "float32"
    debug: bool = False

    def __post_init__(self) -> None:
        full = self.full_attention_layer_ids
        if not full or len(set(full)) < len(full) or min(full) < self.start_layer:
            raise ValueError(f"full_attention_layer_ids must be distinct ids from start_layer on, not {full}")
        self.parts()

    def parts(self) -> tuple[MhaConfig | MlaConfig, HybridReqToTokenConfig]:
        return self.full(), self.table()

    def full(self) -> MhaConfig | MlaConfig:
        """Gives the config of the pool of the full-attention layers, which counts them from 0."""
        shared: dict[str, Any] = {"size": self.size, "page_size": self.page_size, "dtype": self.dtype}
        shared |= {"layer_num": len(self.full_attention_layer_ids), "debug": self.debug}
        if self.use_mla:
            return MlaConfig(**shared, kv_lora_rank=self.kv_lora_rank, qk_rope_head_dim=self.qk_rope_head_dim)
        return MhaConfig(**shared, head_num=self.head_num, head_dim=self.head_dim)

    def table(self) -> HybridReqToTokenConfig:
        """Gives the config of the smallest request table that holds these states."""
        names = set(self.__struct_fields__).intersection(HybridReqToTokenConfig.__struct_fields__) - {"size"}
        return HybridReqToTokenConfig(size=1, max_context_len=1, **{name: getattr(self, name) for name in names})


class HybridLinearPool(Protocol):
    """A KV pool for the full-attention layers alone, beside the states of the linear layers.

    Calls name a layer by the model's id. Its number in `full_kv_pool` is its place in `full_attention_layer_ids`.
    The factory also takes `mamba_pool=`, the states of a request table. Without it, the pool has states of its own.
    """

    size: int
    page_size: int
    start_layer: int
    use_mla: bool
    full_kv_pool: KvPool
    mamba_pool: MambaPool

    def set_kv_buffer(
        self, layer: Layer, loc: Tensor, cache_k: Tensor, cache_v: Any, k_scale: Scale = None, v_scale: Scale = None
    ) -> None:
        """Stores rows in a full-attention layer. MLA takes whole rows as `cache_k`, and ignores the rest."""

    def set_mla_kv_buffer(self, layer: Layer, loc: Tensor, cache_k_nope: Tensor, cache_k_rope: Tensor) -> None:
        """Stores MLA rows from their two parts."""

    def get_mla_kv_buffer(self, layer: Layer, loc: Tensor, dst_dtype: Any = None) -> tuple[Tensor, Tensor]:
        """Gives copies of both parts of these MLA rows, cast to `dst_dtype` if one is given."""

    def get_key_buffer(self, layer_id: int) -> Tensor: ...

    def get_value_buffer(self, layer_id: int) -> Tensor: ...

    def get_kv_buffer(self, layer_id: int) -> tuple[Tensor, Tensor]: ...

    def register_layer_transfer_counter(self, layer_transfer_counter: TransferCounter | None) -> None:
        """Sets the counter on which getters wait. They wait for `layer_id - start_layer`, which counts every layer."""

    def move_kv_cache(self, tgt_loc: Tensor, src_loc: Tensor) -> None:
        """Moves KV slots in every full-attention layer. The states stay, as they belong to no slot."""

    def get_cpu_copy(self, indices: Tensor, mamba_indices: Tensor | None = None) -> Any:
        """Takes a snapshot of these KV slots, and of these states. One state may be a tensor of no dimensions."""

    def load_cpu_copy(self, cache_cpu: Any, indices: Tensor, mamba_indices: Tensor | None = None) -> None:
        """Restores the KV rows. It restores the states too, if the snapshot has some and the call names slots."""

    def get_contiguous_buf_infos(self) -> BufferInfos:
        """Describes the full-attention layers' buffers, with one page as the item."""

    def get_state_buf_infos(self) -> BufferInfos:
        """Describes each state tensor that has elements, layer by layer, with one state as the item."""

    def get_kv_size_bytes(self) -> int | tuple[int, int]:
        """Counts the bytes of the full-attention layers, as their pool does."""
