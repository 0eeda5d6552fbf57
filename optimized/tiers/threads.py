"""Background work on real threads, and on copy streams where the device has them."""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch

from kvconform.contract.tiers import LANES, Job, Lane

T = TypeVar("T")


class Threads:
    """A thread for each lane. It starts with the lane's first job, and ends when this object is collected."""

    def __init__(self, device: torch.device) -> None:
        self._executors = {lane: ThreadPoolExecutor(1, f"kvconform-{lane}") for lane in LANES}
        self._device, self._module = device, torch.get_device_module(device)
        copying = () if device.type == "cpu" else ("writes", "loads")
        self._streams = {lane: self._module.Stream(device) for lane in copying}

    def submit(self, lane: Lane, work: Callable[[], T]) -> Job[T]:
        if lane not in self._streams:
            return self._executors[lane].submit(work)
        # The caller's stream may still be computing these slots, or writing to them for their last owner.
        after = self._module.current_stream(self._device).record_event()
        return self._executors[lane].submit(self._on_stream, self._streams[lane], after, work)

    def _on_stream(self, stream: Any, after: Any, work: Callable[[], T]) -> T:
        """Runs a job on its stream and waits for it.

        That keeps the job's tensors alive, and holds up only this lane.
        """
        stream.wait_event(after)
        with self._module.stream(stream):
            result = work()
        stream.synchronize()
        return result


class Queue:
    """Entries that wait for a job each. A lane finishes its jobs in order, so no finished job is asked twice."""

    def __init__(self) -> None:
        self._running: deque[tuple[Job[Any] | None, Callable[[], None]]] = deque()
        self._finished: deque[tuple[Job[Any] | None, Callable[[], None]]] = deque()

    def put(self, job: Job[Any] | None, handler: Callable[[], None]) -> None:
        self._running.append((job, handler))

    def join_last(self, count: int) -> None:
        """Makes one entry of the last `count` that were put since the latest poll."""
        entries = [self._running.pop() for _ in range(count)][::-1]

        def handle_all() -> None:
            for job, handler in entries:
                if job is not None:
                    job.result()
                handler()

        self.put(entries[-1][0], handle_all)

    def poll(self) -> int:
        while self._running and ((job := self._running[0][0]) is None or job.done()):
            self._finished.append(self._running.popleft())
        return len(self._finished)

    def wait(self) -> None:
        for job, _ in self._running:
            if job is not None:
                job.result()

    def handle(self, count: int) -> None:
        """Calls the handlers of the first `count` finished entries.

        A job's error is raised here, on the cache's thread.
        """
        for _ in range(count):
            job, handler = self._finished.popleft()
            if job is not None:
                job.result()
            handler()


class LayerCounter:
    """What a pool's getters wait on, from any thread. It asks every pending load, as an earlier one may have failed."""

    def __init__(self) -> None:
        self.loads: tuple[Sequence[Job[None]], ...] = ()
        """The jobs of each load that has not been handled, by layer. It is replaced, and never changed."""

    def wait_until(self, layer: int, /) -> None:
        for jobs in self.loads:
            jobs[layer].result()
