"""The pools of decode context parallelism. A case builds every rank, and gives each of them every call."""
