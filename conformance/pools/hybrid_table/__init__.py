"""allocator.mamba and pool.hybrid_req_to_token."""
