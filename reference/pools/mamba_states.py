"""The state of each Mamba slot: one tensor per convolution, and a temporal one."""

import torch
from torch import Tensor

from kvconform.contract import IllegalCallError
from kvconform.contract.pools.hybrid_table import HybridReqToTokenConfig, MambaState
from kvconform.reference.indices import as_list
from kvconform.reference.preconditions import require, require_distinct, require_same_length, require_within

Snapshot = list[list[Tensor]]
"""For each slot, its part of every tensor."""


class MambaPool:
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
        for slot in self._targets(indices):
            for tensor in self._tensors:
                tensor[:, slot] = 0

    def copy_from(self, src_indices: Tensor, dst_indices: Tensor) -> None:
        sources, targets = as_list(src_indices), self._targets(dst_indices)
        require_same_length(src_indices=sources, dst_indices=targets)
        if both := set(sources) & set(targets):
            raise IllegalCallError(f"slot {min(both)} is both a source and a target")
        self.load_cpu_copy(self.get_cpu_copy(src_indices), dst_indices)

    def get_cpu_copy(self, indices: Tensor) -> Snapshot:
        require_within(as_list(indices), 0, self.size, "slot")
        return [[tensor[:, slot].clone() for tensor in self._tensors] for slot in as_list(indices)]

    def load_cpu_copy(self, mamba_cache_cpu: Snapshot, indices: Tensor) -> None:
        slots = self._targets(indices)
        require(len(mamba_cache_cpu) == len(slots), f"the copy has {len(mamba_cache_cpu)} states, not {len(slots)}")
        for slot, parts in zip(slots, mamba_cache_cpu, strict=True):
            for tensor, part in zip(self._tensors, parts, strict=True):
                tensor[:, slot] = part

    def _targets(self, indices: Tensor) -> list[int]:
        slots = as_list(indices)
        require_within(slots, 1, self.size, "slot")
        require_distinct(slots, "slot")
        return slots
