"""The request table of SGLang's decode server."""

from typing import Any

from kvconform.adapters.sglang.installation import Installation
from kvconform.adapters.sglang.part import Part
from kvconform.adapters.sglang.pools.req_to_token import Table, arguments
from kvconform.contract.pools.decode_table import DecodeReqToTokenConfig

_STOCK = "disaggregation.decode:DecodeReqToTokenPool"
_PLAIN = "mem_cache.memory_pool:ReqToTokenPool"


def decode_table(sglang: Installation, cls: Any, config: DecodeReqToTokenConfig) -> Table:
    keywords = arguments(sglang, cls, config.plain()) | {"size": config.size, "pre_alloc_size": config.pre_alloc_size}
    return Table(sglang, cls(**keywords))


def _obstacle(sglang: Installation) -> str | None:
    """This class is no subclass of the plain table, and got some of that table's members only later."""
    if not (sglang.has(_STOCK) and sglang.has(_PLAIN)):
        return None
    if _counts_generations(sglang.find(_STOCK)) or not _counts_generations(sglang.find(_PLAIN)):
        return None
    return "this SGLang's decode table has no req_generation, though its plain table has"


def _counts_generations(cls: Any) -> bool:
    return "req_generation" in getattr(getattr(cls.__init__, "__code__", None), "co_names", ())


PARTS = {DecodeReqToTokenConfig.component: Part(_STOCK, decode_table, obstacle=_obstacle)}
