"""pool.hisparse_dsa and pool.hisparse_c4: one lookup on the device in front of each write."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from kvconform.contract import IllegalCallError
from kvconform.contract.pools import Layer
from kvconform.contract.pools.dsa import HiSparseDsaConfig
from kvconform.contract.pools.dsv4 import PackedRows
from kvconform.optimized.kernels import Kernels
from kvconform.optimized.pools.dsa import DsaPool
from kvconform.optimized.pools.mla import MlaPool
from kvconform.optimized.pools.pages import Dsv4KvPool
from kvconform.optimized.pools.slots import translate


class _DevicePool:
    full_to_hisparse_device_index_mapping: Tensor | None = None
    compress_ratio = 1
    _debug: bool

    def register_mapping(self, full_to_hisparse_device_index_mapping: Tensor) -> None:
        self.full_to_hisparse_device_index_mapping = full_to_hisparse_device_index_mapping

    def translate_loc_from_full_to_compressed(self, full_indices: Tensor) -> Tensor:
        return full_indices if self.compress_ratio == 1 else full_indices[full_indices & 3 == 3] >> 2

    def _translate_loc_to_hisparse_device(self, compressed_indices: Tensor) -> Tensor:
        return translate(self.full_to_hisparse_device_index_mapping, compressed_indices, self._debug)

    def translate_loc_to_hisparse_device(self, compressed_indices: Tensor) -> Tensor:
        slots = self._translate_loc_to_hisparse_device(compressed_indices)
        return slots if self.compress_ratio == 1 else slots.int()

    def translate_loc_from_full_to_hisparse_device(self, full_indices: Tensor) -> Tensor:
        return self._translate_loc_to_hisparse_device(self.translate_loc_from_full_to_compressed(full_indices))

    def get_cpu_copy(self, indices: Tensor) -> NoReturn:
        raise IllegalCallError("HiSparse device pools make no CPU copies")

    def load_cpu_copy(self, kv_cache_cpu: Any, indices: Tensor) -> NoReturn:
        raise IllegalCallError("HiSparse device pools load no CPU copies")


class HiSparseDsaPool(_DevicePool, DsaPool):
    def __init__(self, config: HiSparseDsaConfig, kernels: Kernels, device: torch.device) -> None:
        super().__init__(config, kernels, device, config.host_to_device_ratio)

    def set_kv_buffer(
        self, layer: Layer, loc: Tensor, cache_k: Tensor, cache_v: Tensor | None, layer_id_override: int | None = None
    ) -> None:
        super().set_kv_buffer(layer, self._translate_loc_to_hisparse_device(loc), cache_k, cache_v, layer_id_override)

    def set_mla_kv_buffer(self, layer: Layer, loc: Tensor, cache_k_nope: Tensor, cache_k_rope: Tensor) -> None:
        super().set_mla_kv_buffer(layer, self._translate_loc_to_hisparse_device(loc), cache_k_nope, cache_k_rope)

    def get_mla_kv_buffer(
        self, layer: Layer, loc: Tensor, dst_dtype: torch.dtype | None = None
    ) -> tuple[Tensor, Tensor]:
        return super().get_mla_kv_buffer(layer, self._translate_loc_to_hisparse_device(loc), dst_dtype)

    def transfer_values_on_device(self, dst_indices: Tensor, src_indices: Tensor) -> None:
        MlaPool.move_kv_cache(self, dst_indices, src_indices)


class HiSparseC4Pool(_DevicePool, Dsv4KvPool):
    compress_ratio = 4

    def set_key_buffer(self, layer_id: int, loc: Tensor, cache_nope_fp8_rope_bf16_pack: PackedRows) -> None:
        super().set_key_buffer(layer_id, self._translate_loc_to_hisparse_device(loc), cache_nope_fp8_rope_bf16_pack)


CLASSES = {"pool.hisparse_dsa": HiSparseDsaPool, "pool.hisparse_c4": HiSparseC4Pool}
