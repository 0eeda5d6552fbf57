"""The rules of the MLA pool with an index-K buffer. It keeps those of the other KV pools too."""

from kvconform.contract.rules import Rule

INDEX_K = Rule("pool.index-k", "Index-K rows are stored in their slots in the pool's dtype, with no scales.")
SPLIT_VIEWS = Rule(
    "pool.split-views", "Latent, rope and index-K getters give `[pages, page_size, 1, width]` in the pool's dtype."
)
