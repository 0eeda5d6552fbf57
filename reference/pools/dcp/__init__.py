"""The pools of one rank under decode context parallelism."""
