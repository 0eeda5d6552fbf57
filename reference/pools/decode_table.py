"""pool.decode_req_to_token: a request table with extra rows."""

from typing import Any

from kvconform.contract.pools.decode_table import DecodeReqToTokenConfig
from kvconform.reference.pools.req_to_token import ReqToTokenPool


class DecodeReqToTokenPool:
    """A plain table of `size + pre_alloc_size` rows, which takes them from the front of its free list.

    Only `size` differs from that table's, as it leaves out the extra rows.

    Rules: table.extra-rows.
    """

    def __init__(self, config: DecodeReqToTokenConfig) -> None:
        self._table = ReqToTokenPool(config.plain())
        self.size, self.pre_alloc_size = config.size, config.pre_alloc_size

    def __getattr__(self, name: str) -> Any:
        return getattr(self._table, name)


CLASSES = {"pool.decode_req_to_token": DecodeReqToTokenPool}
