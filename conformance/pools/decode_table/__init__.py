"""pool.decode_req_to_token."""
