"""`kvconform.record`: the calls on a live allocator, as a trace."""
