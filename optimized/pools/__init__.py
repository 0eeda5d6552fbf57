"""Pools that keep all layers of a buffer in one tensor, so that one launch serves them all."""

from kvconform.optimized.pools.host import HostPool
from kvconform.optimized.pools.mha import MhaPool
from kvconform.optimized.pools.mla import MlaPool
from kvconform.optimized.pools.req_to_token import ReqToTokenPool
from kvconform.optimized.pools.swa import SwaPool

CLASSES = {
    "pool.req_to_token": ReqToTokenPool,
    "pool.mha": MhaPool,
    "pool.mla": MlaPool,
    "pool.swa": SwaPool,
    "pool.host_mha": HostPool,
    "pool.host_mla": HostPool,
}
