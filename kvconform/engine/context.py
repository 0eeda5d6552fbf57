"""What an operation needs to make one call on one implementation."""

from typing import Annotated, Any, Literal, NamedTuple

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvconform.engine.errors import BadInputError, Difference
from kvconform.engine.tensors import TensorRecord, bits, span

GUARD = 64
"""Elements before and after each input. That many keep its alignment."""
DATA_GUARD = 0x5A
INDEX_GUARD = 1
"""A kernel that strays into a guard of indices reads a wrong slot, but not one outside any pool."""
_CPU = torch.device("cpu")


class IndexForm(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """How index arguments are passed. Servers pass int32 slices of the request table as well as int64."""

    slot_dtype: Literal["int64", "int32"] = "int64"
    stride: Annotated[int, msgspec.Meta(ge=1, le=16)] = 1


class _Input(NamedTuple):
    view: Tensor
    memory: Tensor
    original: NDArray[Any]


class Context:
    """Builds a call's tensors, each in guarded memory of its own, and holds the objects that steps name."""

    def __init__(self, config: Any, device: torch.device, form: IndexForm) -> None:
        self.config = config
        self.device = device
        self._form = form
        self._inputs: dict[str, _Input] = {}
        self._named: dict[str, Any] = {}
        self.name: str | None = None
        """What the current step calls the object that it makes."""

    def keep(self, made: Any) -> None:
        if self.name is not None:
            self._named[self.name] = made

    def named(self, name: str) -> Any:
        if name not in self._named:
            raise BadInputError(f"no earlier step gave the name {name!r}")
        return self._named[name]

    def slots(self, name: str, values: list[int]) -> Tensor:
        return self._indices(name, values, self._form.slot_dtype, self.device)

    def integers(self, name: str, values: list[int], dtype: str = "int64") -> Tensor:
        return self._indices(name, values, dtype, self.device)

    def with_host_copy(self, name: str, values: list[int]) -> tuple[Tensor, Tensor]:
        return self.integers(name, values), self._indices(f"{name}_cpu", values, "int64", _CPU)

    def data(self, name: str, record: TensorRecord) -> Tensor:
        content = record.tensor()
        strides = list(content.stride()) if record.strides is None else record.strides
        if record.alias_of is None:
            view = self._place(name, bits(content), strides)
        else:
            shared = self._inputs.get(record.alias_of)
            if shared is None or span(record.shape, strides) > len(shared.memory) - 2 * GUARD:
                raise BadInputError(f"{name} does not fit in an earlier argument called {record.alias_of!r}")
            view = shared.memory.as_strided(record.shape, strides, GUARD)
        if view.itemsize != content.itemsize or not torch.equal(view.cpu(), bits(content)):
            raise BadInputError(f"{name} has different values for elements that share memory")
        return view.view(content.dtype)

    def changed_input(self) -> Difference | None:
        for name, (view, memory, original) in self._inputs.items():
            if (now := memory.cpu().numpy()).tobytes() == original.tobytes():
                continue
            at = int(np.flatnonzero(now != original)[0])
            inside = (torch.arange(len(now)).as_strided(view.shape, view.stride(), GUARD) == at).nonzero()
            where = f"element {inside[0].tolist()}" if len(inside) else f"guard at offset {at - GUARD}"
            due, seen = (f"{int(side[at]) % 256**side.itemsize:#x}" for side in (original, now))
            return Difference(f"input {name}, {where}", due, seen)
        return None

    def reuse_inputs(self) -> None:
        """Overwrites them, as a caller may. An implementation that kept a view then goes wrong."""
        for given in self._inputs.values():
            given.memory.zero_()
        self.forget_inputs()

    def forget_inputs(self) -> None:
        self._inputs.clear()

    def _indices(self, name: str, values: list[int], dtype: str, device: torch.device) -> Tensor:
        """Nearly every call has some of these, so they are built in NumPy, which is several times as fast."""
        stride = self._form.stride
        original = np.full(span([len(values)], [stride]) + 2 * GUARD, INDEX_GUARD, dtype)
        original[GUARD:-GUARD:stride] = values
        return self._keep(name, original, [len(values)], [stride], device)

    def _place(self, name: str, content: Tensor, strides: list[int]) -> Tensor:
        shape = list(content.shape)
        original = torch.full((span(shape, strides) + 2 * GUARD,), DATA_GUARD, dtype=content.dtype)
        original.as_strided(shape, strides, GUARD).numpy()[...] = content.numpy()  # NumPy allows overlap.
        return self._keep(name, original.numpy(), shape, strides, self.device)

    def _keep(
        self, name: str, original: NDArray[Any], shape: list[int], strides: list[int], device: torch.device
    ) -> Tensor:
        memory = torch.from_numpy(original).to(device, copy=True)
        self._inputs[name] = _Input(memory.as_strided(shape, strides, GUARD), memory, original)
        return self._inputs[name].view
