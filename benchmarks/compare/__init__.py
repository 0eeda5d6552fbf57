"""`kvconform compare`: two backends timed in one process, and the first held against the speed targets."""
