"""The pools of DeepSeek sparse attention (DSA): MLA rows, and beside them a quantized *index key* per token."""

from typing import Protocol

from torch import Tensor

from kvconform.contract.configs import MlaConfig
from kvconform.contract.pools import BufferInfos, MlaPool


class DsaConfig(MlaConfig, frozen=True, kw_only=True):
    component = "pool.dsa"
    page_size: int = 64
    packed: bool = False
    """A row is 656 bytes: 512 e4m3fn values, a float32 scale for each 128 of them, and 64 bfloat16 rope values."""
    skip_topk_layers: tuple[bool, ...] = ()
    """If given, one for each layer. A layer that reuses another's top-k has no index pages."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.packed and (self.dtype, self.kv_lora_rank, self.qk_rope_head_dim) != ("float8_e4m3fn", 512, 64):
            raise ValueError("packed rows need dtype float8_e4m3fn, kv_lora_rank 512 and qk_rope_head_dim 64")
        if len(self.skip_topk_layers) not in (0, self.layer_num):
            raise ValueError(f"skip_topk_layers has {len(self.skip_topk_layers)} entries, not {self.layer_num}")


class HiSparseDsaConfig(DsaConfig, frozen=True, kw_only=True):
    """`size` counts device slots. The index buffer has `host_to_device_ratio` times as many, all logical."""

    component = "pool.hisparse_dsa"
    host_to_device_ratio: int = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        self._at_least(1, "host_to_device_ratio")


class IndexPool(Protocol):
    """A page holds `page_size` keys of 128 e4m3fn bytes, then `page_size` float32 scales. The caller quantizes."""

    def get_index_k_with_scale_buffer(self, layer_id: int) -> Tensor:
        """A view of one layer: uint8 `[pages, 132 * page_size]`."""

    def set_index_k_scale_buffer(self, layer_id: int, loc: Tensor, index_k: Tensor, index_k_scale: Tensor) -> None:
        """Keys are `[tokens, 128]`, and scales `[tokens]` or `[tokens, 1]`. Slot 0 is padding."""

    def get_index_k_scale_buffer(
        self, layer_id: int, seq_len_tensor: Tensor, page_indices: Tensor, seq_len_sum: int, max_seq_len: int
    ) -> tuple[Tensor, Tensor]:
        """The bytes of each request's keys and scales, request after request: `[sum, 128]` and `[sum, 4]`.

        Row `b` of `page_indices` has the pages of request `b`. Entries past its length are not read.
        """


class DsaPool(MlaPool, IndexPool, Protocol):
    """A move carries index keys along. A CPU copy carries whole index pages, so it takes a row from its start.

    A packed pool is written by `set_mla_kv_buffer` alone, with finite values, and read through its buffers.
    """

    def get_index_k_continuous(self, layer_id: int, seq_len: int, page_indices: Tensor) -> Tensor:
        """The keys of one request."""

    def get_index_k_scale_continuous(self, layer_id: int, seq_len: int, page_indices: Tensor) -> Tensor: ...

    def get_state_buf_infos(self) -> BufferInfos:
        """Of each layer's index buffer."""


class HiSparsePool(Protocol):
    """A device pool that takes its allocator's compressed indices for writes. It has no CPU copies."""

    full_to_hisparse_device_index_mapping: Tensor | None

    def register_mapping(self, full_to_hisparse_device_index_mapping: Tensor) -> None:
        """Keeps the allocator's own tensor, and so sees later changes. 0 is unmapped. The last element is -1."""

    def translate_loc_from_full_to_compressed(self, full_indices: Tensor) -> Tensor:
        """DSA gives its input. C4 keeps slots with `s % 4 == 3`, as `s // 4`, and so waits for the device."""

    def translate_loc_to_hisparse_device(self, compressed_indices: Tensor) -> Tensor:
        """Reads the mapping: as int64 for DSA, and as int32 for C4."""

    def _translate_loc_to_hisparse_device(self, compressed_indices: Tensor) -> Tensor:
        """Reads the mapping, as int64."""

    def translate_loc_from_full_to_hisparse_device(self, full_indices: Tensor) -> Tensor:
        """Compresses, then reads the mapping as int64."""


class HiSparseDsaPool(DsaPool, HiSparsePool, Protocol):
    """Row writes and `get_mla_kv_buffer` translate. No other call does."""

    def transfer_values_on_device(self, dst_indices: Tensor, src_indices: Tensor) -> None:
        """Moves rows between device slots, and leaves the index keys where they are."""
