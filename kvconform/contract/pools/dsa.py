"""The pools of DeepSeek sparse attention (DSA): MLA rows, and beside them a quantized *index key* per token."""

from typing import Protocol

from torch import Tensor

from kvconform.contract.configs import E4M3_NAMES, MlaConfig
from kvconform.contract.pools import BufferInfos, MlaPool


class DsaConfig(MlaConfig, frozen=True, kw_only=True):
    """The config of an MLA pool that also has index keys."""

    component = "pool.dsa"
    page_size: int = 64
    packed: bool = False
    """If set, a row is 656 bytes: 512 values in `dtype`, a float32 scale per 128 of them, and 64 bfloat16 values."""
    skip_topk_layers: tuple[bool, ...] = ()
    """If given, it says for each layer whether that reuses another's top-k, and so has no index pages."""
    fp8_dtype: str = "float8_e4m3fn"
    """The format of the index keys: "float8_e4m3fn" or "float8_e4m3fnuz"."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._one_of(E4M3_NAMES, "fp8_dtype")
        if self.packed and (self.dtype not in E4M3_NAMES or (self.kv_lora_rank, self.qk_rope_head_dim) != (512, 64)):
            raise ValueError(
                "packed rows need dtype float8_e4m3fn or float8_e4m3fnuz, kv_lora_rank 512 and qk_rope_head_dim 64"
            )
        if len(self.skip_topk_layers) not in (0, self.layer_num):
            raise ValueError(f"skip_topk_layers has {len(self.skip_topk_layers)} entries, not {self.layer_num}")


class HiSparseDsaConfig(DsaConfig, frozen=True, kw_only=True):
    """The config of a DSA pool with rows for `size` device slots.

    Its index buffer is addressed by logical slots, and has `host_to_device_ratio` times as many.
    """

    component = "pool.hisparse_dsa"
    host_to_device_ratio: int = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        self._at_least(1, "host_to_device_ratio")


class IndexPool(Protocol):
    """A pool of index keys that the caller has quantized.

    A page holds `page_size` keys of 128 bytes in the config's `fp8_dtype`, then `page_size` float32 scales.
    """

    def get_index_k_with_scale_buffer(self, layer_id: int) -> Tensor:
        """Gives a view of one layer, as uint8 `[pages, 132 * page_size]`."""

    def set_index_k_scale_buffer(self, layer_id: int, loc: Tensor, index_k: Tensor, index_k_scale: Tensor) -> None:
        """Stores keys `[tokens, 128]` with scales `[tokens]` or `[tokens, 1]`. Padding rows are skipped."""

    def get_index_k_scale_buffer(
        self, layer_id: int, seq_len_tensor: Tensor, page_indices: Tensor, seq_len_sum: int, max_seq_len: int
    ) -> tuple[Tensor, Tensor]:
        """Gives the bytes of each request's keys and scales, request after request: `[sum, 128]` and `[sum, 4]`.

        Row `b` of `page_indices` has the pages of request `b`. Entries past its length are not read.
        """


class DsaPool(MlaPool, IndexPool, Protocol):
    """An MLA pool with an index key for each token, which a move carries along.

    A CPU copy carries whole index pages, so its slots must be a row from its start. A packed pool is written by
    `set_mla_kv_buffer` alone, with finite values, and read through its buffers.
    """

    def get_index_k_continuous(self, layer_id: int, seq_len: int, page_indices: Tensor) -> Tensor:
        """Gives the bytes of one request's index keys, in token order."""

    def get_index_k_scale_continuous(self, layer_id: int, seq_len: int, page_indices: Tensor) -> Tensor:
        """Gives the bytes of one request's index scales, in token order."""

    def get_state_buf_infos(self) -> BufferInfos:
        """Describes each layer's index buffer."""


class HiSparsePool(Protocol):
    """A device pool that takes its allocator's compressed indices for writes. It has no CPU copies."""

    full_to_hisparse_device_index_mapping: Tensor | None

    def register_mapping(self, full_to_hisparse_device_index_mapping: Tensor) -> None:
        """Keeps the allocator's own tensor, and so sees later changes. 0 is unmapped. The last element is -1."""

    def translate_loc_from_full_to_compressed(self, full_indices: Tensor) -> Tensor:
        """Gives the compressed indices of these slots, which for DSA are the slots themselves.

        The C4 pool keeps the slots with `s % 4 == 3`, as `s // 4`, and so waits for the device.
        """

    def translate_loc_to_hisparse_device(self, compressed_indices: Tensor) -> Tensor:
        """Gives each compressed index's device slot: as int64 for DSA, and as int32 for the C4 pool."""

    def _translate_loc_to_hisparse_device(self, compressed_indices: Tensor) -> Tensor:
        """Gives each compressed index's device slot, always as int64."""

    def translate_loc_from_full_to_hisparse_device(self, full_indices: Tensor) -> Tensor:
        """Compresses the slots, and gives their device slots as int64."""


class HiSparseDsaPool(DsaPool, HiSparsePool, Protocol):
    """A DSA pool whose row writes and `get_mla_kv_buffer` translate their slots. No other call does."""

    def transfer_values_on_device(self, dst_indices: Tensor, src_indices: Tensor) -> None:
        """Moves rows between device slots, and leaves the index keys where they are."""
