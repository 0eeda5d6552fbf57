"""Backends of one component that crash, hang or misbehave in other ways. Load one as `tests.unruly:NAME`."""

import ctypes
import os
import time
from dataclasses import replace
from pathlib import Path

from kvconform.optimized.backend import torch_backend

MARKUP = '<img src=x onerror="document.title=1"> & </pre><script>document.title=2</script>'


def _token_only(name, device, change=lambda allocator: None):
    backend = torch_backend(device)

    def create(config):
        change(allocator := backend.create(config))
        return allocator

    return replace(backend, name=name, factories={"allocator.token": create})


def _on_clear(name, device, action):
    return _token_only(name, device, lambda allocator: setattr(allocator, "clear", action))


def sound(device):
    return _token_only("sound", device)


def segfaults(device):
    return _on_clear("segfaults", device, lambda: ctypes.string_at(0))


def hangs(device):
    return _on_clear("hangs", device, lambda: time.sleep(600))


def kills_the_device(device):
    marker = Path("device-is-dead")
    if marker.exists():
        raise RuntimeError("no answer from the card")
    return _on_clear("kills_the_device", device, lambda: (marker.touch(), os._exit(3)))


def crashes_on_import(device):
    ctypes.string_at(0)


def raises_on_import(device):
    raise ImportError("libdriver.so: cannot open shared object file")


def wrong_signature(device):
    return _token_only("wrong_signature", device, lambda allocator: setattr(allocator, "alloc", lambda: None))


def other_order(device, name="other_order"):
    """It hands out the slots of one call back to front."""

    def change(allocator):
        alloc = allocator.alloc
        allocator.alloc = lambda need_size: None if (slots := alloc(need_size)) is None else slots.flip(0)

    return _token_only(name, device, change)


def hands_out_twice(device):
    def change(allocator):
        alloc = allocator.alloc
        allocator.alloc = lambda need_size: None if (slots := alloc(need_size)) is None else slots.clamp(max=3)

    return _token_only("hands_out_twice", device, change)


def markup(device):
    return replace(other_order(device, MARKUP), warnings=[MARKUP + "\0"])
