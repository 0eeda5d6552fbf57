"""A tree with the records that it takes, so that timing SGLang's tree does not time the adapter's conversions."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any, NamedTuple

from torch import Tensor

from kvconform.adapters.sglang.caches import Cache
from kvconform.contract.caches import EvictParams, InsertParams, MatchPrefixParams, RadixKey


class Direct(NamedTuple):
    """A tree, and the types of its calls' arguments. The defaults are the contract's. Their fields go by keyword."""

    tree: Any
    key: Callable[..., Any] = RadixKey
    match_params: Callable[..., Any] = MatchPrefixParams
    insert_params: Callable[..., Any] = InsertParams
    evict_params: Callable[..., Any] = EvictParams
    slots_of: Callable[[Any], Tensor] = attrgetter("device_indices")
    """Gives the slots of a match."""


def direct(cache: Any) -> Direct:
    """Takes the adapter off one of SGLang's trees. Any other tree is called as the contract says."""
    if not isinstance(cache, Cache):
        return Direct(cache)
    records = cache._records
    calls = Direct(cache.wrapped, cache._key_type, records.MatchPrefixParams, records.InsertParams, records.EvictParams)
    if "device_indices" in records.MatchResult._fields:
        return calls
    return calls._replace(slots_of=lambda match: cache.prefix_slots(match.last_device_node, match.device_prefix_len))
