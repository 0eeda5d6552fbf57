"""The planners and the step, bound to a backend's kernels and a config's options, and the state pool."""

from functools import partial

import torch

from kvconform.contract.compressor import CompressorConfig, CompressStepConfig, PrefillPlanConfig
from kvconform.optimized.compressor import plans, step
from kvconform.optimized.kernels.compressor import WINDOW, CompressorKernels


class DecodePlanner:
    def __init__(self, config: CompressorConfig, *, kernels: CompressorKernels, device: torch.device) -> None:
        plan, debug = plans.CompressorDecodePlan, config.debug
        self.generate = partial(plan.generate, c128_slot_rule=config.c128_slot_rule, kernels=kernels, debug=debug)
        self.generate_legacy = partial(plan.generate_legacy, kernels=kernels, debug=debug)


class PrefillPlanner:
    def __init__(self, config: PrefillPlanConfig, *, kernels: CompressorKernels, device: torch.device) -> None:
        self.generate = partial(
            plans.CompressorPrefillPlan.generate,
            c128_slot_rule=config.c128_slot_rule,
            write_pad_rule=config.write_pad_rule,
            kernels=kernels,
            debug=config.debug,
        )
        self.generate_legacy = partial(plans.CompressorPrefillPlan.generate_legacy, kernels=kernels, debug=config.debug)


class Compressor:
    def __init__(self, config: CompressStepConfig, *, kernels: CompressorKernels, device: torch.device) -> None:
        self.CompressorDecodePlan = DecodePlanner(config, kernels=kernels, device=device)
        self.CompressorPrefillPlan = PrefillPlanner(config, kernels=kernels, device=device)
        self.compress_forward = partial(step.compress_forward, kernels=kernels, debug=config.debug)
        self.gather_windows = partial(step.gather_windows, kernels=kernels, debug=config.debug)

        ratio, window = config.compress_ratio, WINDOW[config.compress_ratio]
        num_pages = (config.size + (config.ring_size or window)) // ratio + 1
        shape = (num_pages, ratio, 2, window // ratio * config.head_dim)
        values_and_scores = torch.zeros(shape, dtype=getattr(torch, config.dtype), device=device)
        values_and_scores[-1, -1, 1] = -torch.inf
        self.kv_score_buffer = values_and_scores.flatten(2)


CLASSES = {
    "compressor.decode_plan": DecodePlanner,
    "compressor.prefill_plan": PrefillPlanner,
    "compressor.step": Compressor,
    "compressor.windows": Compressor,
}
