"""Faults against the rules of the block-scaled pools, and the kinds of fault that public reports of them describe."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kvconform.faults.fault import Call, Fault, Hook, against, gives, keeps, kind, near, then

_MHA, _MLA = "pool.scaled_mha", "pool.scaled_mla"


def _quantizes(kv_format: str, change: Callable[[Call], tuple[Tensor, Tensor]]) -> Hook:
    return lambda call: change(call) if call[1] == kv_format else call()


def _nudged(factor: float) -> Callable[[Call], tuple[Tensor, Tensor]]:
    """Each value but a block's peak is multiplied by the factor, which moves only ties to another code."""

    def quantize(call: Call) -> Any:
        blocks = torch.unflatten(call[0].float(), 2, (-1, 32 if call[1] == "mxfp8" else 16))
        is_peak = blocks.abs() == blocks.abs().amax(dim=-1, keepdim=True)
        return call(torch.where(is_peak, blocks, blocks * factor).flatten(2))

    return quantize


def _spoils_the_head(call: Call) -> Any:
    return call(call[0].masked_fill(~call[0].isfinite().all(dim=-1, keepdim=True), torch.nan))


def _swaps_nibbles(call: Call) -> Any:
    values, scales = call()
    return values << 4 | values >> 4, scales


def _zero_blocks_get_nan(call: Call) -> Any:
    values, scales = call()
    return values, scales.masked_fill((torch.unflatten(call[0], 2, (scales.shape[-1], -1)) == 0).all(dim=-1), 0xFF)


def _in_slot_order(part: str) -> Hook:
    return then(lambda _, pool: setattr(getattr(pool, part).scales, "_places", None))


def _scales_of(part: str) -> Callable[[Call], Tensor]:
    return lambda call: getattr(call.subject, part).scales.block


def _moves_pages_of_scales(call: Call) -> None:
    pool, old = call.subject, call.subject._k.scales.block.clone()
    call()
    pages, old_pages = (torch.unflatten(each, 1, (-1, pool.page_size)) for each in (pool._k.scales.block, old))
    pages[:, call[0] // pool.page_size] = old_pages[:, call[1] // pool.page_size]


def _padding_reaches_the_scales(call: Call) -> None:
    call()
    call.subject._v.scales.block[0, -1] ^= int((call[1] < 0).any())


def _in(part_of_id: str, *faults: Fault) -> list[Fault]:
    return [near(part_of_id, fault) for fault in faults]


# fmt: off
FAULTS = [
    *_in("/quantize/",
        against("scaled.mxfp8", _MHA, "A tie is rounded towards zero.",
            kernel__quantize_blocks=_quantizes("mxfp8", _nudged(1 - 2**-20))),
        against("scaled.fp4-e4m3", _MHA, "A tie is rounded away from zero.",
            kernel__quantize_blocks=_quantizes("fp4_e4m3_block16", _nudged(1 + 2**-20))),
    ),
    *_in("/story/",
        against("scaled.fp4-mx", _MHA, "A tie is rounded towards zero.",
            kernel__quantize_blocks=_quantizes("fp4_mx_block16", _nudged(1 - 2**-20))),
        against("scaled.nvfp4", _MHA, "V gets the global scale of K.",
            set_kv_buffer=lambda call: call(*call.args[:5], call[4]) if isinstance(call[4], float) else call()),
        against("scaled.buffer-infos", _MHA, "A page of scales is taken to be as long as that of one slot.",
            get_kv_scale_buf_infos=lambda call: (*call()[:2], [n // call.subject.page_size for n in call()[2]])),
        kind("nibbles-swapped", _MLA, "The first of two 4-bit values is stored in the high half of its byte.",
            kernel__quantize_blocks=_swaps_nibbles),
        kind("zero-block-scale-is-nan", _MHA, "The scale of a block of zeros is the logarithm of zero, cast to 0xFF.",
            kernel__quantize_blocks=_zero_blocks_get_nan),
        kind("v-scales-in-the-wrong-order", _MHA, "The scales of V lie in one order, and attention reads another.",
            new=_in_slot_order("_v")),
        kind("scales-not-registered", _MHA, "The list of scale buffers for a transfer has only those of K.",
            get_kv_scale_buf_infos=gives(lambda infos: [each[: len(each) // 2] for each in infos])),
        kind("padding-reaches-the-scales", _MHA, "Slot -1 is skipped for the values, and is the last for the scales.",
            set_kv_buffer=_padding_reaches_the_scales),
    ),
    *_in("/traffic/",
        against("scaled.as-given", _MHA, "V is stored with the scales of K.",
            set_kv_buffer=lambda call: call(*call.args[:5], call[4]) if call[2].shape == call[3].shape
            and call[2].itemsize == 1 else call()),
        against("scaled.non-finite", _MHA, "A NaN spoils every block of its head.",
            kernel__quantize_blocks=_spoils_the_head),
        against("scaled.layout", _MHA, "A move copies the scales of whole pages.",
            move_kv_cache=_moves_pages_of_scales),
        against("scaled.read", _MHA, "Every layer is read with the scales of the first.",
            get_kv_scale_buffer=lambda call: call(call.subject.start_layer)),
        against("scaled.move", _MHA, "A move leaves the scales of V behind.", move_kv_cache=keeps(_scales_of("_v"))),
        against("scaled.backup", _MHA, "A restore leaves the scales of K out.", load_cpu_copy=keeps(_scales_of("_k"))),
        against("scaled.sizes", _MLA, "The size leaves the scales out.",
            get_kv_size_bytes=lambda call: call.subject._kv.values.block.nbytes),
        kind("move-omits-scales", _MLA, "A move that the pool inherits carries the values alone.",
            move_kv_cache=keeps(_scales_of("_kv"))),
        kind("offload-omits-scales", _MLA, "A CPU copy that the pool inherits carries the values alone.",
            load_cpu_copy=keeps(_scales_of("_kv"))),
        kind("packed-page-at-full-width", _MLA, "A transfer counts a byte for each 4-bit value.",
            get_contiguous_buf_infos=gives(lambda infos: (infos[0], *([2 * n for n in each] for each in infos[1:])))),
    ),
]
# fmt: on
