"""The pools, which hold each slot's KV data, and the request tables, which hold each request's slots."""

from kvconform.reference.pools.dsa import DsaPool
from kvconform.reference.pools.dsv4 import Dsv4Pool
from kvconform.reference.pools.hisparse import HiSparseC4Pool, HiSparseDsaPool
from kvconform.reference.pools.host import HostPool
from kvconform.reference.pools.hybrid_table import HybridReqToTokenPool
from kvconform.reference.pools.mha import MhaPool
from kvconform.reference.pools.mla import MlaPool
from kvconform.reference.pools.mla_indexed import MlaIndexedPool
from kvconform.reference.pools.pages import Dsv4KvPool, IndexPool
from kvconform.reference.pools.req_to_token import ReqToTokenPool
from kvconform.reference.pools.swa import SwaPool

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
