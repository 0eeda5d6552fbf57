"""Calls that were made, as a trace: those on a live allocator for `kvconform.record`, and those of a workload."""
