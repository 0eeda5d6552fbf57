"""pool.hybrid_linear: a KV pool for the full-attention layers, beside the states of the linear layers."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvconform.contract.pools import BufferInfos, Layer, Scale, TransferCounter
from kvconform.contract.pools.hybrid_linear import HybridLinearConfig
from kvconform.reference.pools.hybrid_linear import preconditions
from kvconform.reference.pools.preconditions import load_states


class Backup(NamedTuple):
    """A snapshot of some KV slots, and of `num_states` states. Without states, `states` is None."""

    kv: Any
    states: Any
    num_states: int


class HybridLinearPool:
    """The pool of a model with linear layers. Those have no KV, so the inner pool has the other layers alone."""

    def __init__(self, config: HybridLinearConfig, create: Callable[..., Any], mamba_pool: Any = None) -> None:
        self.size = config.size
        self.page_size = config.page_size
        self.dtype: torch.dtype = getattr(torch, config.dtype)
        self.device = torch.device("cpu")
        self.start_layer = config.start_layer
        self.use_mla = config.use_mla
        self.full_kv_pool = create(config.full())
        self.mamba_pool = create(config.table()).mamba_pool if mamba_pool is None else mamba_pool
        self._full_ids = config.full_attention_layer_ids
        self._counter: TransferCounter | None = None

    def set_kv_buffer(
        self, layer: Layer, loc: Tensor, cache_k: Tensor, cache_v: Any, k_scale: Scale = None, v_scale: Scale = None
    ) -> None:
        """Stores rows in a full-attention layer. Only MHA takes scales. Rules: linear-pool.layers."""
        scales = () if self.use_mla else (k_scale, v_scale)
        self.full_kv_pool.set_kv_buffer(self._inner_layer(layer.layer_id), loc, cache_k, cache_v, *scales)

    def set_mla_kv_buffer(self, layer: Layer, loc: Tensor, cache_k_nope: Tensor, cache_k_rope: Tensor) -> None:
        """Stores MLA rows from their latent part and their rope part. Rules: linear-pool.layers."""
        preconditions.is_mla(self.use_mla)
        self.full_kv_pool.set_mla_kv_buffer(self._inner_layer(layer.layer_id), loc, cache_k_nope, cache_k_rope)

    def get_mla_kv_buffer(self, layer: Layer, loc: Tensor, dst_dtype: torch.dtype | None = None) -> Any:
        """Copies both parts of these MLA rows. Rules: pool.read, linear-pool.layer-wait."""
        preconditions.is_mla(self.use_mla)
        return self.full_kv_pool.get_mla_kv_buffer(self._loaded_layer(layer.layer_id), loc, dst_dtype)

    def get_kv_buffer(self, layer_id: int) -> tuple[Tensor, Tensor]:
        """Gives views of one layer's keys and values. Rules: pool.read, linear-pool.layer-wait."""
        keys, values = self.full_kv_pool.get_kv_buffer(self._loaded_layer(layer_id).layer_id)
        return keys, values

    def get_key_buffer(self, layer_id: int) -> Tensor:
        """Gives a view of one layer's keys. Rules: pool.read, linear-pool.layer-wait."""
        return self.get_kv_buffer(layer_id)[0]

    def get_value_buffer(self, layer_id: int) -> Tensor:
        """Gives a view of one layer's values. Rules: pool.read, linear-pool.layer-wait."""
        return self.get_kv_buffer(layer_id)[1]

    def register_layer_transfer_counter(self, layer_transfer_counter: TransferCounter | None) -> None:
        """Sets the counter on which each getter waits. The inner pool gets none. Rules: linear-pool.layer-wait."""
        self._counter = layer_transfer_counter

    def move_kv_cache(self, tgt_loc: Tensor, src_loc: Tensor) -> None:
        """Moves KV slots, and leaves the states. Rules: pool.move."""
        self.full_kv_pool.move_kv_cache(tgt_loc, src_loc)

    def get_cpu_copy(self, indices: Tensor, mamba_indices: Tensor | None = None) -> Backup:
        """Copies the rows of these slots, and these states. Rules: linear-pool.backup."""
        kv = self.full_kv_pool.get_cpu_copy(indices)
        if mamba_indices is None:
            return Backup(kv, None, 0)
        return Backup(kv, self.mamba_pool.get_cpu_copy(mamba_indices.reshape(-1)), mamba_indices.numel())

    def load_cpu_copy(self, cache_cpu: Backup, indices: Tensor, mamba_indices: Tensor | None = None) -> None:
        """Restores the rows, and the states if there are both states and slots for them. Rules: linear-pool.backup."""
        preconditions.own_backup(isinstance(cache_cpu, Backup))
        if cache_cpu.states is None or mamba_indices is None:
            self.full_kv_pool.load_cpu_copy(cache_cpu.kv, indices)
            return
        load_states(cache_cpu.num_states, mamba_indices.reshape(-1).tolist(), self.mamba_pool.size)
        self.full_kv_pool.load_cpu_copy(cache_cpu.kv, indices)
        self.mamba_pool.load_cpu_copy(cache_cpu.states, mamba_indices.reshape(-1))

    def get_contiguous_buf_infos(self) -> Any:
        """Describes the full-attention layers' buffers. Rules: pool.buffer-infos."""
        return self.full_kv_pool.get_contiguous_buf_infos()

    def get_state_buf_infos(self) -> BufferInfos:
        """Describes each convolution's layers, and then the temporal ones. Rules: linear-pool.state-infos."""
        conv, temporal = self.mamba_pool.mamba_cache
        layers = [layer for tensor in (*conv, temporal) if tensor.numel() for layer in tensor]
        return (
            [layer.data_ptr() for layer in layers],
            [layer.nbytes for layer in layers],
            [layer[0].nbytes for layer in layers],
        )

    def get_kv_size_bytes(self) -> Any:
        """Counts the bytes of the full-attention layers. Rules: pool.sizes."""
        return self.full_kv_pool.get_kv_size_bytes()

    def _inner_layer(self, layer_id: int) -> SimpleNamespace:
        """Gives a layer with the number that this one has in the inner pool."""
        preconditions.full_layer(layer_id, self._full_ids)
        return SimpleNamespace(layer_id=self._full_ids.index(layer_id))

    def _loaded_layer(self, layer_id: int) -> SimpleNamespace:
        """Does the same once the layer has been loaded. A load counts the linear layers too."""
        inner = self._inner_layer(layer_id)
        if self._counter is not None:
            self._counter.wait_until(layer_id - self.start_layer)
        return inner


CLASSES = {"pool.hybrid_linear": HybridLinearPool}
