"""HiSparse: rows have *logical* slots, and only part of each row also has *device* slots."""

from typing import Protocol

from torch import Tensor

from kvconform.contract.allocators import ExtendingAllocator, SwaAllocator
from kvconform.contract.configs import SegmentedConfig, SwaConfig


class HiSparseConfig(SegmentedConfig, frozen=True, kw_only=True):
    """`size` is the device pool's. The logical pool is `host_to_device_ratio` times as large."""

    component = "allocator.hisparse"
    host_to_device_ratio: int = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        self._at_least(1, "host_to_device_ratio")


class HiSparseDsv4Config(SwaConfig, frozen=True, kw_only=True):
    """The logical side is an `allocator.swa`. The device pool has one slot for each four tokens."""

    component = "allocator.hisparse_dsv4"
    size_hisparse: int

    def __post_init__(self) -> None:
        super().__post_init__()
        self._at_least(4, "page_size")
        self._at_least(self.page_size // 4, "size_hisparse")


class Sized(Protocol):
    def available_size(self) -> int: ...


class HiSparseAllocator(ExtendingAllocator, Protocol):
    """Slot `s` has the *compressed* index `s // compress_ratio` if it is the last slot with that quotient.

    `alloc` and `alloc_extend` take from both pools and map the new slots. `alloc_decode` maps nothing. `free` also
    frees the device pages that its slots map to, and must be given every mapped slot of its pages. At ratio 1, free
    groups have no effect.
    """

    compress_ratio: int
    logical_attn_allocator: Sized
    hisparse_attn_allocator: Sized
    """The device pool."""
    full_to_hisparse_device_index_mapping: Tensor
    """int64, by compressed index. 0 means no device slot, and key -1 reads -1. Always the same tensor."""

    def alloc_logical_only(
        self,
        prefix_lens: Tensor,
        prefix_lens_cpu: Tensor,
        seq_lens: Tensor,
        seq_lens_cpu: Tensor,
        last_loc: Tensor,
        extend_num_tokens: int,
    ) -> Tensor | None:
        """An extend of the logical side alone."""

    def alloc_device_buffer(self, allocated_indices: Tensor, need_size: int) -> Tensor:
        """Unmaps a row's compressed indices, and makes a buffer of `need_size` slots from their device slots.

        It frees the pages that are left over, or fills the last page and takes more. Lack of room is an illegal
        call, with `debug` on or off. The caller returns the buffer through `free_hisparse_indices`.
        """

    def free_hisparse_indices(self, buffer_indices: Tensor) -> None:
        """Frees the pages of the device slots above 0, and leaves the mapping alone."""

    def free_hisparse(self, free_indices: Tensor) -> None:
        """Frees the device pages of these logical slots, and zeroes exactly their entries."""

    def get_last_loc_compressed(self, last_locs: Tensor) -> Tensor:
        """The last compressed index at or before each slot, in the dtype given. -1 stays -1."""

    def get_last_loc_hisparse_device(self, last_locs: Tensor) -> Tensor:
        """The mapping at those indices."""


class HiSparseDsv4Allocator(HiSparseAllocator, SwaAllocator, Protocol):
    """Ratio 4, over a window allocator. `alloc` is illegal. A group holds `free` and `free_full` only.

    In a device buffer, the newest token's slot opens the last page, if the row reaches that far.
    """

    hisparse_page_size: int

    def free_compressed(self, compressed_indices: Tensor) -> None:
        """As `free_hisparse`, by compressed index."""
