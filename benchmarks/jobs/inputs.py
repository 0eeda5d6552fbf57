"""Seeded inputs. They are made on the CPU, so every backend gets the same ones."""

import math

import numpy as np
import torch
from torch import Tensor

_DISTINCT_FLOATS = 65_521
"""A prime, so that rows of any width differ."""


def lengths(low: int, high: int, count: int, seed: int = 0) -> Tensor:
    """From `low` to `high`, both included."""
    return torch.from_numpy(np.random.default_rng(seed).integers(low, high + 1, count))


def scattered_slots(count: int, size: int, page_size: int) -> Tensor:
    """Whole pages of a pool in a random order, as a server has them after a while."""
    pages = torch.from_numpy(np.random.default_rng(0).permutation(size // page_size) + 1)
    return (pages[:, None] * page_size + torch.arange(page_size)).flatten()[:count]


def floats(*shape: int, dtype: torch.dtype = torch.bfloat16, seed: int = 0) -> Tensor:
    """Normally distributed. One short run repeats, which is far quicker than drawing each."""
    run = torch.from_numpy(np.random.default_rng(seed).standard_normal(_DISTINCT_FLOATS, np.float32)).to(dtype)
    count = math.prod(shape)
    return run.repeat(count // _DISTINCT_FLOATS + 1)[:count].view(shape)
