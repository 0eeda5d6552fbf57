"""Synthetic conversations, as `kvconform workload` replays them."""

from array import array
from collections import deque
from dataclasses import asdict
from itertools import islice

from kvconform.adapters.sglang.caches.direct import direct
from kvconform.benchmarks.job import Job, Trial, create, require
from kvconform.contract import Backend
from kvconform.contract.caches.configs import RadixConfig
from kvconform.contract.lifecycle import LifecycleConfig
from kvconform.scheduling.requests import Request, synthetic_requests
from kvconform.workload import prefill, serve

PAGE, LONGEST = 64, 8192


def whole_pages(request: Request, page_size: int = PAGE) -> "array[int]":
    tokens = request.prompt()
    del tokens[len(tokens) // page_size * page_size :]
    return tokens


def _prefill_only(backend: Backend, size: int) -> Trial:
    """The pool holds about a third of the new tokens, so most requests evict."""
    cache = create(backend, RadixConfig(size=max(size << 10, LONGEST), page_size=PAGE))
    calls = direct(cache)
    prompts = [whole_pages(request) for _, request in islice(synthetic_requests(0, LONGEST), size)]

    def restore() -> None:
        cache.reset()
        cache.token_to_kv_pool_allocator.clear()

    return Trial(lambda: [prefill(calls, tokens)[:3] for tokens in prompts], restore=restore)


def _serve(backend: Backend, size: int) -> Trial:
    """The time includes the suite's scheduler, and building the stack."""
    config = LifecycleConfig(size=1 << 15, page_size=PAGE, max_requests=8, max_context_len=LONGEST)
    require(backend, config)
    requests = list(islice(synthetic_requests(0, LONGEST // 4), size))
    return Trial(lambda: deque(serve(requests, config, backend), 1), lambda last: asdict(last[0]) | {"seconds": None})


JOBS = [
    Job("workload/prefill-only", "prefill {} requests on a tree, page 64", 100, _prefill_only),
    Job("workload/serve", "prefill and decode {} requests through the scheduler", 24, _serve),
]
