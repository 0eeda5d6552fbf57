"""pool.mha: a block for K and a block for V."""

import torch
from torch import Tensor

from kvconform.contract import MhaConfig
from kvconform.contract.pools import Layer, Scale
from kvconform.optimized.checks import check
from kvconform.optimized.kernels import Kernels
from kvconform.optimized.pools.base import KvPool


class MhaPool(KvPool):
    def __init__(self, config: MhaConfig, kernels: Kernels, device: torch.device) -> None:
        dims = (config.head_dim, config.head_dim if config.v_head_dim is None else config.v_head_dim)
        super().__init__(config, [(config.head_num, dim) for dim in dims], kernels, device)
        self._k, self._v = self._blocks

    def set_kv_buffer(
        self,
        layer: Layer,
        loc: Tensor,
        cache_k: Tensor,
        cache_v: Tensor,
        k_scale: Scale = None,
        v_scale: Scale = None,
        layer_id_override: int | None = None,
    ) -> None:
        at = self._layer(layer.layer_id if layer_id_override is None else layer_id_override)
        check(cache_k.dtype == cache_v.dtype, "K and V have different dtypes")
        self._store(loc, (self._k[at], cache_k[None], k_scale), (self._v[at], cache_v[None], v_scale))

    def get_key_buffer(self, layer_id: int) -> Tensor:
        return self._k[self._await_layer(layer_id).start]

    def get_value_buffer(self, layer_id: int) -> Tensor:
        return self._v[self._await_layer(layer_id).start]

    def get_kv_size_bytes(self) -> tuple[int, int]:
        return self._k.nbytes, self._v.nbytes
