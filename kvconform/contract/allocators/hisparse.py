"""HiSparse: rows have *logical* slots, and only part of each row also has *device* slots."""

from typing import Protocol

from torch import Tensor

from kvconform.contract.allocators import ExtendingAllocator, SwaAllocator
from kvconform.contract.configs import SegmentedConfig, SwaConfig
from kvconform.contract.pools.dsa import HiSparseDsaConfig
from kvconform.contract.pools.dsv4 import Dsv4Config


class HiSparseConfig(SegmentedConfig, frozen=True, kw_only=True):
    """The config of DSA's HiSparse allocator, whose device pool has `size` slots.

    The logical pool is `host_to_device_ratio` times as large.
    """

    component = "allocator.hisparse"
    host_to_device_ratio: int = 2
    kv_pool: HiSparseDsaConfig | None = None
    """If given, a case builds this pool too, and passes it to the factory as `kvcache=`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._at_least(1, "host_to_device_ratio")
        names = ("size", "page_size", "host_to_device_ratio")
        if self.kv_pool and any(getattr(self.kv_pool, name) != getattr(self, name) for name in names):
            raise ValueError("kv_pool must have the allocator's size, page_size and host_to_device_ratio")


class HiSparseDsv4Config(SwaConfig, frozen=True, kw_only=True):
    """The config of DeepSeek-V4's HiSparse allocator, whose logical side is an `allocator.swa`.

    The device pool has `size_hisparse` slots, each of which serves four tokens.
    """

    component = "allocator.hisparse_dsv4"
    size_hisparse: int
    kv_pool: Dsv4Config | None = None
    """If given, a case builds this pool too, and passes it to the factory as `kvcache=`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._at_least(4, "page_size")
        self._at_least(self.page_size // 4, "size_hisparse")
        if pool := self.kv_pool:
            sizes = (128 * pool.c128_size, pool.swa_size, pool.c4_size, pool.page_size)
            if not pool.enable_hisparse or sizes != (self.size, self.size_swa, self.size_hisparse, self.page_size):
                raise ValueError("kv_pool must have enable_hisparse, and the allocator's page_size and three sizes")


class Sized(Protocol):
    """One side of a HiSparse allocator, of which callers only ask the number of free slots."""

    def available_size(self) -> int: ...


class HiSparseAllocator(ExtendingAllocator, Protocol):
    """An allocator of logical slots and of device slots, with a mapping from the first to the second.

    Slot `s` has the *compressed* index `s // compress_ratio` if it is the last slot with that quotient.

    `alloc` and `alloc_extend` take from both pools and map the new slots. `alloc_decode` maps nothing. `free` also
    frees the device pages that its slots map to, and must be given every mapped slot of its pages. At ratio 1, free
    groups have no effect.

    Given a pool as `kvcache`, it registers its own mapping tensors there, so the pool sees every later change.
    """

    compress_ratio: int
    logical_attn_allocator: Sized
    hisparse_attn_allocator: Sized
    """The allocator of the device slots."""
    full_to_hisparse_device_index_mapping: Tensor
    """Each compressed index's device slot as int64, 0 for none, and -1 at key -1. It is always the same tensor."""

    def alloc_logical_only(
        self,
        prefix_lens: Tensor,
        prefix_lens_cpu: Tensor,
        seq_lens: Tensor,
        seq_lens_cpu: Tensor,
        last_loc: Tensor,
        extend_num_tokens: int,
    ) -> Tensor | None:
        """Grows each row on the logical side alone, and maps nothing."""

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
        """Gives the last compressed index at or before each slot, in the input's dtype. -1 stays -1."""

    def get_last_loc_hisparse_device(self, last_locs: Tensor) -> Tensor:
        """Gives the device slot of the last compressed index at or before each slot."""


class HiSparseDsv4Allocator(HiSparseAllocator, SwaAllocator, Protocol):
    """A HiSparse allocator of ratio 4 over a window allocator. It has no legal `alloc`.

    A free group holds `free` and `free_full` only. In a device buffer, the newest token's slot opens the last page, if
    the row reaches that far.
    """

    hisparse_page_size: int

    def free_compressed(self, compressed_indices: Tensor) -> None:
        """Frees the device pages of these compressed indices, and zeroes exactly their entries."""
