"""Streaming sessions: the lifecycle, with rows that outlive their requests."""
