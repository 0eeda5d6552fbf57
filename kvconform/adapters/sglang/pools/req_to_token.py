"""SGLang's request table."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from kvconform.adapters.sglang.installation import Installation
from kvconform.adapters.sglang.part import Part, View, Wrapper, accepted, real
from kvconform.contract import ReqToTokenConfig
from kvconform.contract.pools import Cells, Request


class _Kv(View):
    """One of the suite's records under SGLang's eyes."""

    @property
    def holds_kv(self) -> bool:
        return self.req_pool_idx is not None

    @property
    def holds_mamba(self) -> bool:
        return self.mamba_pool_idx is not None

    @property
    def kv_allocated_len(self) -> int:
        """SGLang asserts that a request that comes back with a row has tokens. The table's cases allocate none."""
        return getattr(self.wrapped, "kv_allocated_len", 0) or 1

    inflight_middle_chunks = 1

    @property
    def kv(self) -> "_Kv":
        return self


def as_request(req: Any) -> _Kv:
    """Before 0.5.19 a request has the fields of its `kv` itself, so this stands for both."""
    return _Kv(real(req.kv))


class Table(Wrapper):
    def __init__(self, sglang: Installation, table: Any) -> None:
        super().__init__(table)
        self._sglang = sglang
        self._get_last_loc = sglang.find("mem_cache.allocation:get_last_loc")

    def alloc(self, reqs: Sequence[Request]) -> Any:
        return self.wrapped.alloc([as_request(req) for req in reqs])

    def free(self, req: Request) -> None:
        self.wrapped.free(as_request(req))

    def write(self, indices: Cells, values: Tensor) -> None:
        """PyTorch casts the values of a run, and not those of single cells. SGLang's callers cast these."""
        self.wrapped.write(indices, values if isinstance(indices[1], slice) else values.to(self.req_to_token.dtype))

    def get_last_loc(self, req_pool_indices: Tensor, prefix_lens: Tensor) -> Any:
        return self._get_last_loc(self.req_to_token, req_pool_indices, prefix_lens)


def arguments(sglang: Installation, cls: Any, config: ReqToTokenConfig) -> dict[str, Any]:
    width = "row_width" if accepted(cls, row_width=0) else "max_context_len"
    return {
        "size": config.size,
        width: config.max_context_len,
        "device": sglang.device.type,
        "enable_memory_saver": False,
    }


def table(sglang: Installation, cls: Any, config: ReqToTokenConfig) -> Table:
    return Table(sglang, cls(**arguments(sglang, cls, config)))


def _unobserved(sglang: Installation) -> list[str]:
    """The constructor sets it, so it is among the names that the constructor's code uses."""
    code = getattr(sglang.find(_STOCK).__init__, "__code__", None)
    return (
        ["req_generation"] if code and "req_to_token" in code.co_names and "req_generation" not in code.co_names else []
    )


ROWS = ("alloc_rows", "free_rows")
_STOCK = "mem_cache.memory_pool:ReqToTokenPool"
PARTS = {ReqToTokenConfig.component: Part(_STOCK, table, members=ROWS, unobserved=_unobserved)}
