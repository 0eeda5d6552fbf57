"""The MLA pool with latent, rope and index-K buffers."""

from kvconform.reference.mla_indexed.pool import MlaIndexedPool

CLASSES = {"pool.mla_indexed": MlaIndexedPool}
