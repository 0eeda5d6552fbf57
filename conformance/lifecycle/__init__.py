"""The request lifecycle, over a whole stack: allocator, request table, KV pool and cache."""
