"""Every job, by id. Each module of this package lists its own in `JOBS`."""

from kvconform.benchmarks.job import Job
from kvconform.contract.discovery import modules_of

JOBS: dict[str, Job] = {job.id: job for module in modules_of(__name__) for job in getattr(module, "JOBS", ())}
