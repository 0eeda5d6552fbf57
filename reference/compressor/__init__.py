"""The DeepSeek-V4 compressor: plans that walk token by token, and the step that follows them entry by entry."""

from kvconform.reference.compressor.components import Compressor, DecodePlanner, PrefillPlanner
from kvconform.reference.compressor.plans import CompressorDecodePlan, CompressorPrefillPlan
from kvconform.reference.compressor.step import compress_forward, gather_windows

__all__ = ["CLASSES", "CompressorDecodePlan", "CompressorPrefillPlan", "compress_forward", "gather_windows"]

CLASSES = {
    "compressor.decode_plan": DecodePlanner,
    "compressor.prefill_plan": PrefillPlanner,
    "compressor.step": Compressor,
    "compressor.windows": Compressor,
}
