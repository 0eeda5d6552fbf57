"""pool.hisparse_dsa and pool.hisparse_c4: device pools that hold the rows of mapped slots only."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from kvconform.contract import IllegalCallError
from kvconform.contract.pools import Layer
from kvconform.contract.pools.dsa import HiSparseDsaConfig
from kvconform.contract.pools.dsv4 import PackedRows
from kvconform.reference.indices import as_list
from kvconform.reference.pools.dsa import DsaPool
from kvconform.reference.pools.pages import Dsv4KvPool
from kvconform.reference.pools.slots import look_up


class _Mapped:
    full_to_hisparse_device_index_mapping: Tensor | None = None

    def register_mapping(self, full_to_hisparse_device_index_mapping: Tensor) -> None:
        self.full_to_hisparse_device_index_mapping = full_to_hisparse_device_index_mapping

    def translate_loc_from_full_to_compressed(self, full_indices: Tensor) -> Tensor:
        return full_indices

    def _translate_loc_to_hisparse_device(self, compressed_indices: Tensor) -> Tensor:
        return look_up(self.full_to_hisparse_device_index_mapping, compressed_indices)

    def translate_loc_to_hisparse_device(self, compressed_indices: Tensor) -> Tensor:
        return self._translate_loc_to_hisparse_device(compressed_indices)

    def translate_loc_from_full_to_hisparse_device(self, full_indices: Tensor) -> Tensor:
        return self._translate_loc_to_hisparse_device(self.translate_loc_from_full_to_compressed(full_indices))

    def get_cpu_copy(self, indices: Tensor) -> NoReturn:
        raise IllegalCallError("a HiSparse device pool has no CPU copies")

    def load_cpu_copy(self, kv_cache_cpu: Any, indices: Tensor) -> NoReturn:
        raise IllegalCallError("a HiSparse device pool has no CPU copies")


class HiSparseDsaPool(_Mapped, DsaPool):
    def __init__(self, config: HiSparseDsaConfig) -> None:
        super().__init__(config, index_ratio=config.host_to_device_ratio)

    def set_kv_buffer(
        self, layer: Layer, loc: Tensor, cache_k: Tensor, cache_v: Tensor | None, layer_id_override: int | None = None
    ) -> None:
        super().set_kv_buffer(layer, self.translate_loc_to_hisparse_device(loc), cache_k, cache_v, layer_id_override)

    def set_mla_kv_buffer(self, layer: Layer, loc: Tensor, cache_k_nope: Tensor, cache_k_rope: Tensor) -> None:
        super().set_mla_kv_buffer(layer, self.translate_loc_to_hisparse_device(loc), cache_k_nope, cache_k_rope)

    def get_mla_kv_buffer(
        self, layer: Layer, loc: Tensor, dst_dtype: torch.dtype | None = None
    ) -> tuple[Tensor, Tensor]:
        return super().get_mla_kv_buffer(layer, self.translate_loc_to_hisparse_device(loc), dst_dtype)

    def transfer_values_on_device(self, dst_indices: Tensor, src_indices: Tensor) -> None:
        self._move_rows(dst_indices, src_indices)


class HiSparseC4Pool(_Mapped, Dsv4KvPool):
    compress_ratio = 4

    def translate_loc_from_full_to_compressed(self, full_indices: Tensor) -> Tensor:
        """-1 leaves a remainder of 3, and so stays -1."""
        compressed = [slot // 4 for slot in as_list(full_indices.flatten()) if slot % 4 == 3]
        return torch.tensor(compressed, dtype=full_indices.dtype)

    def translate_loc_to_hisparse_device(self, compressed_indices: Tensor) -> Tensor:
        return self._translate_loc_to_hisparse_device(compressed_indices).to(torch.int32)

    def set_key_buffer(self, layer_id: int, loc: Tensor, cache_nope_fp8_rope_bf16_pack: PackedRows) -> None:
        """The fused write comes through here too."""
        super().set_key_buffer(layer_id, self.translate_loc_to_hisparse_device(loc), cache_nope_fp8_rope_bf16_pack)
