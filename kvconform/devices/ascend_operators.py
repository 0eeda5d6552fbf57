"""Ascend's two write operators on CPU tensors. They refuse every call for which the real ones promise nothing."""

from collections import Counter
from random import Random

import torch
from torch import Tensor

_SCATTER_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.int8, torch.bool)
_CACHE_DTYPES = (torch.float16, torch.bfloat16, torch.int8)


class UnpromisedCallError(RuntimeError):
    """On an NPU this call may fail, or do anything without a word. It is no refusal that a pool owes its caller."""


class StandIns:
    OPERATORS = ("npu_scatter_nd_update_", "_npu_reshape_and_cache")

    def __init__(self) -> None:
        self.calls: Counter[str] = Counter()
        self._random = Random(0)

    def npu_scatter_nd_update_(self, target: Tensor, indices: Tensor, updates: Tensor, /) -> Tensor:
        """Each row of `indices` selects a slice of `target` to replace."""
        _require(1 <= target.dim() <= 8, f"the input has {target.dim()} dimensions, not 1 to 8")
        _require(indices.dim() >= 2, "the indices have fewer than 2 dimensions")
        depth = indices.shape[-1]
        _require(1 <= depth <= target.dim(), f"an index has {depth} coordinates, not 1 to {target.dim()}")
        _require(indices.dtype in (torch.int32, torch.int64), f"the indices are {indices.dtype}, not int32 or int64")
        _require_dtype(_SCATTER_DTYPES, target, updates)
        _require_shape("the updates", updates, *indices.shape[:-1], *target.shape[depth:])
        fia_view = target.dim() == 4 and target.shape[1] == depth == 1
        _require(not fia_view, "one CANN release rejects an update through the 4-D FIA view")
        _require_apart([target], [indices, updates])
        places = indices.reshape(-1, depth).long()
        _require_places(places, target.shape[:depth])
        self._write(target, places, updates)
        self.calls["npu_scatter_nd_update_ (emulated)"] += 1
        return target

    def _npu_reshape_and_cache(
        self, key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slot_indices: Tensor
    ) -> None:
        """Token `i` goes to page `slot // page_size`, offset `slot % page_size`, of both caches."""
        _require(slot_indices.dtype == torch.int32, f"the slots are {slot_indices.dtype}, not int32")
        _require(slot_indices.dim() == 1, "the slots are not a vector")
        _require_dtype(_CACHE_DTYPES, key, value, key_cache, value_cache)
        _require(key_cache.dim() == value_cache.dim() == 4, "a cache is not [pages, page_size, heads, dim]")
        _require_shape("the value cache", value_cache, *key_cache.shape[:3], value_cache.shape[3])
        _require_shape("the key", key, len(slot_indices), *key_cache.shape[2:])
        _require_shape("the value", value, len(slot_indices), *value_cache.shape[2:])
        given = [key, value, slot_indices]
        _require(all(each.is_contiguous() for each in (*given, key_cache, value_cache)), "a tensor is not contiguous")
        _require_apart([key_cache, value_cache], given)
        places = slot_indices.long()[:, None]
        _require_places(places, (key_cache.shape[0] * key_cache.shape[1],))
        self._write(key_cache.flatten(0, 1), places, key)
        self._write(value_cache.flatten(0, 1), places, value)
        self.calls["_npu_reshape_and_cache (emulated)"] += 1

    def _write(self, target: Tensor, places: Tensor, updates: Tensor) -> None:
        """Only place 0 repeats. Any of its writers may win, and K and V need not have the same winner."""
        integer = getattr(torch, f"int{8 * target.itemsize}")
        slices = updates.view(integer).reshape(len(places), *target.shape[places.shape[1] :])
        written = places.any(dim=1)
        if padding := (~written).nonzero()[:, 0].tolist():
            written[self._random.choice(padding)] = True
        target.view(integer)[places[written].unbind(dim=1)] = slices[written]


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise UnpromisedCallError(problem)


def _require_dtype(listed: tuple[torch.dtype, ...], first: Tensor, *others: Tensor) -> None:
    _require(first.dtype in listed, f"the operator does not list {first.dtype} data")
    _require(all(other.dtype == first.dtype for other in others), "the data tensors differ in dtype")


def _require_shape(name: str, tensor: Tensor, *shape: int) -> None:
    _require(tensor.shape == shape, f"the shape of {name} is {list(tensor.shape)}, not {list(shape)}")


def _require_apart(written: list[Tensor], read: list[Tensor]) -> None:
    """No order is promised between an operator's reads and its writes."""
    _require(all(each.is_cpu for each in written + read), "a stand-in takes CPU tensors only")
    for number, target in enumerate(written):
        for other in written[:number] + read:
            apart = _end(other) <= target.data_ptr() or _end(target) <= other.data_ptr()
            _require(apart, "a written tensor overlaps another argument")


def _end(tensor: Tensor) -> int:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr() + (last + 1) * tensor.itemsize


def _require_places(places: Tensor, sizes: tuple[int, ...]) -> None:
    _require(len(places) > 0, "the batch is empty")
    _require(bool(((places >= 0) & (places < torch.tensor(sizes))).all()), "an index is negative or out of range")
    real = [place for place in map(tuple, places.tolist()) if any(place)]
    _require(len(set(real)) == len(real), "an index other than 0 is repeated")
