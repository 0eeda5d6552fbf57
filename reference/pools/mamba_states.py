"""The state of each Mamba slot: one tensor per convolution, and a temporal one."""

import torch
from torch import Tensor

from kvconform.contract.pools.hybrid_table import HybridReqToTokenConfig, MambaState
from kvconform.reference.indices import as_list
from kvconform.reference.pools import preconditions

Snapshot = list[list[Tensor]]
"""A copy of some states. It lists, for each slot, that slot's part of every tensor."""


class MambaPool:
    """The states of slots 0 to `size`, in tensors of the shape `[layers, slots, ...]`. Slot 0 is padding."""

    def __init__(self, config: HybridReqToTokenConfig) -> None:
        self.size = config.mamba_size

        def zeros(shape: tuple[int, ...], dtype: str) -> Tensor:
            return torch.zeros(len(config.mamba_layer_ids), self.size + 1, *shape, dtype=getattr(torch, dtype))

        self.mamba_cache = MambaState(
            conv=[zeros(shape, config.conv_dtype) for shape in config.conv_shapes],
            temporal=zeros(config.temporal_shape, config.temporal_dtype),
        )
        self._tensors = [*self.mamba_cache.conv, self.mamba_cache.temporal]

    def clear_slots(self, indices: Tensor) -> None:
        """Zeroes these states in every layer. Rules: mamba.states."""
        preconditions.state_targets(as_list(indices), self.size)
        for slot in as_list(indices):
            for tensor in self._tensors:
                tensor[:, slot] = 0

    def copy_from(self, src_indices: Tensor, dst_indices: Tensor) -> None:
        """Copies each source state to its target, in every layer. Rules: mamba.states."""
        preconditions.copy_states(as_list(src_indices), as_list(dst_indices), self.size)
        self.load_cpu_copy(self.get_cpu_copy(src_indices), dst_indices)

    def get_cpu_copy(self, indices: Tensor) -> Snapshot:
        """Takes a snapshot of these states. Rules: mamba.states."""
        preconditions.sources(indices, self.size + 1)
        return [[tensor[:, slot].clone() for tensor in self._tensors] for slot in as_list(indices)]

    def load_cpu_copy(self, mamba_cache_cpu: Snapshot, indices: Tensor) -> None:
        """Writes state `i` of a snapshot to slot `indices[i]`. Rules: mamba.states."""
        slots = as_list(indices)
        preconditions.load_states(len(mamba_cache_cpu), slots, self.size)
        for slot, parts in zip(slots, mamba_cache_cpu, strict=True):
            for tensor, part in zip(self._tensors, parts, strict=True):
                tensor[:, slot] = part
