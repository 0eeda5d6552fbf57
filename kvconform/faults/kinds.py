"""The kinds of fault that public bug reports of this layer describe."""

import sys
from dataclasses import replace
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from kvconform.engine.tensors import bits
from kvconform.faults.fault import Call, Fault, first, keeps, kind, near, skipped, then


def _reads_the_free_list(call: Call) -> None:
    pages, wanted = call.subject._pages, torch.empty(call[0].num_pages, dtype=torch.int32)
    if len(wanted):
        pages._kernels.write_run(wanted, pages._ring[: len(pages)])


def _opens_a_last_page(call: Call, slots: Tensor | None) -> None:
    size, end = call.subject.page_size, 0
    for prefix_len, seq_len in zip(call[1].tolist(), call[3].tolist(), strict=True):
        end += seq_len - prefix_len
        if slots is not None and prefix_len % size and prefix_len // size == seq_len // size:
            for offset in range(min(seq_len % size, end)):
                slots[end - 1 - offset] = slots[end - 1] - offset


def _assumes_consecutive_pages(call: Call) -> Any:
    ring = call[0]
    return call(ring._replace(pages=ring.pages[ring.start] + torch.arange(len(ring.pages)), start=0))


def _block_follows_length(call: Call) -> Any:
    with mock.patch.object(sys.modules[call.real.__module__], "BLOCK", 1 << call[1].num_tokens.bit_length()):
        return call()


def _outgrows_the_chip(call: Call) -> None:
    if call[1].num_tokens > 1 << 16:
        raise RuntimeError("the on-chip buffer overflows")


def _unmaps_named_slots_only(call: Call) -> None:
    keeps(lambda call: call.subject.full_to_swa_index_mapping)(call)
    call.subject.full_to_swa_index_mapping[call[0].long()] = 0


def _window_free_waits_for_the_group(call: Call) -> None:
    if call.subject._grouping:
        vars(call.subject).setdefault("late", []).append(call[0].clone())
    else:
        call()


def _keeps_the_queue(call: Call) -> None:
    queue = [*call.subject._held_slots]
    call()
    call.subject._held_slots += queue


def _maps_only_the_tail(call: Call) -> Any:
    mapping = call.subject.full_to_swa_index_mapping
    old = mapping.clone()
    if (slots := call()) is not None:
        head = slots[: len(slots) - call[6]]
        mapping[head] = old[head]
    return slots


def _frees_late(call: Call, _: None) -> None:
    for slots in vars(call.subject).pop("late", []):
        call.subject.free_swa(slots)


def _frees_page_0(call: Call) -> None:
    if len(call[0]) and not call.subject.full_to_swa_index_mapping[call[0].long()].all():
        call.subject._window.release_pages(torch.tensor([0]))


def _wraps_at_32_bits(call: Call) -> Any:
    row = call[0].stride(1)
    return call(call[0], call[1].long() * row % (1 << 31) // row)


def _as_if_packed(tensor: Tensor) -> Tensor:
    return tensor.as_strided(tensor.shape, torch.empty(tensor.shape, device="meta").stride())


def _nan_to_negative_zero(call: Call, rows: Tensor) -> None:
    if call[0].itemsize == 1 < rows.itemsize:
        rows.masked_fill_(rows.isnan(), -0.0)


def _writes_padding(call: Call, _: None) -> None:
    buffer, slots, rows, _ = call.args
    for at in (slots == 0).nonzero():
        bits(buffer)[:, :1] = bits(rows[:, at].to(buffer.dtype))


def _lacks_layer_id_override(_: Call, pool: Any) -> None:
    real = pool.set_kv_buffer
    pool.set_kv_buffer = lambda layer, loc, k, v, k_scale=None, v_scale=None: real(layer, loc, k, v, k_scale, v_scale)


def _walks_the_padding(call: Call, plans: tuple[Tensor, Tensor]) -> None:
    tokens, writes = call[2][0], plans[1]
    if len(tokens.diff().unique()) == 1 and (spare := int(call[2][2, -1])) < len(writes):
        writes[spare] = torch.tensor([tokens[-1], 0])


def _takes_the_shortcut(call: Call) -> Any:
    least = call[2].min()
    return call(call[0], call[1], torch.full_like(call[2], least) if call[2].max() == least + 1 else call[2])


def _leaves_placeholders(call: Call, plans: tuple[Tensor, Tensor]) -> None:
    if call[0].ratio == 128:
        valid = int(call[2][1, -1])
        plans[0][:valid, 3] = torch.searchsorted(call[2][1, 1:].contiguous(), torch.arange(valid), right=True)


def _reads_the_first_page(call: Call) -> None:
    tokens = call[0].key.token_ids
    if len(tokens):
        tokens[: len(tokens) & -call.subject.page_size][0]


def _halves_are_views(call: Call) -> Any:
    lower, whole = call[0], call[0].pages
    upper = call()
    upper.pages, lower.pages = whole.split([len(upper.pages), len(lower.pages)])
    return upper


def _unlocks_the_host_early(call: Call, loaded: tuple[Tensor, Any]) -> None:
    if len(loaded[0]):
        call.subject._count_host_lock(loaded[1], loaded[1].start, -1)


def _frees_the_last_slot_again(call: Call) -> None:
    kv, cache = call[0].kv, call[1]
    ahead = cache.page_size == 1 and kv.req_pool_idx is not None and kv.kv_allocated_len > kv.kv_committed_len
    last = cache.req_to_token_pool.req_to_token[kv.req_pool_idx, kv.kv_allocated_len - 1].clone() if ahead else None
    call()
    if last is not None:
        cache.token_to_kv_pool_allocator.free(last.view(1))


def _counts_tokens(call: Call) -> Any:
    lengths = (len(req.origin_input_ids) + len(req.output_ids) for req in call[0])
    return call([mock.Mock(kv=mock.Mock(kv_committed_len=length)) for length in lengths])


def _forgets_the_copy(call: Call) -> None:
    if call[0].kv.req_pool_idx is None:
        call[0].kv.mamba_pool_idx = None


def _frees_unused_places(call: Call) -> None:
    with mock.patch.object(call.subject, "_lazy", False):
        call()


def _on_triton(fault: Fault, rule: str, near: str = "/") -> Fault:
    return replace(fault, base="triton", rule=rule, near=near)


def _nearest(fault: Fault, needs_hardware: bool = False) -> Fault:
    name = f"{fault.name}-stand-in" if needs_hardware else fault.name
    return replace(fault, name=name, stands_in_for=fault.name, needs_hardware=needs_hardware)


# fmt: off
FAULTS = [
    _on_triton(kind("launch-before-capacity-check", "allocator.paged", "A kernel reads the free list before the check.",
        grow=first(_reads_the_free_list)), "kernel.in-bounds"),
    kind("extend-within-one-page", "allocator.paged", "An extend inside a page also writes the page's earlier slots.",
        alloc_extend=then(_opens_a_last_page)),
    kind("extend-returns-wrong-slots", "allocator.paged", "An extend takes the free pages to be consecutive.",
        kernel__extend=_assumes_consecutive_pages),
    kind("deferred-free-aliases-input", "allocator.paged", "A group keeps the caller's tensor, not a copy.",
        free=lambda call: call.subject._held_slots.append(call[0]) if call.subject._grouping else call()),
    _on_triton(kind("recompile-per-size", "allocator.paged", "The extend's block size follows its length.",
        kernel__extend=_block_follows_length), "kernel.few-variants", "doubling"),
    replace(kind("host-sync-on-free", "allocator.paged", "A segment free finds its distinct pages on the device.",
        free_segment=first(lambda call: torch.unique(call[0] // call.subject.page_size))),
        rule="call.no-wait", device="sim-cuda"),
    _nearest(kind("on-chip-buffer-overflow", "allocator.paged", "An extend of over 65,536 tokens raises.",
        kernel__extend=first(_outgrows_the_chip)), needs_hardware=True),

    kind("partial-page-unmap", "allocator.swa", "A window free unmaps only the slots that it names.",
        free_swa=_unmaps_named_slots_only),
    kind("mapping-read-at-flush", "allocator.swa", "A grouped window free reads the mapping when the group ends.",
        free_swa=_window_free_waits_for_the_group, free_group_end=then(_frees_late)),
    kind("sentinel-page-freed", "allocator.swa", "A segment with an unmapped slot frees window page 0.",
        free_segment=first(_frees_page_0)),
    kind("evict-up-to-insert-boundary", "lifecycle", "Window eviction does not spare the last page for the tree.",
        free_swa_out_of_window_slots=lambda call: call(is_chunk_cache=True)),

    _nearest(kind("device-buffer-not-budgeted", "allocator.hisparse", "The size to admit by ignores the device pool.",
        available_size=lambda call: call.subject.logical_attn_allocator.available_size())),
    kind("wrapper-misses-method", "allocator.hisparse_dsv4", "The wrapper lacks `free_full_segments`.",
        new=then(lambda _, allocator: delattr(allocator, "free_full_segments"))),
    _nearest(kind("host-slots-unaligned-length", "allocator.hisparse_dsv4", "A free rounds its length down to 4.",
        free=lambda call: call(call[0][: len(call[0]) // 4 * 4]))),

    replace(kind("offset-wraps-at-32-bits", "pool.mla", "A store computes its offset in 32 bits.",
        kernel__store=_wraps_at_32_bits), near="past-31-bits"),
    kind("strided-source", "pool.mha", "A store ignores the strides of its rows.",
        kernel__store=lambda call: call(call[0], call[1], _as_if_packed(call[2]))),
    kind("strided-destination", "pool.mla", "A store ignores the gaps between its target's rows.",
        kernel__store=lambda call: call(_as_if_packed(call[0]))),
    kind("wrong-fp8-format", "pool.mha", "A store encodes e4m3 in an e5m2 pool.",
        kernel__store=lambda call: call(call[0].view(torch.float8_e4m3fn)) if call[0].itemsize == 1 else call()),
    _nearest(kind("fp8-nan-lost", "pool.mla", "A read turns the NaN of e4m3fn and e5m2 into negative zero.",
        kernel__gather=then(_nan_to_negative_zero))),
    kind("padding-slot-poisoned", "pool.mha", "A store writes its padding rows to slot 0.",
        kernel__store=then(_writes_padding)),
    replace(kind("override-signature-drift", "pool.mha", "`set_kv_buffer` lacks `layer_id_override`.",
        new=then(_lacks_layer_id_override)), rule="call.signature"),

    kind("padded-count-as-real", "compressor.prefill_plan", "With equal lengths, a spare entry names a token.",
        kernel__plan_prefill=then(_walks_the_padding)),
    _nearest(kind("ragged-seen-as-uniform", "compressor.prefill_plan", "Lengths that differ by 1 are taken as equal.",
        kernel__summarize=_takes_the_shortcut), needs_hardware=True),
    kind("placeholder-left-in-plan", "compressor.prefill_plan", "At ratio 128 the read page is the batch position.",
        kernel__plan_prefill=then(_leaves_placeholders)),

    kind("key-empty-after-alignment", "cache.radix", "A match reads the first page of a key that has none.",
        match_prefix=first(_reads_the_first_page)),
    replace(kind("split-pins-storage", "cache.radix", "The halves of a split are views of one tensor.",
        _split=_halves_are_views), rule="cache.memory"),

    kind("collective-skipped-locally", "cache.tiered", "A rank with no pending work does not poll.",
        check_hicache_events=lambda call: call() if any(call.subject.queue_lengths().values()) else None),
    kind("ranks-disagree-on-allocation", "cache.tiered", "Each rank goes by its own host room.",
        _host_room=lambda call: max(call(), call.subject.host_pool.available_size())),
    kind("host-page-freed-in-flight", "cache.tiered", "A load drops its host lock when it starts.",
        init_load_back=then(_unlocks_the_host_early), _loaded=first(lambda call: call.subject._host_lock(call[0]))),
    _nearest(kind("reload-overtaken-by-old-write", "cache.tiered", "The model does not wait for a reload's copy.",
        _layers__wait_until=skipped), needs_hardware=True),

    kind("last-slot-freed-twice", "lifecycle", "A release frees the slot of the step ahead twice.",
        release_kv_cache=_frees_the_last_slot_again),
    kind("reserved-tail-leaks", "lifecycle", "A release stops at the committed length.",
        release_kv_cache=first(lambda call: setattr(call[0].kv, "kv_allocated_len", call[0].kv.kv_committed_len))),
    kind("backup-omits-side-buffer", "pool.mla_indexed", "A restore leaves the index keys out.",
        load_cpu_copy=keeps(lambda call: call.subject._index_k)),
    kind("decode-pages-miscounted", "lifecycle", "The next step's pages are counted from the tokens.",
        check_decode_mem=_counts_tokens),

    kind("state-leaks-before-admission", "lifecycle", "An abort before the first extend keeps the match's state.",
        release_kv_cache=first(_forgets_the_copy)),
    kind("unused-entry-freed", "pool.hybrid_req_to_token", "Tracking places that hold -1 are freed.",
        free_mamba_cache=_frees_unused_places),
    near("/search/", kind("group-closed-twice", "allocator.token", "A group's end leaves its queue filled.",
        free_group_end=_keeps_the_queue, free_group_begin=first(lambda call: call.subject._held_slots.clear()))),
    near("/search/", kind("tail-keeps-old-mapping", "allocator.swa", "A tail allocation leaves its other slots mapped.",
        alloc_extend_swa_tail=_maps_only_the_tail)),
]
# fmt: on
