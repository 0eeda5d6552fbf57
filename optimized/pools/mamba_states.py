"""The Mamba states. A call costs the same launches however many layers there are."""

import torch
from torch import Tensor

from kvconform.contract.pools.hybrid_table import HybridReqToTokenConfig, MambaState
from kvconform.optimized.checks import check, check_none, check_range, check_unique, check_vectors
from kvconform.optimized.device import zero_at
from kvconform.optimized.kernels import Kernels


class MambaPool:
    def __init__(self, config: HybridReqToTokenConfig, kernels: Kernels, device: torch.device) -> None:
        self.size = config.mamba_size
        self._debug, self._kernels = config.debug, kernels
        kinds = [(shape, config.conv_dtype) for shape in config.conv_shapes]
        *conv, temporal = tensors = [
            torch.zeros(
                (len(config.mamba_layer_ids), self.size + 1, *shape), dtype=getattr(torch, dtype), device=device
            )
            for shape, dtype in [*kinds, (config.temporal_shape, config.temporal_dtype)]
        ]
        self.mamba_cache = MambaState(conv, temporal)
        # To the row kernels, a state is a token with one head.
        self._buffers = [tensor.flatten(2).unsqueeze(2) for tensor in tensors if tensor.numel()]

    def clear_slots(self, indices: Tensor) -> None:
        self._check_targets(indices)
        slots = indices.long()
        for buffer in self._buffers:
            zero_at(buffer, 1, slots)

    def copy_from(self, src_indices: Tensor, dst_indices: Tensor) -> None:
        check_vectors(src_indices, dst_indices)
        self._check_targets(dst_indices)
        if self._debug:
            check_range(src_indices, 0, self.size + 1, "slot")
            check_none(torch.isin(src_indices, dst_indices), src_indices, "slot {} is a source and a target")
        for buffer in self._buffers if len(src_indices) else ():
            self._kernels.move(buffer, dst_indices, src_indices)

    def get_cpu_copy(self, indices: Tensor) -> tuple[int, list[Tensor]]:
        """Takes a snapshot, which is the number of states and their rows in each buffer."""
        check_vectors(indices)
        if self._debug:
            check_range(indices, 0, self.size + 1, "slot")
        buffers = self._buffers if len(indices) else []
        return len(indices), [self._kernels.gather(buffer, indices, buffer.dtype).cpu() for buffer in buffers]

    def load_cpu_copy(self, mamba_cache_cpu: tuple[int, list[Tensor]], indices: Tensor) -> None:
        self._check_targets(indices)
        count, parts = mamba_cache_cpu
        check(count == len(indices), "the copy does not have one state for each slot")
        for buffer, rows in zip(self._buffers, parts, strict=False):
            self._kernels.store(buffer, indices, rows.to(buffer.device), None)

    def _check_targets(self, slots: Tensor) -> None:
        check_vectors(slots)
        if self._debug:
            check_range(slots, 1, self.size + 1, "slot")
            check_unique(slots, "slot")
