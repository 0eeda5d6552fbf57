"""The table of what a 910B lacks, asked with the calls that PyTorch's dispatcher really makes."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from kvconform.devices.ascend_910b import LIMITS, limit_of

FP8 = torch.float8_e4m3fn
INDEX = torch.tensor([0, 2])
MASK = torch.tensor([True, False, True, False])


class StopAtALimit(TorchDispatchMode):
    """It raises before the call is made, since the CPU lacks some of these kernels too."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if limit := limit_of(operator.overloadpacket.__name__, args, kwargs or {}):
            raise LimitError(limit.effect)
        return operator(*args, **(kwargs or {}))


class LimitError(Exception):
    pass


def effect(call, dtype):
    values = torch.ones(4).to(dtype)
    try:
        with StopAtALimit():
            call(values)
    except LimitError as error:
        return str(error)
    return None


CALLS = {
    "cast from": (lambda x: x.float(), FP8, torch.bfloat16),
    "cast to": (lambda x: torch.ones(4).to(x.dtype), torch.float8_e5m2, torch.float16),
    "cast in a copy": (lambda x: x.copy_(torch.ones(4)), FP8, torch.int8),
    "clone": (lambda x: x.clone(), torch.float8_e4m3fnuz, FP8),
    "copy": (lambda x: x.copy_(torch.empty_like(x)), torch.float8_e5m2fnuz, FP8),
    "double": (lambda x: x.to(torch.float64, copy=True), torch.float32, torch.float64),
    "zeros": (lambda x: torch.zeros(4, dtype=x.dtype), FP8, torch.uint8),
    "zeros_like": (torch.zeros_like, FP8, torch.uint16),
    "full": (lambda x: torch.full((4,), 1, dtype=x.dtype), FP8, torch.uint32),
    "arange": (lambda x: torch.arange(4, dtype=x.dtype), torch.uint8, torch.int32),
    "masked_fill": (lambda x: x.masked_fill(MASK, 0), torch.uint8, torch.int8),
    "index": (lambda x: x[INDEX], FP8, torch.int16),
    "index after a slice": (lambda x: x[None][:, INDEX], torch.uint16, torch.uint8),
    "index_put_": (lambda x: x.index_put_((INDEX,), x[:2].clone()), FP8, torch.int16),
    "scatter_": (lambda x: x.scatter_(0, INDEX, 0), FP8, torch.int64),
    "where": (lambda x: torch.where(MASK, x, x), FP8, torch.int16),
    "cat": (lambda x: torch.cat([x, x]), FP8, torch.bool),
    "isnan": (torch.isnan, FP8, torch.bfloat16),
    "neg": (torch.neg, torch.int16, torch.int8),
    "remainder": (lambda x: x % 2, torch.int16, torch.int32),
    "sort": (torch.sort, torch.float64, torch.int64),
    "searchsorted": (lambda x: torch.searchsorted(x, x), torch.bfloat16, torch.int64),
}


@pytest.mark.parametrize(("call", "lacked", "present"), CALLS.values(), ids=CALLS)
def test_a_call_is_refused_only_in_a_dtype_that_the_chip_lacks(call, lacked, present):
    assert (effect(call, lacked), effect(call, present)) == ("refused", None)


@pytest.mark.parametrize(
    ("call", "dtype", "expected"),
    [
        (lambda x: x.index_fill_(0, INDEX, 0), torch.int64, "waits"),
        (lambda x: x.index_fill_(0, INDEX[:0], 0), torch.int64, None),
        (lambda x: x.index_fill_(0, INDEX, 0), torch.uint8, "refused"),
        (lambda x: torch._assert_async(x[0], "message"), torch.bool, "waits"),
        # For four elements, torch_npu compares with up to 11 values one by one.
        (lambda x: torch.isin(x, torch.arange(11)), torch.int64, None),
        (lambda x: torch.isin(x, torch.arange(12)), torch.int64, "waits"),
        (lambda x: torch.isin(x, torch.arange(12), assume_unique=True), torch.int64, None),
        (lambda x: torch.isin(x, 1), torch.int64, None),
        (lambda x: x.scatter_reduce(0, INDEX, x, "sum"), torch.float32, None),
        (lambda x: x.scatter_reduce(0, INDEX, x, "sum", include_self=False), torch.float32, "waits"),
        (lambda x: x.scatter_reduce(0, INDEX, x, "amax"), torch.float32, "waits"),
        (lambda x: x.scatter_reduce(0, INDEX, x, "sum"), torch.int64, "waits"),
        (lambda x: x[:, None] >> x, torch.int32, "refused"),
        (lambda x: x[:, None] << x, torch.int32, None),
        (lambda x: x >> x[:1] >> 1, torch.int32, None),
        (lambda x: x % torch.full((4,), 2), torch.int16, None),
        (lambda x: x.to("cpu", torch.float64), torch.float32, None),
        (lambda x: x[:0].float(), FP8, None),
        (lambda x: torch.zeros_like(x, dtype=torch.uint8).view(FP8), FP8, None),
    ],
)
def test_a_limit_can_depend_on_the_other_arguments(call, dtype, expected):
    assert effect(call, dtype) == expected


def test_a_transfer_casts_fp8_on_the_host_and_copies_any_dtype():
    wide, narrow, unknown = (torch.empty(4, dtype=dtype) for dtype in (torch.float32, FP8, torch.float8_e4m3fnuz))
    assert limit_of("copy_", (wide, narrow), {}).effect == "refused"
    assert limit_of("copy_", (wide, narrow), {}, transfer=True).effect == "waits"
    assert limit_of("copy_", (unknown, unknown), {}, transfer=True) is None


def test_each_row_names_operators_that_exist_and_a_source_file():
    names = {operator for limit in LIMITS for operator in limit.operators}
    assert {name for name in names if not hasattr(torch.ops.aten, name)} == {"copy_ between host and device"}
    assert all(limit.source.startswith(("Ascend/", "hicann/")) and limit.source.endswith(".cpp") for limit in LIMITS)
