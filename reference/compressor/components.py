"""The planners and the step with a config's options filled in, and the state pool."""

import math
from functools import partial

import torch

from kvconform.contract.compressor import CompressorConfig, CompressStepConfig, PrefillPlanConfig
from kvconform.reference.compressor import plans, step
from kvconform.reference.compressor.layouts import window_of


class DecodePlanner:
    """The functions that make decode plans, with the config's options filled in."""

    def __init__(self, config: CompressorConfig) -> None:
        self.generate = partial(plans.CompressorDecodePlan.generate, c128_slot_rule=config.c128_slot_rule)
        self.generate_legacy = plans.CompressorDecodePlan.generate_legacy


class PrefillPlanner:
    """The functions that make prefill plans, with the config's options filled in."""

    def __init__(self, config: PrefillPlanConfig) -> None:
        self.generate = partial(
            plans.CompressorPrefillPlan.generate,
            c128_slot_rule=config.c128_slot_rule,
            write_pad_rule=config.write_pad_rule,
        )
        self.generate_legacy = plans.CompressorPrefillPlan.generate_legacy


class Compressor:
    """A state pool, the compress step, and the planners whose plans the step takes. Rules: compressor.state-pool."""

    def __init__(self, config: CompressStepConfig) -> None:
        self.CompressorDecodePlan = DecodePlanner(config)
        self.CompressorPrefillPlan = PrefillPlanner(config)
        self.compress_forward = step.compress_forward
        self.gather_windows = step.gather_windows

        ratio = config.compress_ratio
        ring_size = config.ring_size or window_of(ratio)
        num_pages = math.ceil((config.size + ring_size + 1) / ratio)
        row_size = (4 if ratio == 4 else 2) * config.head_dim
        self.kv_score_buffer = torch.zeros(num_pages, ratio, row_size, dtype=getattr(torch, config.dtype))
        self.kv_score_buffer[-1, -1, row_size // 2 :] = -math.inf


CLASSES = {
    "compressor.decode_plan": DecodePlanner,
    "compressor.prefill_plan": PrefillPlanner,
    "compressor.step": Compressor,
    "compressor.windows": Compressor,
}
