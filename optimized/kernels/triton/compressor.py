"""The compressor's kernels in Triton."""

from kvconform.optimized.kernels.compressor import CompressorKernels
from kvconform.optimized.kernels.triton import compress_plan, compress_step

KERNELS = CompressorKernels(
    summarize=compress_plan.summarize,
    plan_prefill=compress_plan.plan_prefill,
    plan_decode=compress_plan.plan_decode,
    write=compress_step.write,
    gather=compress_step.gather,
    compress=compress_step.compress,
)
