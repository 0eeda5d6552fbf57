"""allocator.unified_swa."""
