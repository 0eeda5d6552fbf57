"""Retraction with `host_pool`, on whole stacks."""
