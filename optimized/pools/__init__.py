"""Pools that keep all layers of a buffer in one tensor, so that one launch serves them all."""

from kvconform.optimized.pools.dsa import DsaPool
from kvconform.optimized.pools.dsv4 import Dsv4Pool
from kvconform.optimized.pools.hisparse import HiSparseC4Pool, HiSparseDsaPool
from kvconform.optimized.pools.host import HostPool
from kvconform.optimized.pools.hybrid_table import HybridReqToTokenPool
from kvconform.optimized.pools.mha import MhaPool
from kvconform.optimized.pools.mla import MlaPool
from kvconform.optimized.pools.mla_indexed import MlaIndexedPool
from kvconform.optimized.pools.pages import Dsv4KvPool, IndexPool
from kvconform.optimized.pools.req_to_token import ReqToTokenPool
from kvconform.optimized.pools.swa import SwaPool

CLASSES = {
    "pool.req_to_token": ReqToTokenPool,
    "pool.mha": MhaPool,
    "pool.mla": MlaPool,
    "pool.swa": SwaPool,
    "pool.dsa": DsaPool,
    "pool.dsv4": Dsv4Pool,
    "pool.dsv4_kv": Dsv4KvPool,
    "pool.dsv4_index": IndexPool,
    "pool.hisparse_dsa": HiSparseDsaPool,
    "pool.hisparse_c4": HiSparseC4Pool,
    "pool.host_mha": HostPool,
    "pool.host_mla": HostPool,
    "pool.hybrid_req_to_token": HybridReqToTokenPool,
    "pool.mla_indexed": MlaIndexedPool,
}
