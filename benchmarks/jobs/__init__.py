"""Every job, by id. Each family lists its own in `JOBS`."""

from kvconform.benchmarks.jobs import allocators, caches, compressor, packed_pools, pools, tables, workloads

_FAMILIES = (allocators, tables, pools, packed_pools, compressor, caches, workloads)
JOBS = {job.id: job for family in _FAMILIES for job in family.JOBS}
