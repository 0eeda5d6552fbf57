"""The pools, which hold each slot's KV data, and the request tables, which hold each request's slots."""
