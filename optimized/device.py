"""The few calls that are made in another way on some devices. Each has the same result everywhere, and none waits."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def has_stock_operators(tensor: Tensor) -> bool:
    """Says whether PyTorch's own kernels serve this tensor's device.

    A vendor's port may lack some. An Ascend 910B has no fp8 cast and no assertion on the device.
    """
    return tensor.is_cpu or tensor.is_cuda


def upload(values: NDArray[np.int64], device: torch.device) -> Tensor:
    """Gives the array as a contiguous tensor on the device. On the CPU it may share the array's memory."""
    return to_device(torch.from_numpy(np.ascontiguousarray(values)), device)


def to_device(values: Tensor, device: torch.device) -> Tensor:
    """Gives the tensor on the device. The caller may overwrite its own tensor as soon as an upload returns.

    An upload goes through fresh pinned memory. From pageable memory, CUDA may wait for the stream and torch_npu does.
    """
    if not values.is_cpu or device.type in ("cpu", "meta"):  # Neither has pinned memory.
        return values.to(device)
    staged = torch.empty(values.shape, dtype=values.dtype, device="cpu", pin_memory=True)
    return staged.copy_(values).to(device, non_blocking=True)


def zero_at(values: Tensor, dim: int, index: Tensor) -> None:
    """Zeroes these entries of one axis. With an older CANN, `index_fill_` reads each index on the host."""
    if has_stock_operators(values):
        values.index_fill_(dim, index.long(), 0)
    else:
        values[(slice(None),) * dim + (index.long(),)] = values.new_zeros(())
