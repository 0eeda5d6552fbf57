"""The host's time for one store of the backend triton, which needs no GPU to measure.

`python -m kvconform.benchmarks.host_time` prints it. The driver's own time comes on top, and is not measured.
"""

import json
import sys
import time
import timeit
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from triton.compiler import CompiledKernel

from kvconform.benchmarks.absent_gpu import META, absent_gpu
from kvconform.benchmarks.jobs.pools import DEEPSEEK, LLAMA, PAGE, Model
from kvconform.contract import Backend

_TOKENS, _CALLS, _ROUNDS = 64, 200, 100


class HostSeconds(NamedTuple):
    ours: float
    """From the pool's method to the compiled kernel's launcher, and back."""
    with_tritons: float
    """The same with the Python that Triton's launcher runs before it calls the driver."""


def _store(model: Model, method: str, dtype: str, scales: tuple[float, ...], backend: Backend) -> Callable[[], None]:
    pool = backend.create(model.config(size=1 << 17, page_size=PAGE, dtype=dtype, layer_num=32, **model.fields))
    slots = torch.empty(_TOKENS, dtype=torch.int64, device=META)
    rows = [torch.empty(_TOKENS, *part, dtype=torch.bfloat16, device=META) for part in model.parts]
    return partial(getattr(pool, method), SimpleNamespace(layer_id=7), slots, *rows, *scales)


STORES = {
    "an MHA store": partial(_store, LLAMA, "set_kv_buffer", "bfloat16", ()),
    "an MHA store with scales and a cast": partial(_store, LLAMA, "set_kv_buffer", "float8_e4m3fn", (0.5, 0.25)),
    "an MLA store of two parts": partial(_store, DEEPSEEK, "set_mla_kv_buffer", "bfloat16", ()),
}


def host_seconds(name: str) -> HostSeconds:
    """Times one of `STORES`, after a first call that compiles. Each figure is the least of many rounds."""
    with absent_gpu() as backend:
        call = STORES[name](backend)
        call()
        with_tritons = _least(call)
        with patch.object(CompiledKernel, "__getitem__", lambda kernel, grid: _nothing):
            return HostSeconds(_least(call), with_tritons)


def _least(call: Callable[[], None]) -> float:
    return min(timeit.repeat(call, timer=time.process_time, number=_CALLS, repeat=_ROUNDS)) / _CALLS


def _nothing(*arguments: Any) -> None:
    pass


def main(as_json: bool) -> None:
    measured = {name: host_seconds(name) for name in STORES}
    if as_json:
        print(json.dumps({name: seconds.ours for name, seconds in measured.items()}))
        return
    for name, (ours, with_tritons) in measured.items():
        print(f"{name}: {ours * 1e6:.1f} µs, or {with_tritons * 1e6:.1f} µs with the Python of Triton's launcher")


if __name__ == "__main__":
    main(as_json=sys.argv[1:] == ["--json"])
