"""The kernels for a caller who names none."""

from functools import cache
from importlib.util import find_spec

from kvconform.optimized.kernels.compressor import CompressorKernels
from kvconform.optimized.kernels.portable import compressor as portable


@cache
def default_kernels(device_type: str) -> CompressorKernels:
    if device_type == "cuda" and find_spec("triton"):
        from kvconform.optimized.kernels.triton import compressor as triton

        return triton.KERNELS
    return portable.KERNELS
