"""Results and observations, and the first place where two of them differ.

A value is plain JSON data, a tensor in one of the wrappers here, or a dict of values. A wrapper knows how a
trace writes the tensor, and what to call each element.
"""

import reprlib
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, ClassVar

import msgspec
import torch
from torch import Tensor

from kvconform.engine.errors import Cell, Difference
from kvconform.engine.tensors import TensorDigest, TensorRecord, bits, dtype_name, to_bytes

Value = Any
PICTURE_CELLS = 48
Int64 = msgspec.Meta(ge=-(2**63), le=2**63 - 1)


def _element(*index: int) -> str:
    return f"element {', '.join(map(str, index))}"


@dataclass(frozen=True, eq=False)
class Array(ABC):
    exact: ClassVar[bool] = True
    """False for a kind that is compared within a bound. The summary counts those steps apart."""

    tensor: Tensor
    place: Callable[..., str] = _element
    """From an element's index to words for it."""

    @abstractmethod
    def show(self, element: Tensor) -> str: ...

    @abstractmethod
    def to_json(self, digest: bool) -> Any: ...

    @abstractmethod
    def differs_from_record(self, recorded: Any) -> Difference | None:
        """Raises msgspec.ValidationError if `recorded` is not a value of this kind."""

    def due_dtype(self, index_dtype: torch.dtype) -> torch.dtype:
        return self.tensor.dtype

    def differs_from(self, seen: Tensor, index_dtype: torch.dtype) -> Difference | None:
        due, seen = self.tensor.to(self.due_dtype(index_dtype)), seen.cpu()
        if (due.dtype, due.shape) != (seen.dtype, seen.shape):
            return Difference("dtype and shape", _describe(due), _describe(seen))
        if torch.equal(bits(due), bits(seen)):
            return None
        index = tuple((bits(due) != bits(seen)).nonzero()[0].tolist())
        return Difference(
            self.place(*index), self.show(due[index]), self.show(seen[index]), index, self._around(index, due, seen)
        )

    def _around(self, index: tuple[int, ...], due: Tensor, seen: Tensor) -> tuple[Cell, ...]:
        """A box is an element of a vector, or all that lies under one index of a larger tensor's second axis."""
        if not index:
            return ()
        *outer, middle = index[:2]
        near = range(max(middle - PICTURE_CELLS // 2, 0), min(middle + PICTURE_CELLS // 2, due.shape[len(outer)]))
        boxes = [(*outer, at) for at in near]
        return tuple(self.cell(box + index[2:], due[box], seen[box]) for box in boxes)

    def cell(self, index: tuple[int, ...], due: Tensor, seen: Tensor) -> Cell:
        texts = (
            str(x.item()) if x.dim() == 0 and not x.is_floating_point() else f"{zlib.crc32(to_bytes(x)):08x}"
            for x in (due, seen)
        )
        return Cell(self.place(*index), next(texts), next(texts))


@dataclass(frozen=True, eq=False)
class Indices(Array):
    """Integers, written as a list."""

    page_size: int | None = None
    """Given if they are slots."""
    declared_width: bool = False
    """They have the backend's index width, and not the reference's."""

    def show(self, element: Tensor) -> str:
        number = int(element)
        if self.page_size is None or number < 0:
            return str(number)
        return f"slot {number} (page {number // self.page_size}, offset {number % self.page_size})"

    def due_dtype(self, index_dtype: torch.dtype) -> torch.dtype:
        return index_dtype if self.declared_width else self.tensor.dtype

    def cell(self, index: tuple[int, ...], due: Tensor, seen: Tensor) -> Cell:
        box = super().cell(index, due, seen)
        if self.page_size is None or due.dim():
            return box
        return box._replace(pages=(int(due) // self.page_size, int(seen) // self.page_size))

    def to_json(self, digest: bool) -> Any:
        return self.tensor.tolist()

    def differs_from_record(self, recorded: Any) -> Difference | None:
        numbers = msgspec.convert(recorded, list[Annotated[int, Int64]])
        due = replace(self, tensor=torch.tensor(numbers, dtype=torch.int64))
        return due.differs_from(self.tensor.long(), torch.int64)


@dataclass(frozen=True, eq=False)
class Mapping(Indices):
    """A table that is mostly zeros, written as the `[key, value]` pairs whose value is above 0."""

    def to_json(self, digest: bool) -> Any:
        keys = (self.tensor > 0).nonzero()[:, 0]
        return torch.stack([keys, self.tensor[keys]], dim=1).tolist()

    def differs_from_record(self, recorded: Any) -> Difference | None:
        due, seen = dict(msgspec.convert(recorded, list[tuple[int, int]])), dict(self.to_json(digest=False))
        if due == seen:
            return None
        key = min(key for key in due | seen if due.get(key) != seen.get(key))
        return Difference(self.place(key), str(due.get(key, "no entry")), str(seen.get(key, "no entry")))


@dataclass(frozen=True, eq=False)
class Data(Array):
    """Anything that is compared by its bytes, written in full or as a hash."""

    page_of: Callable[[int], int] | None = field(default=None, kw_only=True)
    """If the second axis counts slots: from an index on it to the page."""

    def cell(self, index: tuple[int, ...], due: Tensor, seen: Tensor) -> Cell:
        box = super().cell(index, due, seen)
        return box._replace(pages=(self.page_of(index[1]),) * 2) if self.page_of else box

    def show(self, element: Tensor) -> str:
        if not element.is_floating_point():
            return str(int(element))
        size = element.dtype.itemsize
        return f"bits 0x{int(bits(element)) % 256**size:0{2 * size}x} ({float(element):.9g})"

    def to_json(self, digest: bool) -> Any:
        return msgspec.to_builtins((TensorDigest if digest else TensorRecord).of(self.tensor))

    def differs_from_record(self, recorded: Any) -> Difference | None:
        if isinstance(recorded, dict) and "sha256" in recorded:
            digest = msgspec.convert(recorded, TensorDigest)
            due = msgspec.structs.asdict(digest) | {"sha256": digest.sha256.lower()}
            return difference(due, self.to_json(digest=True))
        due_tensor = msgspec.convert(recorded, TensorRecord).tensor()
        return replace(self, tensor=due_tensor).differs_from(self.tensor, torch.int64)


def difference(due: Value, seen: Value, index_dtype: torch.dtype | None = torch.int64) -> Difference | None:
    """`due` is a value, or what a trace recorded of one."""
    if type(due) is type(seen) is list and due == seen and repr(due) == repr(seen):  # Unlike ==, repr tells 1 from 1.0.
        return None
    if isinstance(seen, Array) and isinstance(seen.tensor, Tensor) and due is not None:
        if isinstance(due, Array):
            either = torch.int32 if seen.tensor.dtype == torch.int32 else torch.int64
            return due.differs_from(seen.tensor, index_dtype or either)
        return seen.differs_from_record(due)
    if isinstance(due, dict) and isinstance(seen, dict) and due.keys() == seen.keys():
        parts = [(key, due[key], seen[key]) for key in due]
    elif isinstance(due, list) and isinstance(seen, list) and len(due) == len(seen):
        parts = [(_element(at), *pair) for at, pair in enumerate(zip(due, seen, strict=True))]
    elif type(due) is type(seen) and due == seen:
        return None
    else:
        return Difference("", _describe(due), _describe(seen))
    for name, due_part, seen_part in parts:
        if found := difference(due_part, seen_part, index_dtype):
            return within(name, found)
    return None


def within(name: str, found: Difference) -> Difference:
    return replace(found, where=f"{name}, {found.where}" if found.where else name)


def to_host(value: Value) -> Value:
    """Gives the value with each of its tensors on the CPU."""
    if isinstance(value, Array):
        return value if (tensor := to_host(value.tensor)) is value.tensor else replace(value, tensor=tensor)
    if isinstance(value, dict):
        return {key: to_host(part) for key, part in value.items()}
    if isinstance(value, list) and value and not isinstance(value[0], int):
        return [to_host(part) for part in value]
    return value.cpu() if isinstance(value, Tensor) and not value.is_cpu else value


def is_exact(value: Value) -> bool:
    if isinstance(value, dict):
        return all(map(is_exact, value.values()))
    return not isinstance(value, Array) or value.exact


def to_json(value: Value, digest: bool = False) -> Any:
    if isinstance(value, Array):
        return value.to_json(digest)
    if isinstance(value, dict):
        return {key: to_json(part, digest) for key, part in value.items()}
    return value


def _describe(value: Value) -> str:
    if isinstance(value, Array):
        return _describe(value.tensor)
    if isinstance(value, Tensor):
        return f"{dtype_name(value.dtype)} tensor of shape {list(value.shape)}"
    if isinstance(value, list):
        return f"list of {len(value)}: {reprlib.repr(value)}"
    return "None (a refusal)" if value is None else reprlib.repr(value)
