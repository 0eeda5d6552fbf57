"""DeepSeek-V4's plans and its compress step: head size 512, window pages of 256 tokens."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kvconform.benchmarks.job import Job, Trial, create
from kvconform.benchmarks.jobs.inputs import floats, lengths, scattered_slots
from kvconform.conformance.compressor.outputs import Finished, Output, exact_rows
from kvconform.contract import Backend
from kvconform.contract.compressor import CompressStepConfig, DecodePlanConfig, PrefillPlanConfig

HEAD_DIM, PAGE, CONTEXT = 512, 256, 512


def _fields(ratio: int) -> dict[str, Any]:
    return {"compress_ratio": ratio, "layout": "paged", "swa_page_size": PAGE, "ring_size": max(ratio, 8)}


def _plan_call(planner: Any, ratio: int, size: int, decode: bool, device: torch.device) -> Callable[[], Any]:
    """Each request has `CONTEXT` slots. A prefill adds the second half of them."""
    table = (scattered_slots(size * CONTEXT, size * CONTEXT, PAGE) - PAGE).view(size, CONTEXT)
    tables = (table.to(device, torch.int32), torch.arange(size * CONTEXT, device=device))
    rows, sizes = torch.arange(size, device=device), (PAGE, _fields(ratio)["ring_size"])
    if decode:
        seq_lens = 128 + 3 * (rows % 64)  # At any size, the same share of the requests finishes a row.
        return partial(planner.generate, ratio, rows, *tables, seq_lens, *sizes)
    seq_lens, extend_lens = lengths(CONTEXT // 2, CONTEXT, size), torch.full([size], CONTEXT // 2)
    return partial(planner.generate, ratio, rows, seq_lens, extend_lens, *tables, *sizes, size * CONTEXT // 2)


def _plan(ratio: int, decode: bool, backend: Backend, size: int) -> Trial:
    planner = create(backend, (DecodePlanConfig if decode else PrefillPlanConfig)(**_fields(ratio)))
    call = _plan_call(planner, ratio, size, decode, backend.device)
    return Trial(call, lambda plan: plan.plan_d if decode else [plan.plan_c, plan.plan_w])


def _step(ratio: int, decode: bool, backend: Backend, size: int) -> Trial:
    fields, device, window = _fields(ratio), backend.device, max(ratio, 8)
    num_slots = size * fields["ring_size"] * (CONTEXT // PAGE if ratio == 4 else 1)
    compressor = create(backend, CompressStepConfig(**fields, size=num_slots, head_dim=HEAD_DIM))
    planner = compressor.CompressorDecodePlan if decode else compressor.CompressorPrefillPlan
    plan, pool = _plan_call(planner, ratio, size, decode, device)(), compressor.kv_score_buffer
    tokens = floats(size if decode else size * CONTEXT // 2, pool.shape[-1], dtype=torch.float32)
    ape = floats(window, HEAD_DIM, dtype=torch.float32, seed=1)
    before = floats(*pool.shape, dtype=torch.float32, seed=2)
    restore = partial(pool.copy_, before.to(device))
    restore()

    def observe(out: Tensor) -> dict[str, Any]:
        finished = Finished.of(plan, decode, window)
        exact, largest = exact_rows(finished, pool.cpu() if decode else before, tokens, ape)
        return {"pool": pool, "output": Output(out.cpu()[finished.places], exact_rows=exact, largest_values=largest)}

    arguments = (pool, tokens.to(device), ape.to(device), plan)
    call = partial(compressor.compress_forward, *arguments, head_dim=HEAD_DIM, compress_ratio=ratio)
    return Trial(call, observe, None if decode else restore)  # A decode writes before it reads.


JOBS = [
    Job(f"compressor.{name}-{ratio}", f"{work}, ratio {ratio}", size, partial(make, ratio, decode))
    for name, work, size, make, decode in [
        ("prefill_plan/ratio", "plan {} requests of 256 new tokens", 16, _plan, False),
        ("decode_plan/ratio", "plan a decode of {} requests", 256, _plan, True),
        ("step/prefill", "compress {} requests of 256 new tokens", 4, _step, False),
        ("step/decode", "compress a decode of {} requests", 64, _step, True),
    ]
    for ratio in (4, 128)
]
