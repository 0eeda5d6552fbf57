"""Every job, by id. Each module of this package lists its own in `JOBS`."""

from kvconform.benchmarks.jobs import allocators, caches, compressor, pools, tables

JOBS = {job.id: job for family in (allocators, tables, pools, compressor, caches) for job in family.JOBS}
