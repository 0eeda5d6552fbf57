"""pool.hybrid_linear: one of the backend's own KV pools, and a table of layers that is made once."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kvconform.contract import IllegalCallError
from kvconform.contract.pools import BufferInfos, Layer, Scale, TransferCounter
from kvconform.contract.pools.hybrid_linear import HybridLinearConfig
from kvconform.optimized.checks import check, check_range, check_unique, check_vectors
from kvconform.optimized.kernels import Kernels


@dataclass(slots=True)
class _Dense:
    """A layer as the inner pool numbers it."""

    layer_id: int


@dataclass(frozen=True, slots=True)
class _Snapshot:
    rows: Any
    num_states: int | None = None
    states: Any = None


class HybridLinearPool:
    def __init__(
        self,
        config: HybridLinearConfig,
        kernels: Kernels,
        device: torch.device,
        create: Callable[..., Any],
        mamba_pool: Any = None,
    ) -> None:
        self.size, self.page_size, self.start_layer = config.size, config.page_size, config.start_layer
        self.dtype: torch.dtype = getattr(torch, config.dtype)
        self.device, self.use_mla, self._debug = device, config.use_mla, config.debug
        self.full_kv_pool = create(config.full())
        self.mamba_pool = mamba_pool or create(config.table()).mamba_pool
        self._layers = {layer_id: _Dense(at) for at, layer_id in enumerate(config.full_attention_layer_ids)}
        self._transfer_counter: TransferCounter | None = None

    def set_kv_buffer(
        self, layer: Layer, loc: Tensor, cache_k: Tensor, cache_v: Any, k_scale: Scale = None, v_scale: Scale = None
    ) -> None:
        if self.use_mla:
            self.full_kv_pool.set_kv_buffer(self._dense(layer.layer_id), loc, cache_k, cache_v)
        else:
            self.full_kv_pool.set_kv_buffer(self._dense(layer.layer_id), loc, cache_k, cache_v, k_scale, v_scale)

    def set_mla_kv_buffer(self, layer: Layer, loc: Tensor, cache_k_nope: Tensor, cache_k_rope: Tensor) -> None:
        check(self.use_mla, "set_mla_kv_buffer needs use_mla")
        self.full_kv_pool.set_mla_kv_buffer(self._dense(layer.layer_id), loc, cache_k_nope, cache_k_rope)

    def get_mla_kv_buffer(self, layer: Layer, loc: Tensor, dst_dtype: torch.dtype | None = None) -> Any:
        check(self.use_mla, "get_mla_kv_buffer needs use_mla")
        return self.full_kv_pool.get_mla_kv_buffer(self._await_layer(layer.layer_id), loc, dst_dtype)

    def get_key_buffer(self, layer_id: int) -> Any:
        return self.full_kv_pool.get_key_buffer(self._await_layer(layer_id).layer_id)

    def get_value_buffer(self, layer_id: int) -> Any:
        return self.full_kv_pool.get_value_buffer(self._await_layer(layer_id).layer_id)

    def get_kv_buffer(self, layer_id: int) -> Any:
        return self.full_kv_pool.get_kv_buffer(self._await_layer(layer_id).layer_id)

    def register_layer_transfer_counter(self, layer_transfer_counter: TransferCounter | None) -> None:
        self._transfer_counter = layer_transfer_counter

    def move_kv_cache(self, tgt_loc: Tensor, src_loc: Tensor) -> None:
        self.full_kv_pool.move_kv_cache(tgt_loc, src_loc)

    def get_cpu_copy(self, indices: Tensor, mamba_indices: Tensor | None = None) -> _Snapshot:
        rows = self.full_kv_pool.get_cpu_copy(indices)
        if mamba_indices is None:
            return _Snapshot(rows)
        return _Snapshot(rows, mamba_indices.numel(), self.mamba_pool.get_cpu_copy(mamba_indices.flatten()))

    def load_cpu_copy(self, cache_cpu: _Snapshot, indices: Tensor, mamba_indices: Tensor | None = None) -> None:
        """Checks the state slots first, as the states are written only after the rows have changed."""
        check(isinstance(cache_cpu, _Snapshot), "the backup is from another kind of pool")
        states = None if mamba_indices is None or cache_cpu.num_states is None else mamba_indices.flatten()
        if states is not None:
            check(check_vectors(states) == cache_cpu.num_states, "the copy does not have one state for each slot")
            if self._debug:
                check_range(states, 1, self.mamba_pool.size + 1, "slot")
                check_unique(states, "slot")
        self.full_kv_pool.load_cpu_copy(cache_cpu.rows, indices)
        if states is not None:
            self.mamba_pool.load_cpu_copy(cache_cpu.states, states)

    def get_contiguous_buf_infos(self) -> Any:
        return self.full_kv_pool.get_contiguous_buf_infos()

    def get_state_buf_infos(self) -> BufferInfos:
        infos: BufferInfos = [], [], []
        for tensor in (*self.mamba_pool.mamba_cache.conv, self.mamba_pool.mamba_cache.temporal):
            if tensor.numel():
                layer_bytes, state_bytes = (stride * tensor.itemsize for stride in tensor.stride()[:2])
                infos[0].extend(range(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes, layer_bytes))
                infos[1].extend([layer_bytes] * len(tensor))
                infos[2].extend([state_bytes] * len(tensor))
        return infos

    def get_kv_size_bytes(self) -> Any:
        return self.full_kv_pool.get_kv_size_bytes()

    def _dense(self, layer_id: int) -> _Dense:
        if layer_id not in self._layers:
            raise IllegalCallError(f"layer {layer_id} has no KV; the full-attention layers are {sorted(self._layers)}")
        return self._layers[layer_id]

    def _await_layer(self, layer_id: int) -> _Dense:
        dense = self._dense(layer_id)
        if self._transfer_counter is not None:
            self._transfer_counter.wait_until(layer_id - self.start_layer)
        return dense


CLASSES = {"pool.hybrid_linear": HybridLinearPool}
