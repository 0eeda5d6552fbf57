"""A small server's side of the memory layer: the requests of a workload, and the scheduler that runs them."""
