"""Which rule a cast of each value falls under, and what PyTorch makes of the ordinary ones."""

import torch
from torch import Tensor

from kvconform.conformance.pools import rules
from kvconform.contract.rules import Rule


def _scaled(values: Tensor, scale: float | None) -> Tensor:
    return values.float() if scale is None else values.float() / torch.tensor([scale], dtype=torch.float64).float()


def classify(values: Tensor, dtype: torch.dtype, scale: float | None) -> dict[Rule, Tensor]:
    """Masks that part the values. PyTorch's releases and devices agree on those of `rules.CAST` only."""
    magnitude = _scaled(values, scale).abs()
    largest = min(torch.finfo(dtype).max, torch.finfo(values.dtype).max)
    return {
        rules.CAST: magnitude <= largest,
        rules.CAST_OVERFLOW: magnitude > largest,
        rules.CAST_NAN: magnitude.isnan(),
    }


def rule_of(value: Tensor, dtype: torch.dtype, scale: float | None) -> Rule:
    return next(rule for rule, mask in classify(value.reshape(1), dtype, scale).items() if mask.item())


def by_pytorch(values: Tensor, dtype: torch.dtype, scale: float | None) -> tuple[Tensor, Tensor]:
    """The cast, and a mask of the elements for which it is the contract's."""
    if values.dtype == dtype:
        return values, torch.ones(values.shape, dtype=torch.bool)
    return _scaled(values, scale).to(values.dtype).to(dtype), classify(values, dtype, scale)[rules.CAST]
