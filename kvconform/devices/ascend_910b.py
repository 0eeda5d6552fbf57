"""What an Ascend 910B (Atlas A2) lacks. The device `sim-npu` enforces this table.

Each row was read in the source that it cites, and none was run on a chip. The repositories, on GitHub, are
Ascend/pytorch (torch_npu) at 9e73e708a, Ascend/op-plugin at 517f2e7d, and CANN's hicann/ops-math at c41933244 and
hicann/ops-nn at e5c3fa932.

The table covers the operators and the real dtypes that a KV-cache layer uses. It leaves out work that is only slow,
such as int16 indexing on the AI CPU, and the waits that every device has, such as that of `nonzero`.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

Condition = Callable[[Sequence[Any], Mapping[str, Any]], bool]
"""A test of a call's positional and keyword arguments. It reads dtypes and shapes, and never values."""


class Limit(NamedTuple):
    """One row: a call of one of `operators` for which `applies` holds is refused, or makes the host wait."""

    effect: Literal["refused", "waits"]
    text: str
    source: str
    operators: tuple[str, ...]
    applies: Condition


def limit_of(operator: str, args: Sequence[Any], kwargs: Mapping[str, Any], transfer: bool = False) -> Limit | None:
    """The first row that applies to a call of an aten operator, which is named with no overload, as in "index_put_".

    `transfer` says that the call is a `copy_` between the host and the device, and not one within the device.
    """
    for limit in _BY_OPERATOR.get(_TRANSFER if transfer else operator, ()):
        if limit.applies(args, kwargs):
            return limit
    return None


_TRANSFER = "copy_ between host and device"
_FNUZ = (torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu, *_FNUZ)
_UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)
_SHORT = (torch.int8, torch.uint8, torch.int16)

_TORCH_NPU = "Ascend/pytorch torch_npu/csrc/"
_OP_PLUGIN = "Ascend/op-plugin op_plugin/"


def _operands(args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[torch.dtype]:
    """The dtypes of the positional tensors, with those in a list. Empty ones are left out, as some calls skip them."""
    flat = (each for arg in args for each in (arg if isinstance(arg, list | tuple) else (arg,)))
    return [each.dtype for each in flat if isinstance(each, Tensor) and each.numel()]


def _first(args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[torch.dtype]:
    return _operands(args[:1], kwargs)


def _made(args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[torch.dtype]:
    """The dtype that a factory is asked for, or else that of the tensor which it fills or imitates."""
    return [kwargs["dtype"]] if kwargs.get("dtype") else _first(args, kwargs)


def _promoted(args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[torch.dtype]:
    return [torch.result_type(args[0], args[1])]


def _lacks(
    operators: str,
    source: str,
    *others: torch.dtype,
    of: Callable[[Sequence[Any], Mapping[str, Any]], list[torch.dtype]] = _operands,
) -> Limit:
    """A row for a CANN kernel whose list of dtypes has no fp8 type, and none of `others`."""
    names, lacked = tuple(operators.split()), frozenset((*_FP8, *others))
    dtypes = ", ".join(["fp8", *(str(dtype).removeprefix("torch.") for dtype in others)])
    text = f"the kernel of {names[0]} takes none of these dtypes: {dtypes}"
    return Limit(
        "refused", text, f"hicann/{source}", names, lambda args, kwargs: not lacked.isdisjoint(of(args, kwargs))
    )


def _casts_fp8(args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether `copy_(target, source)` or `_to_copy(source, dtype=...)` changes the dtype to or from fp8."""
    dtypes = {*_operands(args, kwargs), *_made(args, kwargs)}
    return len(dtypes) > 1 and not dtypes.isdisjoint(_FP8)


def _casts_to_float64(args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """torch_npu replaces the dtype only in a call that names neither a device nor a layout."""
    named = kwargs.get("device") is not None or kwargs.get("layout") is not None
    return kwargs.get("dtype") == torch.float64 != args[0].dtype and not named


def _shift_grows(args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    values, amounts = args
    if not isinstance(amounts, Tensor):
        return False
    sizes = zip(reversed(values.shape), reversed(amounts.shape), strict=False)
    return amounts.dim() > values.dim() or any(left == 1 != right for left, right in sizes)


def _isin_sorts(args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    elements, wanted = args
    if kwargs.get("assume_unique") or not (isinstance(elements, Tensor) and isinstance(wanted, Tensor)):
        return False
    return elements.numel() > 0 and wanted.numel() >= int(10 * elements.numel() ** 0.145)


def _reduces_on_host(args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    float_sum = args[0].dtype == torch.float32 and args[4] == "sum" and kwargs.get("include_self", True)
    return not float_sum and "out" not in kwargs


LIMITS: tuple[Limit, ...] = (
    Limit(
        "refused",
        "there is no cast to or from fp8",
        "hicann/ops-math math/cast/op_api/cast.cpp",
        ("_to_copy", "copy_"),
        _casts_fp8,
    ),
    Limit(
        "waits",
        "a copy between host and device casts fp8 on the host, in pageable memory",
        _TORCH_NPU + "aten/ops/op_api/CopyKernelOpApi.cpp",
        (_TRANSFER,),
        _casts_fp8,
    ),
    Limit(
        "refused",
        "the fnuz types of fp8 are unknown to the device, which cannot even copy them",
        _TORCH_NPU + "framework/utils/CalcuOpUtil.cpp",
        ("_to_copy", "copy_", "clone"),
        lambda args, kwargs: any(dtype in _FNUZ for dtype in _operands(args, kwargs)),
    ),
    Limit(
        "refused",
        "there is no cast to float64: torch_npu warns, and gives float32",
        _TORCH_NPU + "aten/common/ToKernelNpu.cpp",
        ("_to_copy",),
        _casts_to_float64,
    ),
    Limit(
        "refused",
        "the result of >> has the shape of its left operand, which therefore cannot be broadcast",
        _OP_PLUGIN + "ops/opapi/__Rshift__KernelNpuOpApi.cpp",
        ("__rshift__",),
        _shift_grows,
    ),
    # Making and filling
    _lacks("zero_ zeros zeros_like new_zeros", "ops-math math/zero_op/op_api/aclnn_zero.cpp", *_UNSIGNED[1:], of=_made),
    _lacks("fill_ fill full full_like new_full", "ops-math conversion/fill/op_api/aclnn_fill_scalar.cpp", of=_made),
    _lacks("arange", "ops-math math/range/op_api/aclnn_arange.cpp", *_SHORT, of=_made),
    _lacks(
        "masked_fill_ masked_fill",
        "ops-math conversion/masked_fill/op_api/aclnn_masked_fill_scalar.cpp",
        *(torch.uint8, torch.int16, torch.float64, *_UNSIGNED),
        of=_first,
    ),
    _lacks(
        "index_fill_ index_fill",
        "ops-nn index/index_fill_d/op_api/aclnn_index_fill.cpp",
        *(*_SHORT, torch.float64, *_UNSIGNED),
        of=_first,
    ),
    # Moving
    _lacks("index", "ops-nn index/index/op_api/aclnn_index.cpp", *_UNSIGNED),
    _lacks(
        "index_put_ index_put _index_put_impl_", "ops-nn index/index_put_v2/op_api/aclnn_index_put_impl.cpp", *_UNSIGNED
    ),
    _lacks("index_select", "ops-nn index/gather_v2/op_api/aclnn_index_select.cpp"),
    _lacks("index_copy_ index_copy", "ops-nn index/scatter_update/op_api/aclnn_index_copy.cpp", *_UNSIGNED),
    _lacks("gather", "ops-nn index/gather_elements_v2/op_host/op_api/aclnn_gather.cpp"),
    _lacks("scatter_ scatter", "ops-nn index/scatter_elements_v2/op_api/aclnn_scatter.cpp", *_UNSIGNED),
    _lacks("masked_select", "ops-math conversion/masked_select_v3/op_api/aclnn_masked_select.cpp"),
    _lacks("where", "ops-math math/select/op_api/aclnn_s_where.cpp"),
    _lacks("cat", "ops-math conversion/concat_d/op_api/aclnn_cat.cpp", *_UNSIGNED),
    _lacks("stack", "ops-math conversion/pack/op_api/aclnn_stack.cpp"),
    _lacks("constant_pad_nd", "ops-math conversion/pad_v3/op_api/aclnn_constant_pad_nd.cpp"),
    _lacks("repeat", "ops-math math/tile/op_api/aclnn_repeat.cpp"),
    _lacks("flip", "ops-nn index/reverse_v2/op_api/aclnn_flip.cpp", *_UNSIGNED),
    # Computing
    _lacks("eq eq_", "ops-math math/equal/op_api/aclnn_eq_tensor.cpp"),
    _lacks("ne ne_ isnan", "ops-math math/not_equal/op_api/aclnn_ne_tensor.cpp"),
    _lacks("equal", "ops-math math/tensor_equal/op_api/aclnn_equal.cpp"),
    _lacks("add add_", "ops-math math/add/op_api/aclnn_add.cpp"),
    _lacks("sub sub_", "ops-math math/sub/op_api/aclnn_sub.cpp"),
    _lacks("mul mul_", "ops-math math/mul/op_api/aclnn_mul.cpp"),
    _lacks("div div_", "ops-math math/div/op_api/aclnn_div.cpp"),
    _lacks("abs abs_", "ops-math math/abs/op_api/aclnn_abs.cpp"),
    _lacks("neg neg_", "ops-math math/neg/op_api/aclnn_neg.cpp", torch.uint8, torch.int16),
    _lacks("remainder remainder_", "ops-math math/floor_mod/op_api/aclnn_remainder.cpp", *_SHORT, of=_promoted),
    _lacks("clamp clamp_", "ops-math conversion/clip_by_value_v2/op_api/aclnn_clamp.cpp"),
    _lacks("amax", "ops-math math/reduce_max/op_api/aclnn_amax.cpp"),
    _lacks("sort", "ops-math math/sort/op_api/aclnn_sort.cpp", torch.float64, *_UNSIGNED),
    _lacks("searchsorted", "ops-math math/search_sorted/op_api/aclnn_searchsorted.cpp", torch.bfloat16),
    # Waiting. These rows come last, so that a call which is also refused is refused.
    Limit(
        "waits",
        "index_fill_ reads each index on the host, on a release of CANN that has no aclnnInplaceIndexFill",
        _OP_PLUGIN + "ops/opapi/IndexFillKernelNpuOpApi.cpp",
        ("index_fill_", "index_fill"),
        lambda args, kwargs: args[2].numel() > 0,
    ),
    Limit(
        "waits",
        "isin calls unique, unless it looks for only a few values or is given assume_unique",
        _OP_PLUGIN + "ops/opapi/IsInKernelNpuOpApi.cpp",
        ("isin",),
        _isin_sorts,
    ),
    Limit(
        "waits",
        "scatter_reduce runs on the host, except for a float32 sum with include_self",
        _OP_PLUGIN + "ops/opapi/ScatterReduceKernelNpuOpApi.cpp",
        ("scatter_reduce_", "scatter_reduce"),
        _reduces_on_host,
    ),
    Limit(
        "waits",
        "the operator has no NPU kernel, so torch_npu runs it on the host",
        f"{_OP_PLUGIN}config/op_plugin_functions.yaml; {_TORCH_NPU}aten/VariableFallbackKernel.cpp",
        (
            *("_assert_async", "nonzero_static", "index_reduce", "index_reduce_", "mode"),
            *("fmax", "fmin", "copysign", "copysign_", "frexp", "nextafter", "nextafter_"),
        ),
        lambda args, kwargs: True,
    ),
)

_BY_OPERATOR = {
    operator: tuple(limit for limit in LIMITS if operator in limit.operators)
    for row in LIMITS
    for operator in row.operators
}
