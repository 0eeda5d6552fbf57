"""MLA pools with a block for each part of a row."""

from kvconform.optimized.mla_indexed.pool import MlaIndexedPool

CLASSES = {"pool.mla_indexed": MlaIndexedPool}
