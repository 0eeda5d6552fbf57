"""Tensors as bytes, as a trace writes them."""

import hashlib
import math
from typing import Annotated, Literal

import msgspec
import numpy as np
import torch
from torch import Tensor

from kvconform.contract.configs import DtypeName

MAX_TENSOR_BYTES = 1 << 28

Dtype = Literal[DtypeName, "uint8", "int8", "int32", "int64"]
Sizes = Annotated[list[Annotated[int, msgspec.Meta(ge=0, le=MAX_TENSOR_BYTES)]], msgspec.Meta(max_length=8)]


class TensorRecord(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """`base64` holds the little-endian bytes in row order, whatever the `strides`."""

    dtype: Dtype
    shape: Sizes
    base64: bytes
    strides: Sizes | None = None
    alias_of: str | None = None

    def __post_init__(self) -> None:
        itemsize = getattr(torch, self.dtype).itemsize
        if math.prod(size or 1 for size in self.shape) * itemsize > MAX_TENSOR_BYTES:
            raise ValueError(f"shape {self.shape} is past the limit of {MAX_TENSOR_BYTES} bytes")
        if len(self.base64) != math.prod(self.shape) * itemsize:
            raise ValueError(f"{len(self.base64)} bytes are not a {self.dtype} tensor of shape {self.shape}")
        if self.strides is not None:
            if len(self.strides) != len(self.shape):
                raise ValueError(f"strides {self.strides} do not fit shape {self.shape}")
            if span(self.shape, self.strides) * itemsize > MAX_TENSOR_BYTES:
                raise ValueError(f"strides {self.strides} reach past the limit of {MAX_TENSOR_BYTES} bytes")

    @classmethod
    def of(cls, tensor: Tensor, strides: list[int] | None = None, alias_of: str | None = None) -> "TensorRecord":
        return cls(dtype_name(tensor.dtype), list(tensor.shape), to_bytes(tensor), strides, alias_of)

    def tensor(self) -> Tensor:
        return from_bytes(self.base64, getattr(torch, self.dtype)).view(self.shape)


class TensorDigest(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    dtype: Dtype
    shape: Sizes
    sha256: Annotated[str, msgspec.Meta(pattern="^[0-9a-fA-F]{64}$")]

    @classmethod
    def of(cls, tensor: Tensor) -> "TensorDigest":
        return cls(dtype_name(tensor.dtype), list(tensor.shape), hashlib.sha256(to_bytes(tensor)).hexdigest())


def dtype_name(dtype: torch.dtype) -> Dtype:
    return str(dtype).removeprefix("torch.")  # type: ignore[return-value]


def bits(tensor: Tensor) -> Tensor:
    """The same memory as integers. They are equal only if the bytes are, unlike floats."""
    return tensor.view(getattr(torch, f"int{8 * tensor.dtype.itemsize}"))


def to_bytes(tensor: Tensor) -> bytes:
    return bits(tensor).cpu().numpy().tobytes()


def from_bytes(data: bytes, dtype: torch.dtype) -> Tensor:
    return torch.from_numpy(np.frombuffer(data, dtype=f"<i{dtype.itemsize}").copy()).view(dtype)


def span(shape: list[int], strides: list[int]) -> int:
    """How many elements of memory lie from a tensor's first element to its last."""
    return 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def pattern(key: str, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    """Arbitrary bytes that any language can make again: the SHAKE-128 output for `key`."""
    data = hashlib.shake_128(key.encode()).digest(math.prod(shape) * dtype.itemsize)
    return from_bytes(data, dtype).view(shape)
