"""The block-scaled pools, which keep 8-bit or 4-bit values and one scale byte for each block of neighbouring values."""

from collections.abc import Sequence
from typing import Literal, Protocol, get_args

import torch
from torch import Tensor

from kvconform.contract.configs import MhaConfig, MlaConfig
from kvconform.contract.pools import BufferInfos, Layer, Scale, TransferCounter

KvFormat = Literal["mxfp8", "fp4_mx_block16", "fp4_e4m3_block16", "nvfp4", "nvfp4_native"]
"""The values of SGLang's `--kv-cache-dtype`. "nvfp4_native" is "nvfp4" with its scales in the order of SM100."""
KV_FORMATS: tuple[KvFormat, ...] = get_args(KvFormat)

RowDtype = Literal["bfloat16", "float16"]


class ScaledMhaConfig(MhaConfig, frozen=True, kw_only=True):
    """The config of a block-scaled pool for multi-head attention. `dtype` is that of the rows that a model writes."""

    component = "pool.scaled_mha"
    kv_format: KvFormat
    dtype: RowDtype = "bfloat16"

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_format(self, KV_FORMATS, "head_dim", "v_head_dim")
        dims = {self.head_dim, self.v_head_dim or self.head_dim}
        if self.kv_format == "mxfp8" and self.page_size == 128 and dims != {128}:
            raise ValueError("mxfp8 interleaves its scales at page_size 128, which needs heads of 128 values")
        if self.kv_format == "nvfp4_native" and (self.page_size % 4 or any(dim % 64 for dim in dims)):
            raise ValueError("nvfp4_native needs a page_size that is a multiple of 4, and heads of a multiple of 64")


class ScaledMlaConfig(MlaConfig, frozen=True, kw_only=True):
    """The config of a block-scaled pool for latent attention. `dtype` is that of the rows that a model writes."""

    component = "pool.scaled_mla"
    kv_format: Literal["fp4_mx_block16"] = "fp4_mx_block16"
    dtype: RowDtype = "bfloat16"

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_format(self, ["fp4_mx_block16"], "kv_lora_rank", "qk_rope_head_dim")


ScaledConfig = ScaledMhaConfig | ScaledMlaConfig


def _check_format(config: ScaledConfig, formats: Sequence[str], *widths: str) -> None:
    for name, known in (("kv_format", formats), ("dtype", get_args(RowDtype))):
        if getattr(config, name) not in known:
            raise ValueError(f"{name} must be one of {', '.join(known)}, not {getattr(config, name)!r}")
    block = 32 if config.kv_format == "mxfp8" else 16
    for name in widths:
        if (width := getattr(config, name)) and width % block:
            raise ValueError(f"{name} {width} is not a multiple of {block}, the block of {config.kv_format}")


class ScaledPool(Protocol):
    """A pool in which each slot has value bytes and scale bytes. Every move and every copy carries both.

    Slots, layers and padding are those of any KV pool. Each `*_buffer` attribute has one contiguous tensor of one-byte
    elements for each layer, in any shape. A new pool holds zeros in all of them.
    """

    size: int
    page_size: int
    layer_num: int
    start_layer: int
    end_layer: int

    def get_key_buffer(self, layer_id: int) -> Tensor:
        """Gives one layer's keys, after a wait for the transfer counter.

        For mxfp8 and nvfp4 they are a view of the value bytes. For other formats they are a new bfloat16 tensor.
        """

    def get_value_buffer(self, layer_id: int) -> Tensor:
        """Gives one layer's values, in the form of its keys."""

    def get_kv_buffer(self, layer_id: int) -> tuple[Tensor, Tensor]:
        """Gives one layer's keys and values."""

    def register_layer_transfer_counter(self, layer_transfer_counter: TransferCounter | None) -> None:
        """Sets the counter on which the getters of keys and values wait."""

    def move_kv_cache(self, tgt_loc: Tensor, src_loc: Tensor) -> None:
        """Copies the values and scales of whole slots in every layer. All reads come before all writes."""

    def get_cpu_copy(self, indices: Tensor) -> object:
        """Takes a snapshot of the values and scales of these slots in every layer, in a form of the pool's choice."""

    def load_cpu_copy(self, kv_cache_cpu: object, indices: Tensor) -> None:
        """Writes row `i` of a snapshot to `indices[i]`."""

    def get_contiguous_buf_infos(self) -> BufferInfos:
        """Describes each layer's value buffers, K before V, with one page as the item."""

    def get_kv_scale_buf_infos(self) -> BufferInfos:
        """Describes each layer's scale buffers in the same way."""

    def get_kv_size_bytes(self) -> int | tuple[int, int]:
        """Counts the bytes of values and scales. An MHA pool gives those of K and of V apart."""


class ScaledMhaPool(ScaledPool, Protocol):
    """A block-scaled pool with a row of keys and a row of values for each token."""

    k_buffer: Sequence[Tensor]
    v_buffer: Sequence[Tensor]
    k_scale_buffer: Sequence[Tensor]
    v_scale_buffer: Sequence[Tensor]

    def set_kv_buffer(
        self,
        layer: Layer,
        loc: Tensor,
        cache_k: Tensor,
        cache_v: Tensor,
        k_scale: Scale = None,
        v_scale: Scale = None,
        layer_id_override: int | None = None,
    ) -> None:
        """Quantizes and stores rows of the config's dtype. What the scales mean depends on the format.

        With scales, mxfp8 takes rows that are quantized already: e4m3fn values, and e8m0fnu scales of the shape
        `[tokens, heads, blocks]`. For nvfp4 each is the layer's global scale. The other formats ignore them.
        """

    def get_kv_scale_buffer(self, layer_id: int) -> tuple[Tensor, Tensor]:
        """Gives views of one layer's K scales and V scales, as they lie in memory."""


class ScaledMlaPool(ScaledPool, Protocol):
    """A block-scaled pool with one row per token. The key is the whole row, and the value is its latent part."""

    kv_buffer: Sequence[Tensor]
    kv_scale_buffer: Sequence[Tensor]

    def set_kv_buffer(self, layer: Layer, loc: Tensor, cache_k: Tensor, cache_v: Tensor | None) -> None:
        """Quantizes and stores `cache_k` as whole rows, and ignores `cache_v`."""

    def set_mla_kv_buffer(self, layer: Layer, loc: Tensor, cache_k_nope: Tensor, cache_k_rope: Tensor) -> None:
        """Quantizes and stores rows from their two parts."""

    def get_mla_kv_buffer(
        self, layer: Layer, loc: Tensor, dst_dtype: torch.dtype | None = None
    ) -> tuple[Tensor, Tensor]:
        """Gives both parts of these rows as bfloat16, or cast from that to `dst_dtype`."""
