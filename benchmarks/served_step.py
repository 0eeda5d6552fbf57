"""Times SGLang's own allocation and release functions over its stock classes, and over the served ones.

Run `python -m kvconform.benchmarks.served_step` where SGLang is installed. It starts no engine. The page size is 1, as
SGLang's paged decode has only a Triton kernel, which a CPU interprets.
"""

import time
from array import array
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial, wraps
from itertools import count
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

from kvconform.adapters.sglang.part import Wrapper, real
from kvconform.backends import load_backend
from kvconform.benchmarks.compare.rivals import without_interpreter
from kvconform.contract import Backend
from kvconform.contract.lifecycle import LifecycleConfig
from kvconform.contract.profiles import with_profile
from kvconform.live.hooks import find

REQUESTS, SHARED, PROMPT, OUTPUT = 256, 256, 1024, 64
"""Four requests end in each step, and four take their place."""
STEPS, WARM_UP = 300, 150
CONFIG = LifecycleConfig(size=1 << 18, page_size=1, max_requests=REQUESTS, max_context_len=PROMPT + OUTPUT)

_TIMED = {
    "managers.schedule_batch:Req": ("init_next_round_input",),
    "mem_cache.allocation": ("alloc_for_extend", "alloc_for_decode"),
    "mem_cache.common": ("checkpoint_kv_cache", "maybe_cache_unfinished_req", "release_kv_cache"),
}


class _ServedTree(Wrapper):
    def prefix_slots(self, node: Any, length: int) -> Any:
        return self.wrapped.path_device_indices(node)[:length]


def _served_tree(stock: Any, backend: Backend) -> _ServedTree:
    """Builds what `kvconform.live.serving` builds for a server that is not watched."""
    from kvconform.live import served, served_tree

    allocator, table = backend.create(CONFIG.allocator()), backend.create(CONFIG.table())
    config = with_profile(CONFIG.prefix_cache(), backend.profile)
    params = SimpleNamespace(
        token_to_kv_pool_allocator=served.Allocator(allocator, real(stock.token_to_kv_pool_allocator)),
        req_to_token_pool=served.Table(table, real(stock.req_to_token_pool)),
        page_size=CONFIG.page_size,
        disable=False,
        enable_metrics=False,
    )
    tree = backend.create(config, token_to_kv_pool_allocator=allocator, req_to_token_pool=table)
    return _ServedTree(served_tree.Tree(tree, config, params))


class _Scheduler:
    def __init__(self, calls: Any) -> None:
        self._calls, self._tree, self._tokens = calls, calls.tree_cache, count(SHARED, PROMPT)
        self._running: list[Any] = []
        self.seconds = defaultdict[str, float](float)

    def step(self) -> None:
        calls, tree, allocator = self._calls, self._tree, self._tree.token_to_kv_pool_allocator
        new = [calls.new_request(self._prompt()) for _ in range(REQUESTS // OUTPUT)]
        for req in new:
            calls.admit(req, tree)
        calls.alloc_for_extend(new, [PROMPT] * len(new), tree)
        for req in new:
            calls.maybe_cache_unfinished_req(req, tree)
        self._running += new
        for req in self._running:
            req.output_ids.append(1)
        calls.alloc_for_decode(self._running, tree)
        allocator.free_group_begin()
        while len(self._running[0].output_ids) == OUTPUT:
            calls.release_kv_cache(self._running.pop(0), tree)
        self.timed(allocator.free_group_end)()

    def _prompt(self) -> "array[int]":
        first = next(self._tokens)
        return array("q", [*range(SHARED), *range(first, first + PROMPT - SHARED)])

    def timed(self, function: Callable[..., Any], name: str = "free_group_end") -> Callable[..., Any]:
        @wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            start = time.process_time()
            result = function(*args, **kwargs)
            self.seconds[name] += time.process_time() - start
            return result

        return call

    def timed_step(self) -> None:
        with ExitStack() as stack:
            for place, names in _TIMED.items():
                for name in filter(partial(hasattr, owner := find(place)), names):
                    stack.enter_context(patch.object(owner, name, self.timed(getattr(owner, name), name)))
            self.step()


def main() -> None:
    sglang = load_backend("sglang", "cpu")
    stock, served = sglang.create(CONFIG), sglang.create(CONFIG)
    served.tree_cache = _served_tree(served.tree_cache, replace(load_backend("torch", "cpu"), profile=sglang.profile))
    schedulers = _Scheduler(stock), _Scheduler(served)
    as_on_a_cpu = patch.object(find("mem_cache.allocation"), "support_triton", lambda _: False, create=True)
    with without_interpreter(sglang), as_on_a_cpu:
        for step in range(WARM_UP + STEPS):
            for scheduler in schedulers:
                if step == WARM_UP:
                    scheduler.seconds.clear()
                scheduler.timed_step()
    if len({each.tree_cache.evictable_size() for each in (stock, served)}) > 1:
        raise SystemExit("the two trees hold different numbers of tokens")
    print(f"{sglang.profile}, {REQUESTS} requests, microseconds of CPU for a step: stock, served")
    for name in schedulers[0].seconds:
        print(f"{name:28}", *(f"{each.seconds[name] / STEPS * 1e6:7.0f}" for each in schedulers))
    print(f"{'all':28}", *(f"{sum(each.seconds.values()) / STEPS * 1e6:7.0f}" for each in schedulers))


if __name__ == "__main__":
    main()
