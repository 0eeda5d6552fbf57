"""The request table of a Mamba model, which also hands out state slots and holds the states."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Protocol, get_args

from torch import Tensor

from kvconform.contract.allocators.mamba import MambaAllocator
from kvconform.contract.configs import ReqToTokenConfig
from kvconform.contract.pools import ReqToTokenPool, RequestKv, TransferCounter

StateDtypeName = Literal["float32", "float16", "bfloat16"]

TrackRule = Literal["by_request", "one_call"]
"""How a batch takes Mamba slots: each request's state and tracking slots in turn, or all in one call, states first.

With "one_call" the batch takes its rows before that. If it finds no slots it gives them back, with a new generation.
"""


class HybridReqToTokenConfig(ReqToTokenConfig, frozen=True, kw_only=True):
    """The config of a Mamba model's request table. `mamba_size` counts state slots, without the padding slot.

    Each shape is that of one slot in one layer.
    """

    component = "pool.hybrid_req_to_token"
    mamba_size: int
    mamba_layer_ids: tuple[int, ...] = (0,)
    start_layer: int = 0
    conv_shapes: tuple[tuple[int, ...], ...] = ((1,),)
    conv_dtype: StateDtypeName = "bfloat16"
    temporal_shape: tuple[int, ...] = (1,)
    """This shape holds a 0 if the model has no temporal state."""
    temporal_dtype: StateDtypeName = "float32"
    enable_mamba_extra_buffer: bool = False
    """If set, each request also gets *tracking* slots, which hold copies of its state."""
    enable_mamba_extra_buffer_lazy: bool = False
    """If set, a request starts with only the first of its tracking slots."""
    enable_overlap_schedule: bool = True
    """If set, a request has two places for tracking slots, and not one."""
    track_rule: TrackRule | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._at_least(1, "mamba_size")
        self._at_least(0, "start_layer")
        layers = self.mamba_layer_ids
        if not layers or len(set(layers)) < len(layers) or min(layers) < self.start_layer:
            raise ValueError(f"mamba_layer_ids must be one or more distinct ids from start_layer on, not {layers}")
        for shape in (*self.conv_shapes, self.temporal_shape):
            if not 1 <= len(shape) <= 6 or min(shape) < 0:
                raise ValueError(f"a state's shape must have 1 to 6 sizes, none negative, not {shape}")
        for dtype in (self.conv_dtype, self.temporal_dtype):
            if dtype not in get_args(StateDtypeName):
                raise ValueError(f"a state's dtype must be one of {get_args(StateDtypeName)}, not {dtype!r}")
        if self.enable_mamba_extra_buffer_lazy and not self.enable_mamba_extra_buffer:
            raise ValueError("enable_mamba_extra_buffer_lazy needs enable_mamba_extra_buffer")

    def options(self) -> tuple[str, ...]:
        return (*super().options(), "track_rule")


class MambaState(NamedTuple):
    """The state tensors. Each is `[layers, slots, ...]`, or `[slots, ...]` where it is of one layer."""

    conv: list[Tensor]
    temporal: Tensor


class MambaPool(Protocol):
    """The states of slots 0 to `size`. Slot 0 is padding: it may be read, but is no call's target."""

    size: int
    mamba_cache: MambaState

    def clear_slots(self, indices: Tensor) -> None:
        """Zeroes these states in every layer."""

    def copy_from(self, src_indices: Tensor, dst_indices: Tensor) -> None:
        """Copies states in every layer. No slot is both a source and a target, and no target repeats."""

    def get_cpu_copy(self, indices: Tensor) -> Any:
        """Takes a snapshot of these states. Each pool chooses the snapshot's form."""

    def load_cpu_copy(self, mamba_cache_cpu: Any, indices: Tensor) -> None:
        """Writes state `i` of a snapshot to `indices[i]`."""


class MambaRequestKv(RequestKv, Protocol):
    """The part of a request that names its row, its state slot and its tracking slots."""

    mamba_pool_idx: Tensor | None
    """The state slot, as an int64 tensor of no dimensions."""
    mamba_needs_clear: bool
    """A new slot sets this flag, as it still holds its last owner's state.

    The caller zeroes it, and unsets the flag.
    """
    mamba_ping_pong_track_buffer: Tensor | None
    """The tracking slots. -1 is an unused place."""
    mamba_next_track_idx: int | None
    mamba_last_track_idx: int | None
    """The place with the latest tracked state."""


class MambaRequest(Protocol):
    @property
    def kv(self) -> MambaRequestKv: ...


class HybridReqToTokenPool(ReqToTokenPool, Protocol):
    """A request table that also gives each request a state slot, and tracking slots if they are on.

    `free` gives back the row alone. `clear` also resets the allocator and both maps, and leaves the states.
    """

    mamba_allocator: MambaAllocator
    mamba_pool: MambaPool
    req_index_to_mamba_index_mapping: Tensor
    """Each row's state slot, as int32 `[size + 1]`. Only `alloc` and `clear` write it."""
    req_index_to_mamba_ping_pong_track_buffer_mapping: Tensor
    """Each row's tracking slots, as int64 `[size + 1, places]`. It exists only with the extra buffer."""

    def alloc(self, reqs: Sequence[Any]) -> list[int] | None:
        """Gives each MambaRequest what it lacks: a row, then a state slot, then tracking slots.

        If anything runs short, it returns None and changes nothing.
        """

    def free_mamba_cache(self, req: MambaRequest, mamba_ping_pong_track_buffer_to_keep: int | None = None) -> None:
        """Frees the state slot, then the tracking slots. The one at the place to keep passes to the caller."""

    def get_mamba_indices(self, req_indices: Tensor) -> Tensor:
        """Gives the state slot of each row."""

    def translate_mamba_indices(self, mamba_indices: Tensor) -> Tensor:
        """Says where these slots lie in the pool, which is at the slots themselves."""

    def set_mamba_ping_pong_slot(self, req: MambaRequest, idx: int, value: int | Tensor) -> None:
        """Puts a slot of the caller's, or -1, at a tracking place. What was there passes to the caller."""

    def donate_mamba_ping_pong_slot(self, req: MambaRequest, new_slot: Tensor) -> Tensor:
        """Swaps the slot of the latest tracked state for `new_slot`. Both have one element."""

    def mamba2_layer_cache(self, layer_id: int) -> MambaState:
        """Waits for the transfer counter, and gives views of one layer's states."""

    def register_layer_transfer_counter(self, layer_transfer_counter: TransferCounter | None) -> None: ...
