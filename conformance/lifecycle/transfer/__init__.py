"""lifecycle.transfer: two stacks, and the copies between them."""
