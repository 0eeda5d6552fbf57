"""Faults in the fnuz formats and in the treatment of slot -1."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kvconform.engine.tensors import bits
from kvconform.faults.fault import Call, Fault, Hook, against, gives, kind, near, then
from kvconform.optimized.kernels import Rows

_FNUZ = torch.float8_e4m3fnuz


def _casts_to_fnuz(call: Call) -> bool:
    return bool(call[0].dtype == _FNUZ != call[2].dtype)


def _stores_fn_bytes(call: Call) -> None:
    call(call[0].view(torch.float8_e4m3fn) if _casts_to_fnuz(call) else call[0])


def _halves_fn_bytes(call: Call) -> None:
    """Twice a value has in e4m3fn the bits that the value has in e4m3fnuz, but for -0 and for what is above 224."""
    if _casts_to_fnuz(call):
        call(call[0].view(torch.float8_e4m3fn), call[1], 2 * call[2].float())
    else:
        call()


def _reads_as_fn(call: Call) -> Any:
    return call(call[0].view(torch.float8_e4m3fn) if call[0].dtype == _FNUZ != call[2] else call[0])


def _loses_the_nan(call: Call, rows: Tensor) -> None:
    if call[0].dtype == _FNUZ and rows.itemsize > 1:
        rows.masked_fill_(rows.isnan(), -0.0)


def _viewed_as_fn(buffer: Tensor) -> Tensor:
    return buffer.view(torch.float8_e4m3fn) if buffer.dtype == _FNUZ else buffer


def _with_limit(limit: int) -> Hook:
    return lambda call: call(call[0], call[1], limit) if len(call.args) > 2 else call()


def _with_negative_zeros(call: Call, result: tuple[Tensor, Tensor]) -> None:
    values = bits(result[0])
    values.masked_fill_((values == 0) & (call[0].float() < 0), -0x80)


def _wraps(call: Call) -> None:
    call(call[0], call[1] % call[0].shape[1])


def _wraps_if_int32(call: Call) -> None:
    call(call[0], call[1] % call[0].shape[1] if call[1].dtype == torch.int32 else call[1])


def _copy_wraps(call: Call) -> None:
    pages, slots = call[0]
    call(Rows(pages, slots if slots is None else slots % (pages.shape[1] * pages.shape[2])))


def _stops_at_minus_one(call: Call) -> None:
    call(call[0], call[1] * (call[1] >= 0).cumprod(0))


def _drops_slots_but_not_rows(call: Call) -> None:
    if len(kept := call[1][call[1] >= 0]):
        call(call[0], kept, call[2][:, : len(kept)])


def _at(part_of_id: str, *faults: Fault) -> list[Fault]:
    return [*map(partial(near, part_of_id), faults)]


# fmt: off
FAULTS = [
    *_at("story/e4m3fnuz-",
        kind("fn-bytes-on-fnuz", "pool.mha", "A store encodes e4m3fn in an e4m3fnuz pool.",
            kernel__store=_stores_fn_bytes),
        kind("fn-zero-and-limit-on-fnuz", "pool.mha", "A store has e4m3fnuz's bias, but e4m3fn's -0 and last code.",
            kernel__store=_halves_fn_bytes),
        kind("fnuz-viewed-as-fn", "pool.dsv4_kv", "A getter shows e4m3fnuz bytes as e4m3fn.",
            get_key_buffer=gives(_viewed_as_fn)),
        kind("fn-limit-on-fnuz", "pool.dsa", "The quantizer scales e4m3fnuz to 448.",
            kernel__quantize=_with_limit(448)),
        kind("fnuz-limit-of-240", "pool.dsv4_kv", "The quantizer scales e4m3fnuz to 240, whatever its config says.",
            kernel__quantize=_with_limit(240)),
        kind("quantized-negative-zero", "pool.dsv4_kv", "The quantizer gives -0, which in e4m3fnuz is NaN.",
            kernel__quantize=then(_with_negative_zeros))),
    near("read-float8_e4m3fnuz-to-bfloat16-in-range",
        kind("fnuz-read-as-fn", "pool.mla", "A read decodes e4m3fnuz as e4m3fn.", kernel__gather=_reads_as_fn)),
    near("fnuz-keeps-its-nans", kind("fnuz-nan-lost", "pool.mla", "A read turns the NaN of e4m3fnuz into -0.",
        kernel__gather=then(_loses_the_nan))),

    near("story/slot-minus-one", replace(kind("padding-slot-minus-one", "pool.mha",
        "A store takes slot -1 for the last slot.", kernel__store=_wraps), rule="pool.padding-minus-one")),
    *_at("padding/minus-one-int",
        against("pool.padding-minus-one", "pool.mha", "A move takes slot -1 for the last slot.", kernel__move=_wraps),
        kind("minus-one-as-int32", "pool.mla", "A store skips slot -1 only in int64.", kernel__store=_wraps_if_int32),
        kind("minus-one-in-index-keys", "pool.dsa", "Index keys for slot -1 go to the last slot.",
            kernel__copy=_copy_wraps),
        kind("minus-one-ends-the-batch", "pool.mha", "A store skips every row after a slot -1.",
            kernel__store=_stops_at_minus_one),
        kind("minus-one-shifts-rows", "pool.mha", "A store drops the slots that are -1, but not their rows.",
            kernel__store=_drops_slots_but_not_rows)),
]
# fmt: on
