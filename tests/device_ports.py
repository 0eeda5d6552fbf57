"""Ports whose verdict depends on the device. Load one as `tests.device_ports:NAME`."""

import torch
import triton
import triton.language as tl

from kvconform.backends import with_kernels
from kvconform.optimized.kernels.portable import KERNELS


def _paged(device, **kernels):
    return with_kernels("port", device, **kernels).only("allocator.paged")


def mixes_devices(device):
    return _paged(
        device, decode=lambda ring, lens, *rest: KERNELS.decode(ring, lens + torch.zeros_like(lens).cpu(), *rest)
    )


def uses_numpy(device):
    return _paged(device, extend=lambda *arguments: torch.from_numpy(KERNELS.extend(*arguments).numpy()))


@triton.jit
def _doubled(values):
    return values + values


@triton.autotune([triton.Config({"BLOCK": 4}), triton.Config({"BLOCK": 8})], key=[])
@triton.jit
def _copy(target, source, count, BLOCK: tl.constexpr):
    """It calls a function of its own and one of Triton's, as a vendor's kernel does."""
    item = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(source + item, mask=item < count, other=0)
    tl.store(target + item, _doubled(values) - values + values.sum() - tl.sum(values), mask=item < count)


def _through_a_kernel(device, source_device):
    def decode(*arguments):
        slots = KERNELS.decode(*arguments)
        result = torch.empty_like(slots)
        _copy[lambda meta: (triton.cdiv(len(slots), meta["BLOCK"]),)](result, slots.to(source_device), len(slots))
        return result

    return _paged(device, decode=decode)


def plain_triton(device):
    return _through_a_kernel(device, device)


def passes_host_memory(device):
    return _through_a_kernel(device, "cpu")
