"""allocator.token, allocator.paged and allocator.swa, and what other allocators have in common with them."""
