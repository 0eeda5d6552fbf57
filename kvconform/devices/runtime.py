"""What `torch.cuda` or `torch.npu` offers on a simulated device. Work is done when it is asked for, on any stream."""

import threading
import time
from contextlib import nullcontext
from typing import Any

import torch

from kvconform.devices.counts import note


class Event:
    def __init__(self, *_: Any, **__: Any) -> None:
        self._time = 0.0

    def record(self, stream: "Stream | None" = None) -> None:
        self._time = time.perf_counter()

    def wait(self, stream: "Stream | None" = None) -> None:
        """The stream has nothing to wait for."""

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        note("waits", "`synchronize` of an event")

    def elapsed_time(self, end_event: "Event") -> float:
        return 1000 * (end_event._time - self._time)


class Stream:
    def __init__(self, device: Any = None, *_: Any, **__: Any) -> None:
        self.device = device

    def __enter__(self) -> "Stream":
        _CURRENT.streams = (*_CURRENT.streams, self)
        return self

    def __exit__(self, *_: object) -> None:
        _CURRENT.streams = _CURRENT.streams[:-1]

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event: Event) -> None:
        event.wait(self)

    def wait_stream(self, stream: "Stream") -> None:
        self.wait_event(stream.record_event())

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        note("waits", "`synchronize` of a stream")


class _Current(threading.local):
    streams: tuple[Stream, ...] = (Stream(),)
    """The default stream, and then those that this thread has entered."""


_CURRENT = _Current()


def accelerator_members(device: torch.device) -> dict[str, Any]:
    """Gives the stand-ins for members of `torch.accelerator`."""
    return {
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "current_accelerator": lambda check_available=False: device,
        "current_device_index": lambda: 0,
        "set_device_index": lambda index: None,
        "current_stream": lambda device=None: _CURRENT.streams[-1],
        "synchronize": lambda device=None: note("waits", "`synchronize` of the device"),
    }


def device_members(device: torch.device, model: str) -> dict[str, Any]:
    """Gives the stand-ins for members of the device's own module."""
    shared = accelerator_members(device)
    return {name: shared[name] for name in ("is_available", "device_count", "current_stream", "synchronize")} | {
        "Event": Event,
        "Stream": Stream,
        "current_device": lambda: 0,
        "default_stream": lambda device=None: _CURRENT.streams[0],
        "device": lambda device: nullcontext(),
        "empty_cache": lambda: None,
        "get_device_name": lambda device=None: model,
        "is_current_stream_capturing": lambda: False,
        "set_device": lambda device: None,
        "stream": lambda stream: stream or nullcontext(),
    }
