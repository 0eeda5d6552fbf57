"""SGLang's `Req` with the contract's fields, wherever a release keeps them."""

from typing import Any, cast

from torch import Tensor

from kvconform.adapters.sglang.part import View


class _Kv(View):
    @property
    def swa_evicted_seqlen(self) -> Any:
        """From 0.5.21 on, a request has a cursor for each window."""
        kv = self.wrapped
        return kv.max_evicted_seqlen if hasattr(kv, "max_evicted_seqlen") else kv.swa_evicted_seqlen


class Request(View):
    def __init__(self, req: Any, cache: Any) -> None:
        vars(self).update(wrapped=req, kv=_Kv(req.kv), _cache=cache)

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "prefix_indices" or hasattr(self.wrapped, name):
            setattr(self.wrapped, name, value)

    @property
    def prefix_indices(self) -> Tensor:
        """From 0.5.22 on a request has only the length. The slots are in its row, or before it has one in the tree."""
        req, row = self.wrapped, self.kv.req_pool_idx
        if hasattr(req, "prefix_indices"):
            slots = req.prefix_indices
        elif row is None:
            slots = self._cache.prefix_slots(req.last_node, req.prefix_len)
        else:
            slots = self._cache.req_to_token_pool.req_to_token[row, : req.prefix_len].long()
        return cast(Tensor, slots)
