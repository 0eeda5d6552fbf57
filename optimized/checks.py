"""The checks of a call's legality. Those that read a tensor wait for its device, so they run only with `debug` on."""

import torch
from torch import Tensor

from kvconform.contract import IllegalCallError

INDEX_DTYPES = (torch.int64, torch.int32)


def check(condition: object, problem: str) -> None:
    if not condition:
        raise IllegalCallError(problem)


def check_none(wrong: Tensor, values: Tensor, problem: str) -> None:
    """Refuses the call if any of `wrong` is true. The first such value takes the place of `{}` in `problem`."""
    if wrong.any():
        raise IllegalCallError(problem.format(values[wrong][0].item()))


def check_range(values: Tensor, low: int, stop: int, noun: str) -> None:
    values = values.long()
    check_none((values < low) | (values >= stop), values, f"{noun} {{}} is not in [{low}, {stop})")


def check_unique(values: Tensor, noun: str) -> None:
    distinct, counts = torch.unique(values, return_counts=True)
    check_none(counts > 1, distinct, f"{noun} {{}} is repeated")


def check_vectors(*indices: Tensor) -> int:
    """Checks that these are integer vectors of one length, and gives that length.

    It reads no data, so it is always on: a kernel must not run past its shortest argument.
    """
    length = indices[0].numel()
    for vector in indices:
        if vector.shape != (length,) or vector.dtype not in INDEX_DTYPES:
            found = ", ".join([f"{tensor.dtype} {list(tensor.shape)}" for tensor in indices])
            raise IllegalCallError(f"expected integer vectors of one length, got {found}")
    return length
