"""The host pools as the engine sees them, and their invariants."""

import math
from collections import deque
from typing import Any

import torch
from torch import Tensor

from kvconform.conformance.pools import rules
from kvconform.conformance.pools.components import MAX_LAYERS
from kvconform.conformance.pools.expectation import Expectation, FieldInvariants, Rows, one_layer
from kvconform.conformance.pools.fields import FieldComponent, Fields
from kvconform.conformance.pools.host import layout
from kvconform.conformance.pools.host import operations as op
from kvconform.contract.pools.host import HostConfig, HostMhaConfig, HostMlaConfig
from kvconform.engine.component import Invariants, Operation, State
from kvconform.engine.errors import BadInputError, expect
from kvconform.engine.tensors import MAX_TENSOR_BYTES, dtype_name
from kvconform.engine.values import Value

MAX_SLOTS = 1 << 22


class HostInvariants(FieldInvariants):
    def __init__(self, config: HostConfig) -> None:
        super().__init__()
        self._config = config
        self._queue = deque(range(layout.num_slots(config)))

    def check(self, operation: Operation, name: str | None, result: Value, before: State, after: State) -> None:
        super().check(operation, name, result, before, after)
        expect(rules.HOST_ORDER, "available_size", len(self._queue), after["available_size"])

    def predict(self, operation: Operation, name: str | None, result: Value, due: Expectation) -> None:
        match operation:
            case op.Alloc(count):
                slots = [self._queue.popleft() for _ in range(count)] if count <= len(self._queue) else None
                expect(rules.HOST_ORDER, "result", slots, result and result.tensor.tolist())
            case op.Free(indices):
                self._queue.extend(indices)
            case op.Clear():
                self._queue = deque(range(layout.num_slots(self._config)))
            case op.Backup(host, device):
                for field in layout.names(self._config):
                    due.write(f"host_{field}", host, due.read(f"device_{field}", device))
            case op.Load(host, device, number):
                for field in layout.names(self._config):
                    layer = one_layer(number)
                    due.write(f"device_{field}", device, due.read(f"host_{field}", host, layer), layer)
            case op.SetPage(index, page):
                for field, rows in self._rows_of(page.tensor()).items():
                    due.write(field, self._page_slots(index), Rows.exactly(rows))
            case op.GetPage(index):
                for field, rows in self._rows_of(result.tensor).items():
                    same = torch.equal(due.read(field, self._page_slots(index)).values, Rows.exactly(rows).values)
                    expect(rules.HOST_FLAT_PAGE, f"the page has the rows of {field}", True, same)

    def _page_slots(self, index: int) -> list[int]:
        return list(range(index, index + self._config.page_size))

    def _rows_of(self, page: Tensor) -> dict[str, Tensor]:
        rows: dict[str, Tensor] = {}
        rest = page.flatten()
        for widths in layout.buffers(self._config).values():
            width = sum(widths.values())
            length = math.prod(layout.page_shape(self._config, width))
            whole, rest = layout.from_stored(rest[:length], self._config, width)[:, 0], rest[length:]
            for name, columns in zip(widths, torch.split(whole, list(widths.values()), dim=-1), strict=True):
                rows[f"host_{name}"] = columns
        return rows


class HostComponent(FieldComponent):
    def check_size(self, config: Any) -> None:
        if config.layer_num > MAX_LAYERS or max(config.size, config.page_size) > MAX_SLOTS:
            raise BadInputError(f"the device pool is past the limit of {MAX_LAYERS} layers or {MAX_SLOTS} slots")
        width = sum(sum(widths.values()) for widths in layout.buffers(config).values())
        pages = (layout.num_slots(config) + config.size) // config.page_size + 1
        size = pages * math.prod(layout.page_shape(config, width)) * getattr(torch, config.dtype).itemsize
        if layout.num_slots(config) > MAX_SLOTS or size > MAX_TENSOR_BYTES:
            raise BadInputError(f"the pools are past the limit of {MAX_SLOTS} slots or {MAX_TENSOR_BYTES} bytes")

    def fields(self, subject: Any, config: Any) -> Fields:
        return layout.fields(subject, config)

    def facts(self, subject: Any, config: Any) -> State:
        return {
            "available_size": subject.available_size(),
            **{name: getattr(subject, name) for name in ("size", "page_num", "page_size", "size_per_token")},
            "dtype": dtype_name(subject.dtype),
            "shapes": [list(getattr(subject, attribute).shape) for attribute in layout.buffers(config)],
        }

    def invariants(self, config: Any) -> Invariants:
        return HostInvariants(config)


HOST_MHA = HostComponent(HostMhaConfig, op.ALL)
HOST_MLA = HostComponent(HostMlaConfig, op.ALL)
