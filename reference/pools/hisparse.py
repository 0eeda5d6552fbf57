"""pool.hisparse_dsa and pool.hisparse_c4: device pools that hold the rows of mapped slots only."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from kvconform.contract.pools import Layer
from kvconform.contract.pools.dsa import HiSparseDsaConfig
from kvconform.contract.pools.dsv4 import PackedRows
from kvconform.reference.indices import as_list
from kvconform.reference.pools import preconditions
from kvconform.reference.pools.dsa import DsaPool
from kvconform.reference.pools.pages import Dsv4KvPool
from kvconform.reference.pools.slots import look_up


class _HiSparsePool:
    """The part that both HiSparse pools share: the mapping from compressed indices to device slots."""

    full_to_hisparse_device_index_mapping: Tensor | None = None

    def register_mapping(self, full_to_hisparse_device_index_mapping: Tensor) -> None:
        """Keeps the allocator's own tensor, so that later changes to it show here. Rules: pool.translate."""
        self.full_to_hisparse_device_index_mapping = full_to_hisparse_device_index_mapping

    def translate_loc_from_full_to_compressed(self, full_indices: Tensor) -> Tensor:
        """Gives its input, as each slot is its own compressed index. Rules: hisparse-pool.compress."""
        return full_indices

    def _translate_loc_to_hisparse_device(self, compressed_indices: Tensor) -> Tensor:
        """Gives each compressed index's device slot, always as int64. Rules: pool.translate."""
        return look_up(self.full_to_hisparse_device_index_mapping, compressed_indices)

    def translate_loc_to_hisparse_device(self, compressed_indices: Tensor) -> Tensor:
        """Gives each compressed index's device slot. Rules: pool.translate."""
        return self._translate_loc_to_hisparse_device(compressed_indices)

    def translate_loc_from_full_to_hisparse_device(self, full_indices: Tensor) -> Tensor:
        """Compresses the slots, and gives their device slots. Rules: hisparse-pool.compress, pool.translate."""
        return self._translate_loc_to_hisparse_device(self.translate_loc_from_full_to_compressed(full_indices))

    def get_cpu_copy(self, indices: Tensor) -> NoReturn:
        """Every call is illegal, as the device has only some of a request's rows. Rules: call.illegal-refused."""
        preconditions.hisparse_cpu_copy()

    def load_cpu_copy(self, kv_cache_cpu: Any, indices: Tensor) -> NoReturn:
        """Every call is illegal, as this pool makes no CPU copies. Rules: call.illegal-refused."""
        preconditions.hisparse_cpu_copy()


class HiSparseDsaPool(_HiSparsePool, DsaPool):
    """A DSA pool with rows for device slots only, and with an index key for every logical slot."""

    def __init__(self, config: HiSparseDsaConfig) -> None:
        super().__init__(config, index_ratio=config.host_to_device_ratio)

    def set_kv_buffer(
        self, layer: Layer, loc: Tensor, cache_k: Tensor, cache_v: Tensor | None, layer_id_override: int | None = None
    ) -> None:
        """Stores whole rows in the device slots of these logical slots. Rules: pool.translate, dsa-pool.row."""
        super().set_kv_buffer(layer, self.translate_loc_to_hisparse_device(loc), cache_k, cache_v, layer_id_override)

    def set_mla_kv_buffer(self, layer: Layer, loc: Tensor, cache_k_nope: Tensor, cache_k_rope: Tensor) -> None:
        """Stores both parts in the device slots of these logical slots. Rules: pool.translate, dsa-pool.row."""
        super().set_mla_kv_buffer(layer, self.translate_loc_to_hisparse_device(loc), cache_k_nope, cache_k_rope)

    def get_mla_kv_buffer(
        self, layer: Layer, loc: Tensor, dst_dtype: torch.dtype | None = None
    ) -> tuple[Tensor, Tensor]:
        """Copies both parts from the device slots of these logical slots. Rules: pool.translate, pool.read."""
        return super().get_mla_kv_buffer(layer, self.translate_loc_to_hisparse_device(loc), dst_dtype)

    def transfer_values_on_device(self, dst_indices: Tensor, src_indices: Tensor) -> None:
        """Moves rows between device slots, and leaves the index keys alone. Rules: dsa-pool.transfer."""
        self._move_rows(dst_indices, src_indices)


class HiSparseC4Pool(_HiSparsePool, Dsv4KvPool):
    """DeepSeek-V4's ratio-4 pool, with rows for device slots only."""

    compress_ratio = 4

    def translate_loc_from_full_to_compressed(self, full_indices: Tensor) -> Tensor:
        """Keeps the last slot of each four, as `slot // 4`. -1 is such a slot, and stays -1.

        Rules: hisparse-pool.compress.
        """
        compressed = [slot // 4 for slot in as_list(full_indices.flatten()) if slot % 4 == 3]
        return torch.tensor(compressed, dtype=full_indices.dtype)

    def translate_loc_to_hisparse_device(self, compressed_indices: Tensor) -> Tensor:
        """Gives each compressed index's device slot, as int32. Rules: pool.translate."""
        return self._translate_loc_to_hisparse_device(compressed_indices).to(torch.int32)

    def set_key_buffer(self, layer_id: int, loc: Tensor, cache_nope_fp8_rope_bf16_pack: PackedRows) -> None:
        """Stores quantized rows in the device slots of these compressed indices. The fused write calls this too.

        Rules: pool.translate, dsv4-pool.page.
        """
        super().set_key_buffer(layer_id, self.translate_loc_to_hisparse_device(loc), cache_nope_fp8_rope_bf16_pack)


CLASSES = {"pool.hisparse_dsa": HiSparseDsaPool, "pool.hisparse_c4": HiSparseC4Pool}
