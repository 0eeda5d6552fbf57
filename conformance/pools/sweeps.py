"""Every input of a cast, every way for rows to lie in memory, and the sizes around a kernel's tile edges."""

from collections.abc import Iterator
from functools import partial
from itertools import permutations, product
from random import Random
from typing import Any, get_args

import torch
from torch import Tensor

from kvconform.conformance.kit import Examples
from kvconform.conformance.pools import casts, moves, rules
from kvconform.conformance.pools import operations as op
from kvconform.conformance.pools.components import MHA, MLA
from kvconform.contract import MhaConfig, MlaConfig
from kvconform.contract.configs import DTYPE_NAMES, DtypeName
from kvconform.contract.rules import Rule
from kvconform.engine.scenario import Call, Case, Level, Move, Scenario
from kvconform.engine.tensors import TensorRecord, bits

KINDS = {"in-range": rules.CAST, "overflow": rules.CAST_OVERFLOW, "nan": rules.CAST_NAN}
_ROW = 1024


def _every_value(dtype: torch.dtype) -> Tensor:
    width = 8 * dtype.itemsize
    return torch.arange(1 << width).to(getattr(torch, f"int{width}")).view(dtype)


def _inputs(source: torch.dtype, target: torch.dtype) -> Tensor:
    """All of them. For float32: the target's values, the ties between them, and what is one bit from either."""
    if source != torch.float32:
        return _every_value(source)
    values = _every_value(target).double()
    values = values[values.isfinite() & (values >= 0)].sort().values
    values = torch.cat([values, 2 * values[-1:] - values[-2:-1]])  # The tie above the largest value is an edge too.
    edges = bits(torch.cat([values[:-1], (values[:-1] + values[1:]) / 2]).float())
    beyond = torch.tensor([0x7F7FFFFE, 0x7F800001, 0x7FC00000, 0x7FFFFFFE], dtype=torch.int32)
    magnitudes = torch.cat([edges, beyond])[:, None] + torch.tensor([-1, 0, 1], dtype=torch.int32)
    return torch.cat([magnitudes.flatten(), magnitudes.flatten() ^ -(1 << 31)]).view(torch.float32)


def cast_scenario(
    source: DtypeName, target: DtypeName, scale: float | None, rule: Rule, on_read: bool, _: Random, page_size: int = 1
) -> Scenario:
    """Casts every input that falls under this rule: in a write to an MHA pool, or in a read from an MLA pool."""
    inputs = _inputs(getattr(torch, source), getattr(torch, target))
    values = bits(inputs)[casts.classify(inputs, getattr(torch, target), scale)[rule]]
    unsigned = (values.long() % 256**values.itemsize).tolist()
    size = (len(values) // _ROW // page_size + 1) * page_size
    common: dict[str, Any] = {"size": size, "page_size": page_size, "layer_num": 1}
    if on_read:
        mla = MlaConfig(**common, dtype=source, kv_lora_rank=_ROW // 2, qk_rope_head_dim=_ROW // 2)
        return Scenario(MLA, mla, [moves.StoreBits(unsigned, source, read_as=target)], fill=0)
    config = MhaConfig(**common, dtype=target, head_num=4, head_dim=_ROW // 8)
    return Scenario(MHA, config, [moves.StoreBits(unsigned, source, scale)], fill=0)


def _cast_cases() -> Iterator[Case]:
    for (source, target), (kind, rule) in product(permutations(DTYPE_NAMES, 2), KINDS.items()):
        if (source, kind) == ("float8_e4m3fn", "overflow"):
            continue  # It has no infinity, and fits in every other type.
        name, to_fp8, from_fp8 = f"{source}-to-{target}-{kind}", "float8" in target, "float8" in source
        # No profile requires our choice of NaN in the wider types: PyTorch's casts keep the payload there.
        optional = not to_fp8 and (kind == "nan" or (source, kind) == ("float32", "in-range"))
        level: Level = "deep" if optional else "standard"
        yield Case(f"pool.mha/cast/{name}", level, partial(cast_scenario, source, target, None, rule, False))
        level = "standard" if from_fp8 and not to_fp8 and not optional else "deep"
        yield Case(f"pool.mla/cast/read-{name}", level, partial(cast_scenario, source, target, None, rule, True))
        for scale in (0.3, 0.011) if not from_fp8 else (0.3,):
            level = "standard" if to_fp8 and not from_fp8 and scale == 0.3 else "deep"
            level = "smoke" if (name, scale) == ("bfloat16-to-float8_e4m3fn-in-range", 0.3) else level
            yield Case(
                f"pool.mha/cast/{name}-scale{scale}", level, partial(cast_scenario, source, target, scale, rule, False)
            )


def nan_scenario(dtype: DtypeName, nans: list[int], page_size: int = 1) -> Scenario:
    """Reads all 256 bytes as each wider type. The bytes in `nans` must give a NaN, but may give any."""
    shape: dict[str, Any] = {"size": page_size, "page_size": page_size, "kv_lora_rank": 128, "qk_rope_head_dim": 128}
    row = TensorRecord.of(_every_value(getattr(torch, dtype)).view(1, 1, 256))
    wider: tuple[DtypeName, ...] = ("float16", "bfloat16", "float32")
    steps = [Call(op.SetRow(0, [1], row)), *(Call(op.FindNans(0, [1], target), nans) for target in wider)]
    return Scenario(MLA, MlaConfig(**shape, layer_num=1, dtype=dtype), steps, fill=0)


def _nan_cases() -> Iterator[Case]:
    nans: dict[DtypeName, list[int]] = {"float8_e4m3fn": [127, 255], "float8_e5m2": [125, 126, 127, 253, 254, 255]}
    for dtype, places in nans.items():
        made = nan_scenario(dtype, places)
        yield Examples(MLA, made.config, fill=0).case(f"cast/read-{dtype}-keeps-its-nans", "standard", made.steps)


def every_call(slots: list[int], dtype: DtypeName | None = None, first_restored: int = 0) -> list[Move]:
    """The move rotates the slots, so that each target is also a source."""
    return [
        moves.Store(slots, layer=1, dtype=dtype, in_parts=True),
        moves.Shift(list(zip(slots, slots[1:] + slots[:1], strict=True))),
        moves.Backup(slots),
        moves.Store(slots, seed=1, dtype=dtype),
        moves.Restore(0, first_restored),
        moves.Read(slots, layer=1, in_parts=True),
    ]


def _pair(name: str, level: Level, steps: list[Move], heads: int, k: int, v: int, **config: Any) -> Iterator[Case]:
    config = {"page_size": 16, "dtype": "bfloat16", "layer_num": 2, **config}
    yield Examples(MHA, config, fill=0).sweep(name, *steps, level=level, head_num=heads, head_dim=k, v_head_dim=v)
    yield Examples(MLA, config, fill=0).sweep(name, *steps, level=level, kv_lora_rank=heads * k, qk_rope_head_dim=v)


def cases() -> Iterator[Case]:
    yield from _cast_cases()
    yield from _nan_cases()
    dtypes: tuple[DtypeName | None, ...] = (None, "float32")
    layouts: list[Move] = [
        moves.Store([9, 0, 31, 16], dtype=dtype, memory=memory, in_parts=True, seed=seed)
        for seed, (dtype, memory) in enumerate(product(dtypes, get_args(moves.Memory)))
    ]
    yield from _pair("row-strides", "smoke", layouts, 3, 5, 6, size=16)
    yield from _pair("batch-of-1100", "smoke", every_call([*range(1115, 15, -1)]), 1, 2, 3, size=1104)
    batches = [step for size in (1, 2, 127, 128, 129, 257) for step in every_call([*range(16, 16 + size)])]
    yield from _pair("batch-sizes", "standard", batches, 2, 9, 16, size=272)
    yield from _pair("batch-of-8200", "deep", every_call([*range(16, 8216)]), 1, 4, 8, size=8208)
    yield from _pair("wide-rows", "standard", every_call([31, 17, 16]), 5, 205, 520, size=16)
    low, high = [*range(16, 156)], [*range(160, 300)]
    shifts: list[Move] = [moves.Shift(list(zip(high, low, strict=True))), moves.Shift([(at, at + 1) for at in low])]
    yield from _pair("large-moves", "standard", shifts, 2, 256, 256, size=288, layer_num=3, dtype="float32")
    for dtype in ("bfloat16", "float8_e4m3fn"):
        steps = every_call([64, 127, 100, 65, 70], "bfloat16")
        yield from _pair(f"model-rows-{dtype}", "standard", steps, 4, 128, 64, size=64, page_size=64, dtype=dtype)
