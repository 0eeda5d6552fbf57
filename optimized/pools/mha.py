"""pool.mha: a block for K and a block for V."""

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from kvconform.contract import MhaConfig
from kvconform.contract.pools import Layer, Scale
from kvconform.optimized.checks import check, check_range, check_vectors
from kvconform.optimized.kernels import Kernels
from kvconform.optimized.pools.base import KvPool
from kvconform.optimized.pools.prepared import LayerStores


class PrefixWrites:
    """Adds `set_kv_buffer_prefix_valid` to a pool.

    Uncommitted rows go to the padding slot, so the host never counts them.
    """

    set_kv_buffer: Callable[..., None]
    _debug: bool

    def set_kv_buffer_prefix_valid(
        self,
        layer: Layer,
        loc_2d: Tensor,
        commit_lens: Tensor,
        cache_k: Tensor,
        cache_v: Tensor,
        k_scale: Scale = None,
        v_scale: Scale = None,
        layer_id_override: int | None = None,
    ) -> None:
        check_vectors(commit_lens)
        check(loc_2d.shape[:-1] == commit_lens.shape, "expected one row of slots for each commit length")
        if self._debug:
            check_range(commit_lens, 0, loc_2d.shape[1] + 1, "commit length")
        loc = loc_2d * (torch.arange(loc_2d.shape[1], device=loc_2d.device) < commit_lens[:, None])
        self.set_kv_buffer(layer, loc.flatten(), cache_k, cache_v, k_scale, v_scale, layer_id_override)


class MhaPool(KvPool, PrefixWrites):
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
        layer_id = layer.layer_id if layer_id_override is None else layer_id_override
        check(cache_k.dtype == cache_v.dtype, "K and V have different dtypes")
        self._store_layer(self._stores, layer_id, loc, cache_k, cache_v, k_scale, v_scale)

    def get_key_buffer(self, layer_id: int) -> Tensor:
        return self._k[self._await_layer(layer_id).start]

    def get_value_buffer(self, layer_id: int) -> Tensor:
        return self._v[self._await_layer(layer_id).start]

    def get_kv_size_bytes(self) -> tuple[int, int]:
        return self._k.nbytes, self._v.nbytes

    @cached_property
    def _stores(self) -> LayerStores:
        return LayerStores(self._kernels, self._k, self._v)


CLASSES = {"pool.mha": MhaPool}
