"""SGLang's request table."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from kvconform.adapters.sglang.installation import Installation
from kvconform.adapters.sglang.part import Part, Wrapper
from kvconform.contract import ReqToTokenConfig
from kvconform.contract.pools import Cells, Request


class _View:
    """One of the suite's records under SGLang's eyes. Writes go to the record."""

    def __init__(self, record: Any) -> None:
        vars(self)["record"] = record

    def __getattr__(self, name: str) -> Any:
        return getattr(self.record, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.record, name, value)


class _Kv(_View):
    @property
    def holds_kv(self) -> bool:
        return self.req_pool_idx is not None

    @property
    def holds_mamba(self) -> bool:
        return self.mamba_pool_idx is not None

    @property
    def kv_allocated_len(self) -> int:
        """SGLang asserts that a request that comes back with a row has tokens. The table's cases allocate none."""
        return getattr(self.record, "kv_allocated_len", 0) or 1


class RequestView(_View):
    @property
    def kv(self) -> _Kv:
        return _Kv(self.record.kv)


class Table(Wrapper):
    def __init__(self, sglang: Installation, table: Any) -> None:
        super().__init__(table)
        self._get_last_loc = sglang.find("mem_cache.allocation:get_last_loc")

    def alloc(self, reqs: Sequence[Request]) -> Any:
        return self.wrapped.alloc([RequestView(req) for req in reqs])

    def free(self, req: Request) -> None:
        self.wrapped.free(RequestView(req))

    def write(self, indices: Cells, values: Tensor) -> None:
        """PyTorch casts the values of a run, and not those of single cells. SGLang's callers cast these."""
        self.wrapped.write(indices, values if isinstance(indices[1], slice) else values.to(self.req_to_token.dtype))

    def get_last_loc(self, req_pool_indices: Tensor, prefix_lens: Tensor) -> Any:
        return self._get_last_loc(self.req_to_token, req_pool_indices, prefix_lens)


def arguments(sglang: Installation, config: ReqToTokenConfig) -> dict[str, Any]:
    width = "max_context_len" if sglang.version.major < 1 else "row_width"
    return {
        "size": config.size,
        width: config.max_context_len,
        "device": sglang.device.type,
        "enable_memory_saver": False,
    }


def table(sglang: Installation, cls: Any, config: ReqToTokenConfig) -> Table:
    return Table(sglang, cls(**arguments(sglang, config)))


PARTS = {ReqToTokenConfig.component: Part("mem_cache.memory_pool:ReqToTokenPool", table)}
