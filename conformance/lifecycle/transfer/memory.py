"""The bytes of one end, as one vector in slot order whatever the layout, and by address as an engine sees them."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvconform.conformance.lifecycle.transfer import rules
from kvconform.conformance.pools import layout
from kvconform.contract.lifecycle.transfer import TransferConfig
from kvconform.contract.pools import BufferInfos
from kvconform.engine.errors import BrokenRuleError, Difference
from kvconform.engine.tensors import bits, pattern, span

KV, STATE = 0, 1
"""The two *sides* of an end: its KV buffers and its state buffers."""
SIDE_NAMES = ("KV", "state")
_INDEX_BYTES = 132


class Side(NamedTuple):
    """Where a side lies in the vector. The two sides of the unified buffer overlap."""

    start: int
    width: int
    """The bytes of one slot, over all layers."""
    num_slots: int

    def bytes_of(self, places: Any) -> NDArray[np.int64]:
        """Gives the indices `[places, width]` of these physical slots' bytes."""
        return self.start + np.array(places, dtype=np.int64)[:, None] * self.width + np.arange(self.width)


def sides(config: TransferConfig) -> list[Side]:
    pool: Any = config.pool()
    if pool is None:
        unified: Any = config.allocator()
        widths = [layers * unified.layer_bytes for layers in (unified.full_layers, unified.swa_layers)]
        total = unified.size * widths[KV] + unified.size_swa * widths[STATE]
        return [Side(0, width, total // width) for width in widths]
    shapes = [
        (layout.num_bytes(each, each.layer_num, 1), each.size + each.page_size) for each in pool.parts() or [pool]
    ]
    if config.kv == "dsa":
        shapes.append((_INDEX_BYTES * pool.layer_num, pool.size + pool.page_size))
    starts = [0, shapes[KV][0] * shapes[KV][1]]
    return [Side(start, *shape) for start, shape in zip(starts, shapes, strict=False)]


def marks(seed: int, number: int, side: Side, start: int, end: int) -> NDArray[np.uint8]:
    """Gives the bytes that stand for these positions of one request, on the side of this number."""
    return pattern(f"{seed} side {number}", torch.uint8, (end, side.width)).numpy()[start:]


class Memory:
    """Reaches an end's buffers through its pool's getters, which know nothing of the reported addresses."""

    def __init__(self, allocator: Any, config: TransferConfig, role: str) -> None:
        self._role, self._is_unified, self.sides = role, config.kv == "unified", sides(config)
        pool, described = allocator.get_kvcache(), config.pool()
        self._views: list[list[Tensor]]
        if described is None:
            self._views = [[allocator.buffer]] * 2
        elif config.kv == "swa":
            self._views = [*map(_views, (pool.full_kv_pool, pool.swa_kv_pool), described.parts())]
        else:
            self._views = [_views(pool, described)]
        self._owned = [*self._views]
        if config.kv == "dsa":  # Pages travel whole, so it does not matter where in its page a slot's bytes are.
            self._owned.append([pool.get_index_k_with_scale_buffer(layer) for layer in range(pool.layer_num)])
            self._views.append([each[: config.size // config.page_size + 1] for each in self._owned[STATE]])

    def load(self) -> Tensor:
        """Gives a copy of the vector, on the host."""
        if self._is_unified:
            return self._views[KV][0].to("cpu", copy=True)
        columns = [
            [bits(view).cpu().reshape(side.num_slots, -1).view(torch.uint8) for view in views]
            for side, views in zip(self.sides, self._views, strict=True)
        ]
        return torch.cat([torch.cat(each, dim=1).view(-1) for each in columns])

    def store(self, vector: Tensor) -> None:
        if self._is_unified:
            self._views[KV][0].copy_(vector)
            return
        for side, views in zip(self.sides, self._views, strict=True):
            rows = vector[side.start : side.start + side.num_slots * side.width].view(side.num_slots, -1)
            for view, part in zip(
                views, torch.split(rows, [each.nbytes // side.num_slots for each in views], 1), strict=True
            ):
                bits(view).copy_(part.flatten().view(bits(view).dtype).view(view.shape))

    def register(self, number: int, infos: BufferInfos) -> "Registered":
        """Finds each reported buffer in the memory behind this side's getters. No address is ever followed."""
        buffers = {}
        for at, (address, length, _) in enumerate(zip(*infos, strict=True)):
            if length:
                where = f"{self._role} end, {SIDE_NAMES[number]} buffer {at}"
                buffers[at] = int(address), _find(self._owned[number], int(address), int(length), where)
        return Registered(f"the {self._role} end's {SIDE_NAMES[number]} buffers", buffers)


class Registered(NamedTuple):
    """The reported buffers of one side. For each number, it has the buffer's address and a view of its bytes."""

    name: str
    buffers: dict[int, tuple[int, Tensor]]

    def at(self, address: int, length: int) -> Tensor:
        """Gives a view of these bytes. Raises BrokenRuleError unless one buffer has them all."""
        for start, content in self.buffers.values():
            if start <= address <= address + length <= start + len(content):
                return content[address - start : address - start + length]
        seen = f"{length} bytes that start in no buffer"
        for number, (start, content) in self.buffers.items():
            if start <= address < start + len(content):
                seen = f"{length} bytes at byte {address - start} of buffer {number}, which has {len(content)}"
        raise BrokenRuleError(rules.IN_BOUNDS, Difference(f"a block in {self.name}", "bytes of one buffer", seen))


def _views(pool: Any, config: Any) -> list[Tensor]:
    return [view for split in layout.parts(pool, config).values() for views in split for view in views]


def _find(views: list[Tensor], address: int, length: int, where: str) -> Tensor:
    """The bytes must lie between the first and the last byte that these views have of one allocation."""
    for view in views:
        storage = view.untyped_storage()
        together = [each for each in views if each.untyped_storage().data_ptr() == storage.data_ptr()]
        first = min(each.data_ptr() for each in together)
        stop = max(each.data_ptr() + span([*each.shape], [*each.stride()]) * each.itemsize for each in together)
        if first <= address < address + length <= stop:
            empty = torch.empty(0, dtype=torch.uint8, device=view.device)
            return empty.set_(storage, address - storage.data_ptr(), (length,), (1,))
    raise BrokenRuleError(rules.IN_BOUNDS, Difference(where, "the pool's own memory", f"{length} bytes that are not"))
