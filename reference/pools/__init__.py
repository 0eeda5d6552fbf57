"""What the slots hold."""

from kvconform.reference.pools.host import HostPool
from kvconform.reference.pools.mha import MhaPool
from kvconform.reference.pools.mla import MlaPool
from kvconform.reference.pools.req_to_token import ReqToTokenPool
from kvconform.reference.pools.swa import SwaPool

CLASSES = {
    "pool.req_to_token": ReqToTokenPool,
    "pool.mha": MhaPool,
    "pool.mla": MlaPool,
    "pool.swa": SwaPool,
    "pool.host_mha": HostPool,
    "pool.host_mla": HostPool,
}
