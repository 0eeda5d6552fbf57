"""The DeepSeek-V4 compressor: plans that walk token by token, and the step that follows them entry by entry."""

from kvconform.reference.compressor.plans import CompressorDecodePlan, CompressorPrefillPlan
from kvconform.reference.compressor.step import compress_forward, gather_windows

__all__ = ["CompressorDecodePlan", "CompressorPrefillPlan", "compress_forward", "gather_windows"]
