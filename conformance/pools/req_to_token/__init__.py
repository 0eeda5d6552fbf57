"""pool.req_to_token."""
