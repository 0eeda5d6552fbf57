"""What the slots hold."""

from kvconform.reference.pools.mha import MhaPool
from kvconform.reference.pools.mla import MlaPool
from kvconform.reference.pools.req_to_token import ReqToTokenPool

CLASSES = {"pool.req_to_token": ReqToTokenPool, "pool.mha": MhaPool, "pool.mla": MlaPool}
