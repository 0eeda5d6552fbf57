"""The DeepSeek-V4 compressor. A plan's cost follows its entries: each row works out which token it stands for."""

from kvconform.optimized.compressor.plans import CompressorDecodePlan, CompressorPrefillPlan
from kvconform.optimized.compressor.step import compress_forward, gather_windows

__all__ = ["CompressorDecodePlan", "CompressorPrefillPlan", "compress_forward", "gather_windows"]
