"""Faults against the rules that hold for every call and every kernel."""

import os
import threading
from dataclasses import replace
from typing import Any

import torch

from kvconform.faults.fault import Call, against, configured, then

_SCRATCH = torch.empty(0, dtype=torch.int64)


def _raises(call: Call) -> None:
    raise RuntimeError("device lost")


def _moves_in_one_launch(call: Call) -> None:
    from kvconform.optimized.kernels.triton import transfer

    buffer, targets, sources = call.args
    pages: Any = buffer.unsqueeze(2)
    transfer.copy(transfer.Rows(pages, targets), transfer.Rows(pages, sources), True)  # type: ignore[attr-defined]


# fmt: off
FAULTS = [
    against("call.completes", "allocator.token", "A free raises.", free=_raises),
    against("call.illegal-refused", "allocator.token", "`debug` has no effect.", new=configured(debug=False)),
    against("call.inputs-unchanged", "allocator.token", "A free zeroes its argument.",
        free=then(lambda call, _: call[0].zero_())),
    against("call.results-last", "allocator.token", "Every result is a view of one scratch tensor.",
        kernel__take=lambda call: _SCRATCH.resize_(1 << 16)[: call[1]].copy_(call())),
    against("call.no-crash", "allocator.token", "An allocation ends the process.", alloc=lambda _: os._exit(1)),
    against("call.in-time", "allocator.token", "An allocation never ends.", alloc=lambda _: threading.Event().wait()),
    replace(against("kernel.any-order", "pool.mha", "A move shares its rows out among one launch's instances.",
        kernel__move=_moves_in_one_launch), base="triton", near="sweep/batch-sizes"),
]
# fmt: on
