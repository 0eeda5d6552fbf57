"""Backends with one planted bug each, on top of the Triton kernels. Load one as `tests.broken:NAME`."""

from dataclasses import replace

import torch

from kvconform.optimized.backend import assemble
from kvconform.optimized.kernels import triton


def _with(name, device, **kernels):
    return replace(assemble(name, replace(triton.KERNELS, **kernels), device, "interpreted"), never_waits={})


def index_off(device):
    """In a batch, the last request continues its page one slot too far."""

    def extend(ring, plan, last_loc, mapping):
        slots = triton.KERNELS.extend(ring, plan, last_loc, mapping)
        if len(last_loc) > 1 and plan.prefix_lens[-1] % ring.page_size:
            slots[plan.token_starts[-1] :][:1] += 1
        return slots

    return _with("index_off", device, extend=extend)


def stray_byte(device):
    """A store flips one bit in the first byte after its highest slot."""

    def store(buffer, slots, rows, scale):
        triton.KERNELS.store(buffer, slots, rows, scale)
        buffer.view(torch.uint8)[0, slots.max() + 1 :][:1, 0, 0] ^= 1

    return _with("stray_byte", device, store=store)


def scales_in_place(device):
    def store(buffer, slots, rows, scale):
        triton.KERNELS.store(buffer, slots, rows if scale is None else rows.copy_(rows.float() / scale), None)

    return _with("scales_in_place", device, store=store)


def rounds_once(device):
    def store(buffer, slots, rows, scale):
        triton.KERNELS.store(buffer, slots, rows if scale is None else rows.float(), scale)

    return _with("rounds_once", device, store=store)


def reuses_its_result(device):
    scratch = torch.empty(1 << 16, dtype=torch.int64, device=device)

    def decode(ring, seq_lens, last_loc, mapping):
        return scratch[: len(seq_lens)].copy_(triton.KERNELS.decode(ring, seq_lens, last_loc, mapping))

    return _with("reuses_its_result", device, decode=decode)


def narrow_indices(device):
    def extend(*arguments):
        return triton.KERNELS.extend(*arguments).int()

    return _with("narrow_indices", device, extend=extend)


def raises(device):
    def release(*_):
        raise RuntimeError("device lost")

    return _with("raises", device, release=release)


def token_only(device):
    backend = _with("token_only", device)
    return replace(backend, factories={"allocator.token": backend.factories["allocator.token"]})
