"""allocator.hisparse and allocator.hisparse_dsv4."""
