"""Frozen records that describe one component each. Their fields are the `config` keys of a trace."""

from functools import cache
from typing import Any, ClassVar, Literal, get_args, get_origin

import msgspec

DtypeName = Literal[
    "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"
]
ALL_DTYPE_NAMES: tuple[DtypeName, ...] = get_args(DtypeName)
FNUZ_NAMES: tuple[DtypeName, ...] = ("float8_e4m3fnuz", "float8_e5m2fnuz")
"""The fp8 formats of AMD's MI300. They have no infinity and no negative zero, and their one NaN is 0x80."""
DTYPE_NAMES = tuple(name for name in ALL_DTYPE_NAMES if name not in FNUZ_NAMES)
"""The dtypes that a backend takes unless it declares others."""
E4M3_NAMES = ("float8_e4m3fn", "float8_e4m3fnuz")
"""The formats that a pool's quantized values may have."""

MergeRule = Literal["tokens", "tokens_per_request", "exact"]
"""How a paged allocator with `need_sort` estimates the pages that a batch needs, and so when it merges its lists."""

FreeRule = Literal["anywhere", "page_start"]
"""Where a freed segment may start: "anywhere" up to SGLang 0.5.19, and only at a "page_start" from 0.5.20 on.

With "page_start", a window allocator also frees each side as a paged pool does. It unmaps at once even in a group, and
frees segments in row order. A page that it takes by its first slot (in a segment, or at page size 1) must have a window
page. DeepSeek-V4's `free_full` then frees device pages too.
"""

GenerationRule = Literal["reset", "kept"]
"""What `clear` does to the generations of the request table's rows."""

RowRule = Literal["back", "front"]
"""From which end of its free list the request table takes rows. Freed rows always go to the back."""

PeerRule = Literal["held", "at_once"]
"""Whether a free group holds the window pages of a `free_swa`. With "page_start" it always does."""


class Config(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The description from which a backend builds one component. `component` names that component."""

    component: ClassVar[str]

    def options(self) -> tuple[str, ...]:
        """Names the fields that a profile sets, as far as they matter to this config.

        A value of None leaves one open.
        """
        return ()

    def parts(self) -> tuple["Config", ...]:
        """Gives the configs of the components inside this one. If there are any, its factory also gets `create=`."""
        return ()

    def _check_options(self) -> None:
        for name, values in literal_fields(type(self)).items():
            if name.endswith("_rule") and (value := getattr(self, name)) not in (None, *values):
                raise ValueError(f"{name} must be one of {values}, not {value!r}")

    def _one_of(self, values: tuple[str, ...], name: str) -> None:
        if getattr(self, name) not in values:
            raise ValueError(f"{name} must be one of {', '.join(values)}, not {getattr(self, name)!r}")

    def _at_least(self, least: int, *names: str) -> None:
        for name in names:
            if getattr(self, name) < least:
                raise ValueError(f"{name} must be at least {least}, not {getattr(self, name)}")


@cache
def literal_fields(config_type: type[Config]) -> dict[str, tuple[Any, ...]]:
    """Gives the values of each field that is a literal, or a literal or None."""
    return {
        field.name: get_args(each)
        for field in msgspec.structs.fields(config_type)
        for each in (field.type, *get_args(field.type))
        if get_origin(each) is Literal
    }


class AllocatorConfig(Config, frozen=True, kw_only=True):
    """The fields that every allocator has. `size` counts slots, without the padding page.

    With `need_sort`, freed pages wait in a list of their own until a merge sorts them in. With `debug`, optimized code
    checks its calls as the reference always does.
    """

    size: int
    page_size: int
    need_sort: bool = False
    debug: bool = False

    def __post_init__(self) -> None:
        _check_page_size(self.page_size)
        self._at_least(self.page_size, "size")


class TokenConfig(AllocatorConfig, frozen=True, kw_only=True):
    """The config of an allocator of single slots."""

    component = "allocator.token"
    page_size: int = 1

    def __post_init__(self) -> None:
        if self.page_size != 1:
            raise ValueError(f"page_size of a token allocator must be 1, not {self.page_size}")
        super().__post_init__()


class ExtendingConfig(AllocatorConfig, frozen=True, kw_only=True):
    """The config of an allocator that has `alloc_extend` and `alloc_decode`."""

    merge_rule: MergeRule | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_options()

    def options(self) -> tuple[str, ...]:
        return ("merge_rule",) if self.need_sort else ()


class SegmentedConfig(ExtendingConfig, frozen=True, kw_only=True):
    """The config of an allocator whose frees of segments changed with SGLang 0.5.20."""

    free_rule: FreeRule | None = None

    def options(self) -> tuple[str, ...]:
        return super().options() + (("free_rule",) if self.page_size > 1 else ())


class PagedConfig(SegmentedConfig, frozen=True, kw_only=True):
    """The config of an allocator of whole pages."""

    component = "allocator.paged"


class SwaConfig(SegmentedConfig, frozen=True, kw_only=True):
    """The config of an allocator with a full pool of `size` slots and a sliding-window pool of `size_swa`."""

    component = "allocator.swa"
    size_swa: int
    peer_rule: PeerRule | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._at_least(self.page_size, "size_swa")

    def options(self) -> tuple[str, ...]:
        names = super().options() if self.page_size > 1 else ("free_rule",)
        return (*names, "peer_rule") if self.component == "allocator.swa" and self.free_rule != "page_start" else names

    def group_holds_peers(self) -> bool:
        """Says whether a free group holds the window pages of a `free_swa`."""
        return self.peer_rule != "at_once" or self.free_rule == "page_start"


class ReqToTokenConfig(Config, frozen=True, kw_only=True):
    """The config of a request table. `size` counts its rows, without the padding row."""

    component = "pool.req_to_token"
    size: int
    max_context_len: int
    generation_rule: GenerationRule | None = None
    row_rule: RowRule | None = None
    debug: bool = False

    def __post_init__(self) -> None:
        self._at_least(1, "size", "max_context_len")
        self._check_options()

    def options(self) -> tuple[str, ...]:
        return ("generation_rule", "row_rule")


class KvPoolConfig(Config, frozen=True, kw_only=True):
    """The fields that every plain KV pool has. `size` counts slots, without the padding page."""

    size: int
    page_size: int
    dtype: DtypeName
    layer_num: int
    start_layer: int = 0
    debug: bool = False

    def __post_init__(self) -> None:
        _check_page_size(self.page_size)
        self._at_least(1, "size", "layer_num")
        self._at_least(0, "start_layer")
        if self.size % self.page_size:
            raise ValueError(f"size {self.size} is not a multiple of page_size {self.page_size}")
        self._one_of(ALL_DTYPE_NAMES, "dtype")


class MhaConfig(KvPoolConfig, frozen=True, kw_only=True):
    """The config of a pool for multi-head attention. Without `v_head_dim`, V has K's `head_dim`."""

    component = "pool.mha"
    head_num: int
    head_dim: int
    v_head_dim: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._at_least(1, "head_num", "head_dim")
        if self.v_head_dim is not None:
            self._at_least(1, "v_head_dim")


class MlaConfig(KvPoolConfig, frozen=True, kw_only=True):
    """The config of a pool for multi-head latent attention, whose rows are a latent part and a rope part."""

    component = "pool.mla"
    kv_lora_rank: int
    qk_rope_head_dim: int

    def __post_init__(self) -> None:
        super().__post_init__()
        self._at_least(1, "kv_lora_rank", "qk_rope_head_dim")


def _check_page_size(page_size: int) -> None:
    if page_size < 1 or page_size.bit_count() != 1:
        raise ValueError(f"page_size must be a power of two, not {page_size}")
