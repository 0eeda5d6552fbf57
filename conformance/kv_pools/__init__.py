"""pool.mha and pool.mla, and what other KV pools have in common with them."""
