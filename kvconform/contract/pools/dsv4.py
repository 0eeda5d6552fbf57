"""The pools of DeepSeek-V4: packed pages, index keys and compressor states, and the one pool that has them all."""

from typing import Any, Literal, NamedTuple, Protocol, get_args

from torch import Tensor

from kvconform.contract.configs import E4M3_NAMES, Config
from kvconform.contract.pools import BufferInfos, TransferCounter
from kvconform.contract.pools.dsa import IndexPool

SparePageRule = Literal["own_page", "model_page", "model_page_for_keys"]
"""Besides its `size`, a compressed part has room for one page of its own, or for `page_size` slots of the model.

Under `model_page_for_keys`, the index pool has the former and the other parts have the latter.
"""


class PagesConfig(Config, frozen=True, kw_only=True):
    """The config of one part of DeepSeek-V4's pool. `size` counts slots, without the padding page.

    Its layers count from 0, and it may have none.
    """

    size: int
    page_size: int
    layer_num: int
    spare_slots: int | None = None
    """If given, the buffer has whole pages for `size` and this many more slots.

    If not, it has `(size + page_size + 1) // page_size` pages.
    """
    fp8_dtype: str = "float8_e4m3fn"
    """The format of the quantized values: "float8_e4m3fn" or "float8_e4m3fnuz"."""
    debug: bool = False

    def __post_init__(self) -> None:
        self._one_of(E4M3_NAMES, "fp8_dtype")
        if self.spare_slots is not None:
            self._at_least(self.page_size, "spare_slots")
        self._at_least(1, "size", "page_size")
        self._at_least(0, "layer_num")
        if self.page_size.bit_count() != 1 or self.size % self.page_size:
            raise ValueError(f"page size {self.page_size} is not a power of two that divides size {self.size}")


class Dsv4IndexConfig(PagesConfig, frozen=True, kw_only=True):
    """The config of a pool of index keys."""

    component = "pool.dsv4_index"


class Dsv4KvConfig(PagesConfig, frozen=True, kw_only=True):
    """The config of a pool of quantized keys."""

    component = "pool.dsv4_kv"
    scale_floor: float = 1e-4
    """A group's largest magnitude counts as at least this. SGLang's CUDA quantizer has 1e-4, its Triton one 1e-8."""
    fnuz_limit: int | None = None
    """With float8_e4m3fnuz, the magnitude that a scaled group must not exceed: 224 if not given, or 240.

    SGLang's C++ quantizers have 224, and its Triton one 240. With float8_e4m3fn the limit is always 448.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 1e-30 <= self.scale_floor <= 1:
            raise ValueError(f"scale_floor must be from 1e-30 to 1, not {self.scale_floor}")
        if self.fnuz_limit is not None and (self.fnuz_limit not in (224, 240) or self.fp8_dtype != "float8_e4m3fnuz"):
            found = f"{self.fnuz_limit} with {self.fp8_dtype}"
            raise ValueError(f"fnuz_limit must be 224 or 240, with fp8_dtype float8_e4m3fnuz, not {found}")


class HiSparseC4Config(Dsv4KvConfig, frozen=True, kw_only=True):
    """The config of a ratio-4 pool that has rows for device slots only."""

    component = "pool.hisparse_c4"


class Dsv4Config(Config, frozen=True, kw_only=True):
    """The config of DeepSeek-V4's whole pool. Each size counts the slots of one part.

    The index pool has `32 * c128_size` slots.
    """

    component = "pool.dsv4"
    compression_ratios: tuple[int, ...]
    """The ratio of each of this pool's layers, from `start_layer` on: 0, 4 or 128."""
    start_layer: int = 0
    page_size: int = 256
    swa_page_size: int = 256
    swa_size: int
    c4_size: int
    c128_size: int
    c4_state_pool_size: int
    c128_state_pool_size: int
    state_dtype: Literal["float32", "bfloat16"] = "float32"
    speculative: bool = False
    """If set, the state rings have 16 and 256 slots, and not 8 and 128."""
    enable_hisparse: bool = False
    spare_page_rule: SparePageRule | None = None
    scale_floor: float = 1e-4
    fp8_dtype: str = "float8_e4m3fn"
    fnuz_limit: int | None = None
    """This field and the two before it go to the parts, whose configs describe them."""
    debug: bool = False

    def __post_init__(self) -> None:
        if not self.compression_ratios or not {*self.compression_ratios} <= {0, 4, 128}:
            raise ValueError(f"compression_ratios must be one or more of 0, 4 and 128, not {self.compression_ratios}")
        if self.state_dtype not in ("float32", "bfloat16"):
            raise ValueError(f"state_dtype must be float32 or bfloat16, not {self.state_dtype!r}")
        if self.spare_page_rule not in (None, *get_args(SparePageRule)):
            raise ValueError(f"spare_page_rule must be one of {get_args(SparePageRule)}, not {self.spare_page_rule!r}")
        self._at_least(0, "start_layer")
        self._at_least(1, "swa_page_size", "swa_size", "c4_size", "c128_size")
        self._at_least(1, "c4_state_pool_size", "c128_state_pool_size")
        if self.page_size < 128 or self.page_size % 128 or self.page_size % self.swa_page_size:
            raise ValueError(f"page_size {self.page_size} is not a multiple of 128 and of swa_page_size")
        self.parts()

    def options(self) -> tuple[str, ...]:
        return ("spare_page_rule",)

    def parts(self) -> tuple[Dsv4KvConfig, Dsv4KvConfig, Dsv4KvConfig, Dsv4IndexConfig]:
        """Gives the configs of the window pool, the ratio-4 pool, the ratio-128 pool and the index pool."""
        ratios, page = self.compression_ratios, self.page_size
        spare, window_spare = (None, None) if self.spare_page_rule in (None, "own_page") else (page, self.swa_page_size)
        index: dict[str, Any] = {"spare_slots": None} if self.spare_page_rule == "model_page_for_keys" else {}
        keys = {name: getattr(self, name) for name in ("scale_floor", "fp8_dtype", "fnuz_limit", "debug")}
        window: dict[str, Any] = {
            "page_size": self.swa_page_size,
            "layer_num": len(ratios),
            "spare_slots": window_spare,
        }
        c4: dict[str, Any] = {"page_size": page // 4, "layer_num": ratios.count(4), "spare_slots": spare}
        c128: dict[str, Any] = {"page_size": page // 128, "layer_num": ratios.count(128), "spare_slots": spare}
        return (
            Dsv4KvConfig(size=self.swa_size, **window, **keys),
            (HiSparseC4Config if self.enable_hisparse else Dsv4KvConfig)(size=self.c4_size, **c4, **keys),
            Dsv4KvConfig(size=self.c128_size, **c128, **keys),
            Dsv4IndexConfig(size=32 * self.c128_size, **c4 | index, fp8_dtype=self.fp8_dtype, debug=self.debug),
        )


class PackedRows(NamedTuple):
    """A batch of quantized keys. SGLang's class is `NopeFp8RopeBf16Pack`."""

    k_nope_fp8: Tensor
    """The quantized values, as `[tokens, 448]` in the pool's `fp8_dtype`."""
    k_rope_bf16: Tensor
    """The rope values, as bfloat16 `[tokens, 64]`."""
    scale_k_nope_ue8m0: Tensor
    """The scales, as uint8 `[tokens, 7]`. Byte `c` means `2 ** (c - 127)`, and covers 64 values."""


class KvAndScore(NamedTuple):
    kv_score: Tensor
    """Each row has values, then scores. Seen as `[pages, ratio, row]`, it is the compress step's state pool."""


class StatePool(NamedTuple):
    """One layer's compressor states.

    The last row has values 0 and scores minus infinity. The others start undefined.
    """

    ratio: int
    ring_size: int
    kv_score_buffer: KvAndScore


class Dsv4KvPool(Protocol):
    """A pool of quantized keys in pages of `584 * page_size` bytes, rounded up to a multiple of 576.

    Offset `o` has its nope and rope values at byte `576 * o`, and its scales at byte `576 * page_size + 8 * o`. The
    eighth scale byte and the page's tail are never written. Padding rows are skipped.
    """

    size: int
    page_size: int
    layer_num: int

    def get_key_buffer(self, layer_id: int) -> Tensor:
        """Gives a view of one layer, as `[pages, bytes]` in its `fp8_dtype`."""

    def set_key_buffer(self, layer_id: int, loc: Tensor, cache_nope_fp8_rope_bf16_pack: PackedRows) -> None:
        """Stores rows that the caller has quantized."""

    def set_key_buffer_fused(self, layer_id: int, loc: Tensor, cache_k: Tensor) -> None:
        """Quantizes finite rows `[tokens, 512]`, and stores them.

        A group's scale is the smallest power of two that is not below `max(max|x|, scale_floor) / limit`. The limit
        is 448, or with float8_e4m3fnuz the config's `fnuz_limit`.
        """


class Dsv4Pool(IndexPool, Protocol):
    """DeepSeek-V4's whole pool, in which every layer has window rows.

    Ratios 4 and 128 add compressed rows, called *extra* keys, and a state pool. Ratio 4 also adds the index and its
    state pool. Layer ids are the model's. Writes take slots of their own part. Getters wait for the transfer counter.
    """

    swa_kv_pool: Dsv4KvPool
    c4_kv_pool: Dsv4KvPool
    c128_kv_pool: Dsv4KvPool
    c4_indexer_kv_pool: IndexPool

    def register_mapping(self, full_to_swa_index_mapping: Tensor) -> None: ...

    def translate_loc_from_full_to_swa(self, kv_indices: Tensor) -> Tensor: ...

    def register_layer_transfer_counter(self, layer_transfer_counter: TransferCounter | None) -> None: ...

    def get_swa_key_buffer(self, layer_id: int) -> Tensor: ...

    def set_swa_key_buffer(self, layer_id: int, loc: Tensor, cache_nope_fp8_rope_bf16_pack: PackedRows) -> None: ...

    def set_swa_key_buffer_radix_fused(self, layer_id: int, swa_loc: Tensor, cache_k: Tensor) -> None: ...

    def get_extra_key_buffer(self, layer_id: int) -> Tensor: ...

    def set_extra_key_buffer(self, layer_id: int, loc: Tensor, cache_nope_fp8_rope_bf16_pack: PackedRows) -> None: ...

    def set_extra_key_buffer_fused(self, layer_id: int, loc: Tensor, cache_k: Tensor) -> None: ...

    def get_attention_compress_states(self, layer_id: int) -> StatePool: ...

    def get_indexer_compress_states(self, layer_id: int) -> StatePool: ...

    def clear_c128_req_state(self, req_pool_idx: int) -> None:
        """Sets that request's ring to values 0 and scores minus infinity, in every ratio-128 layer."""

    def get_contiguous_buf_infos(self) -> BufferInfos:
        """Describes the buffers of ratio 4, then of the index, then of ratio 128. An item is one page."""

    def get_state_buf_infos(self) -> BufferInfos:
        """Describes the window pool, then the ratio-4 states, then the index states. A state's item is one ring."""

    def get_c128_state_buf_infos(self) -> BufferInfos:
        """Describes the ratio-128 states. An item is 128 rows."""
