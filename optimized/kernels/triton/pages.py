"""Pages out of the ring and back into it.

Loops with a run-time bound are `while` loops: Triton 3.6's interpreter fails on `range` under NumPy 2.4.
"""

import triton.language as tl
from torch import Tensor
from triton.language import core  # noqa: F401  The interpreter switches over only the modules it sees here.

from kvconform.optimized.kernels import ExtendPlan, Ring
from kvconform.optimized.kernels.triton.indexing import block_range, load_index
from kvconform.optimized.kernels.triton.jit import Function, blocks, kernel

BLOCK = 1024

_sum = Function(tl.sum.fn)
_cumsum = Function(tl.cumsum.fn)


def extend(ring: Ring, plan: ExtendPlan, last_loc: Tensor, mapping: Tensor | None) -> Tensor:
    slots = ring.pages.new_empty(plan.num_tokens)
    extend_kernel.launch(
        (blocks(plan.num_tokens, BLOCK),),
        *(slots, plan.num_tokens, ring.pages, ring.start, len(ring.pages)),
        *(plan.prefix_lens, plan.token_starts, plan.page_starts, len(last_loc)),
        *(last_loc, last_loc.stride(0), mapping),
        RATIO=plan.ratio,
        PAGE=ring.page_size,
        BLOCK=BLOCK,
    )
    return slots


@kernel()
def extend_kernel(
    slots: tl.tensor,
    num_tokens: tl.tensor,
    ring: tl.tensor,
    ring_start: tl.tensor,
    ring_len: tl.tensor,
    prefix_lens: tl.tensor,
    token_starts: tl.tensor,
    page_starts: tl.tensor,
    num_requests: tl.tensor,
    last_loc: tl.tensor,
    last_loc_stride: tl.tensor,
    mapping: tl.tensor,
    RATIO: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """An instance makes BLOCK slots, whichever requests they belong to, so uneven lengths cost nothing."""
    token = block_range(0, BLOCK)
    live = token < num_tokens

    # Binary search for the last request that starts at or before the token. That skips empty requests.
    request = tl.full([BLOCK], 0, tl.int64)
    span = num_requests
    while span > 1:
        half = span // 2
        request = tl.where(tl.load(token_starts + request + half) <= token, request + half, request)
        span -= half

    prefix_len = tl.load(prefix_lens + request)
    nth = token - tl.load(token_starts + request)
    position = prefix_len + nth
    new_page = position // PAGE - (prefix_len + PAGE - 1) // PAGE  # -1 in the partly filled page.
    entry = ring_start + tl.load(page_starts + request) + new_page
    page = tl.load(ring + entry % ring_len, mask=live & (new_page >= 0), other=0)
    last = _last_slot(last_loc, last_loc_stride, mapping, request, live & (new_page < 0), RATIO)
    tl.store(slots + token, tl.where(new_page < 0, last + 1 + nth, page * PAGE + position % PAGE), mask=live)


def decode(ring: Ring, seq_lens: Tensor, last_loc: Tensor, mapping: Tensor | None) -> Tensor:
    slots = ring.pages.new_empty(len(seq_lens))
    decode_kernel.launch(
        (blocks(len(slots), BLOCK),),
        *(slots, len(slots), ring.pages, ring.start, len(ring.pages)),
        *(seq_lens, seq_lens.stride(0), last_loc, last_loc.stride(0), mapping),
        PAGE=ring.page_size,
        BLOCK=BLOCK,
    )
    return slots


@kernel()
def decode_kernel(
    slots: tl.tensor,
    num_requests: tl.tensor,
    ring: tl.tensor,
    ring_start: tl.tensor,
    ring_len: tl.tensor,
    seq_lens: tl.tensor,
    seq_lens_stride: tl.tensor,
    last_loc: tl.tensor,
    last_loc_stride: tl.tensor,
    mapping: tl.tensor,
    PAGE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """An instance serves BLOCK requests. It recounts the pages of those before, so instances share nothing."""
    opened_before = tl.full([BLOCK], 0, tl.int64)
    block = tl.program_id(0)
    while block > 0:
        block -= 1
        earlier = block.to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
        opened_before += ((tl.load(seq_lens + earlier * seq_lens_stride) - 1) % PAGE == 0).to(tl.int64)

    request = block_range(0, BLOCK)
    live = request < num_requests
    offset = (load_index(seq_lens, seq_lens_stride, request, live) - 1) % PAGE
    opens = live & (offset == 0)
    entry = ring_start + _sum(opened_before, 0) + _cumsum(opens.to(tl.int64), 0) - 1
    page = tl.load(ring + entry % ring_len, mask=opens, other=0)
    last = _last_slot(last_loc, last_loc_stride, mapping, request, live & (offset != 0), 1)
    tl.store(slots + request, tl.where(opens, page * PAGE, last + 1), mask=live)


@Function
def _last_slot(
    last_loc: tl.tensor,
    stride: tl.tensor,
    mapping: tl.tensor,
    request: tl.tensor,
    continues: tl.tensor,
    RATIO: tl.constexpr,
) -> tl.tensor:
    """Loads a row's last slot only if the row goes on in that page, so a `last_loc` of -1 never indexes the mapping."""
    last = load_index(last_loc, stride, request, continues)
    if mapping is not None:
        last = tl.load(mapping + (last + 1) // RATIO - 1, mask=continues, other=0)
    return last


def release(ring: Ring, slots: Tensor, offset: int, count: int) -> None:
    release_kernel.launch(
        (blocks(count, BLOCK),),
        *(ring.pages, ring.start, len(ring.pages), count, slots, slots.stride(0), offset),
        PAGE=ring.page_size,
        BLOCK=BLOCK,
    )


@kernel()
def release_kernel(
    ring: tl.tensor,
    ring_start: tl.tensor,
    ring_len: tl.tensor,
    count: tl.tensor,
    slots: tl.tensor,
    slots_stride: tl.tensor,
    offset: tl.tensor,
    PAGE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """An instance handles BLOCK pages, and reads the first slot that the piece has in each."""
    nth = block_range(0, BLOCK)
    live = nth < count
    slot = load_index(slots, slots_stride, tl.maximum(nth * PAGE - offset, 0), live)
    tl.store(ring + (ring_start + nth) % ring_len, slot // PAGE, mask=live)


def map_keys(mapping: Tensor, slots: Tensor, places: Tensor, peers: Tensor, ratio: int) -> None:
    count = places.numel()
    map_keys_kernel.launch((blocks(count, BLOCK),), mapping, slots, places, peers, count, RATIO=ratio, BLOCK=BLOCK)


@kernel()
def map_keys_kernel(
    mapping: tl.tensor,
    slots: tl.tensor,
    places: tl.tensor,
    peers: tl.tensor,
    count: tl.tensor,
    RATIO: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """An instance sets BLOCK entries."""
    nth = block_range(0, BLOCK)
    live = nth < count
    slot = tl.load(slots + tl.load(places + nth, mask=live, other=0), mask=live, other=0)
    tl.store(mapping + slot // RATIO, tl.load(peers + nth, mask=live), mask=live)
