"""Ports whose verdict is easy to get wrong. Load one as `tests.verdict_ports:NAME`."""

import ctypes
import os
import signal
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
import triton.language as tl

from kvconform.backends import with_kernels
from kvconform.engine.errors import UnsupportedError
from kvconform.optimized.kernels import portable
from kvconform.optimized.kernels.portable import compressor
from kvconform.optimized.kernels.triton import compressor as triton_compressor
from kvconform.optimized.kernels.triton.jit import Function

SMALL = "compressor.windows"
"""A component with a kernel and few cases, so that a whole run of it is quick."""
TOKEN = "allocator.token"


def _no_store(*_):
    pass


def _gather(*arguments):
    compressor.KERNELS.gather(*arguments)


@Function
def _touch(target, COUNT: tl.constexpr):
    tl.store(target, COUNT)


def _token(device, **methods):
    """Each of `methods` replaces one of the token allocator's, and gets the original as its first argument."""
    base = with_kernels("port", device).only(TOKEN)

    def build(config, **parts):
        allocator = base.create(config, **parts)
        vars(allocator).update({name: partial(new, getattr(allocator, name)) for name, new in methods.items()})
        return allocator

    return base.with_class(TOKEN, build)


def _shifted(alloc, count):
    return None if (slots := alloc(count)) is None else slots + 1


def borrowed(device):
    return with_kernels("port", device).only(SMALL)


def honest(device):
    if "PORT_HAS_NO_DRIVER" in os.environ:
        raise ImportError("libport.so: cannot open shared object file")
    return replace(with_kernels("port", device, compressor_gather=_gather).only(SMALL), version="2.1", driver="r535")


def idle_kernel(device):
    return with_kernels("port", device, compressor_gather=_gather, store=_no_store).only(SMALL)


def idle_class(device):
    return with_kernels("port", device).with_class(TOKEN, dict).only(SMALL)


def unreachable_component(device):
    return replace(with_kernels("port", device).only(SMALL, TOKEN), page_sizes=(16, 256))


def interpreted_in_secret(device):
    gather = triton_compressor.KERNELS.gather
    return with_kernels("port", device, compressor_gather=lambda *arguments: gather(*arguments)).only(SMALL)


def stores_nothing(device):
    backend = with_kernels("port", device, store=_no_store).only("pool.mha", "pool.mla")
    return replace(backend, dtypes=(torch.float16, torch.bfloat16))


def narrow(device):
    backend = with_kernels("port", device).only("pool.mla")
    limits = {"page_sizes": (128,), "dtypes": ("bfloat16",), "left_out": [("pool.mla", "move_kv_cache")]}
    return replace(backend, keeps_padding_slot=False, checks_calls=False, **limits)


def narrow_and_deaf_to_transfers(device):
    """Only a story at page size 4 asks whether the getters wait for their layer."""
    base = narrow(device)

    def build(config):
        pool = base.create(config)
        pool.register_layer_transfer_counter = lambda counter: None
        return pool

    return base.with_class("pool.mla", build)


def waits(device):
    def decode(ring, seq_lens, *rest):
        seq_lens.tolist()
        return portable.KERNELS.decode(ring, seq_lens, *rest)

    return with_kernels("port", device, decode=decode).only("allocator.paged")


def waits_against_its_word(device):
    return replace(waits(device), never_waits={"allocator.paged": ("alloc_decode",)})


def many_variants(device):
    def extend(*arguments):
        slots = portable.KERNELS.extend(*arguments)
        _touch.launch((1,), torch.zeros(1, dtype=torch.int64), COUNT=len(slots))
        return slots

    return with_kernels("port", device, extend=extend).only("allocator.paged")


def many_variants_against_its_word(device):
    return replace(many_variants(device), watched_kernels=True)


def sound(device):
    return _token(device)


def without_clear(device):
    return replace(sound(device), left_out=[(TOKEN, "clear")])


def without_groups(device):
    return replace(sound(device), left_out=[(TOKEN, "free_group_begin"), (TOKEN, "free_group_end")])


def dodges_clear(device):
    def clear(_):
        raise UnsupportedError("not today")

    return _token(device, clear=clear)


def one_off(device):
    return _token(device, alloc=_shifted)


def one_off_and_never_frees(device):
    return _token(device, alloc=_shifted, free=lambda free, slots: None)


def never_clears(device):
    return _token(device, clear=lambda clear: None)


def wrong_at_first(device):
    wrong = [_shifted]
    return _token(device, alloc=lambda alloc, count: wrong.pop()(alloc, count) if wrong else alloc(count))


def crashes(device):
    return _token(device, alloc=lambda alloc, count: ctypes.string_at(0))


def refuses(device):
    return _token(device, alloc=lambda alloc, count: None)


def refuses_too_late(device):
    """When there is too little room, it takes one slot before it refuses."""

    def alloc(real, count):
        if (slots := real(count)) is None:
            real(1)
        return slots

    return _token(device, alloc=alloc)


def names_a_file(device):
    def alloc(*_):
        raise RuntimeError(f"no firmware in {Path('lib/chip.bin').absolute()}")

    return _token(device, alloc=alloc)


def is_terminated(device):
    """With `--in-process`, the signal goes to the run."""
    return _token(device, clear=lambda clear: signal.raise_signal(signal.SIGTERM))


class Stub:
    def __init__(self, config, kvcache=None):
        self.size, self.page_size = config.size, 1

    def alloc(self, need_size):
        return None


def lacks_members(device):
    return replace(sound(device).with_class(TOKEN, Stub), left_out=[(TOKEN, "free_segments")])
