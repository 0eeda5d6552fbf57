"""What makes a call on an allocator legal. Each function raises IllegalCallError or does nothing.

An allocator passes some calls on to the allocators inside it, whose preconditions then apply too.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NoReturn

from torch import Tensor

from kvconform.contract import IllegalCallError
from kvconform.contract.allocators import Segment
from kvconform.reference.indices import as_list, as_tensor
from kvconform.reference.preconditions import require, require_distinct, require_same_length, require_within

if TYPE_CHECKING:
    from kvconform.reference.allocators.base import Allocator, PlainAllocator
    from kvconform.reference.allocators.hisparse import HiSparseBase
    from kvconform.reference.allocators.mamba import MambaAllocator
    from kvconform.reference.allocators.paged import PagedAllocator
    from kvconform.reference.allocators.rows import Growth
    from kvconform.reference.allocators.swa import SwaAllocator
    from kvconform.reference.allocators.unified import UnifiedSwaAllocator

# Every allocator


def alloc(need_size: int, page_size: int) -> None:
    require(need_size >= 0, f"need_size {need_size} is negative")
    require(need_size % page_size == 0, f"need_size {need_size} is not a multiple of {page_size}")


def alloc_in_two_pools(page_size: int) -> None:
    require(page_size == 1, "alloc needs page size 1; use alloc_extend")


def extend_arguments(
    prefixes: list[int],
    prefix_lens_cpu: Tensor,
    lengths: list[int],
    seq_lens_cpu: Tensor,
    last_slots: list[int],
    extend_num_tokens: int,
) -> None:
    """The arguments of an extend agree with each other, and no row shrinks."""
    require(prefixes == as_list(prefix_lens_cpu), "prefix_lens_cpu is not a copy of prefix_lens")
    require(lengths == as_list(seq_lens_cpu), "seq_lens_cpu is not a copy of seq_lens")
    require_same_length(prefix_lens=prefixes, seq_lens=lengths, last_loc=last_slots)
    require(len(lengths) > 0, "a batch needs at least one request")
    for request, (prefix_len, seq_len) in enumerate(zip(prefixes, lengths, strict=True)):
        require(0 <= prefix_len <= seq_len, f"request {request} cannot grow from {prefix_len} to {seq_len}")
    new_tokens = sum(lengths) - sum(prefixes)
    require(extend_num_tokens == new_tokens, f"extend_num_tokens is {extend_num_tokens}, not {new_tokens}")


def segments(allocator: Allocator, pieces: list[Segment]) -> None:
    """The segments are pieces of one row. If `free_rule` is "page_start", each of them also starts a page."""
    if allocator.free_rule == "page_start":
        for indices, start_pos in pieces:
            require(not len(indices) or start_pos % allocator.page_size == 0, f"position {start_pos} is inside a page")
    pieces_of_one_row(pieces, allocator.page_size)


def pieces_of_one_row(pieces: list[Segment], page_size: int) -> None:
    """The pieces ascend and do not overlap, and each slot lies where its position says in a page of its own row."""
    end_pos = 0
    page_at: dict[int, int] = {}  # The pool page behind each page of the row, as far as seen.
    for indices, start_pos in pieces:
        slots = as_list(indices)
        if not slots:
            continue
        require(start_pos >= end_pos, f"a segment starts at position {start_pos}, which is before {end_pos}")
        end_pos = start_pos + len(slots)
        for position, slot in enumerate(slots, start_pos):
            page = page_at.setdefault(position // page_size, slot // page_size)
            if slot != page * page_size + position % page_size:
                raise IllegalCallError(f"slot {slot} cannot be at position {position} of this row")
    require_distinct(page_at.values(), "page")


def free_segments(allocator: Allocator, pieces: list[Segment]) -> None:
    """One `free` of all the pieces together would be legal."""
    allocator.check_free(_slots_of(pieces))


def free_group_begin(allocator: Allocator) -> None:
    require(not allocator.in_group, "a free group is already open")


def cpu_copy(allocator: Allocator) -> None:
    require(allocator.get_kvcache() is not None, "this allocator was built without a kvcache")


def slots_in_pool(allocator: Allocator, slots: list[int], first: int = 0, noun: str = "slot") -> None:
    """The slots lie in the pool, free or not. `first` is -1 for a call that accepts -1 as "no slot"."""
    require_within(slots, first, allocator.last_slot, noun)


def _slots_of(pieces: list[Segment]) -> list[int]:
    return [slot for indices, _ in pieces for slot in as_list(indices)]


def _owned(pool: PlainAllocator, slots: list[int], held: list[int], noun: str = "slot") -> None:
    """The caller owns the page of each slot: the pool has handed it out, and it has none of the `held` slots."""
    held_pages = {slot // pool.page_size for slot in held}
    for slot in slots:
        page = slot // pool.page_size
        if page not in pool.pages.in_use or page in held_pages:
            raise IllegalCallError(f"{noun} {slot} is not allocated: it is free, or outside the pool")


# allocator.token and allocator.paged


def plain_free(allocator: PlainAllocator, slots: list[int]) -> None:
    require_distinct(slots, "slot")
    _owned(allocator, slots, held=[])


def page_count(num_new_pages: int | None, needed: int) -> None:
    require(num_new_pages in (None, needed), f"num_new_pages is {num_new_pages}, not {needed}")


def paged_rows(allocator: PagedAllocator, batch: list[Growth]) -> None:
    """Each `last_loc` can end a row of its length, and no two requests go on in the same partly filled page."""
    page_size = allocator.page_size
    continued = []
    for prefix_len, seq_len, last_loc in batch:
        require_within([last_loc], -1, allocator.last_slot, "last_loc")
        require(
            (last_loc + 1) % page_size == prefix_len % page_size,
            f"last_loc {last_loc} cannot end a row of {prefix_len} tokens at page size {page_size}",
        )
        if prefix_len % page_size:
            _owned(allocator, [last_loc], held=[])
            if seq_len > prefix_len:
                continued.append(last_loc // page_size)
    require_distinct(continued, "partly filled page")


# allocator.mamba


def mamba_free(allocator: MambaAllocator, slots: list[int]) -> None:
    plain_free(allocator.queue, slots)
    for slot in slots:
        require(slot not in allocator.reserve, f"slot {slot} is not allocated: it is in the reserve")


def alloc_group_begin(allocator: MambaAllocator, num_reqs: int) -> None:
    require(not allocator.in_group, "an allocation group is already open")
    require(num_reqs >= 0, f"num_reqs {num_reqs} is negative")


# allocator.swa


def swa_rows(allocator: SwaAllocator, batch: list[Growth]) -> None:
    """Each row can grow in both pools. So a row that ends inside a page needs that page's window page."""
    _full_rows(allocator, batch)
    window_batch = [allocator.in_window(request) for request in batch]
    for request, in_window in zip(batch, window_batch, strict=True):
        if request.prefix_len % allocator.page_size and in_window.last_loc <= 0:
            raise IllegalCallError(f"last_loc {request.last_loc} is in a partly filled page that has no window page")
    paged_rows(allocator.paged_pools()[1], window_batch)


def swa_tail(allocator: SwaAllocator, batch: list[Growth], swa_tail_len: int) -> None:
    """There is one request, and its tail is a part of its new tokens that starts a page."""
    _full_rows(allocator, batch)
    require(len(batch) == 1, f"a tail allocation takes one request, not {len(batch)}")
    prefix_len, seq_len, _ = batch[0]
    require_within([swa_tail_len], 0, seq_len - prefix_len, "swa_tail_len")
    start = seq_len - swa_tail_len
    require(
        swa_tail_len == 0 or start % allocator.page_size == 0, f"the tail starts at position {start}, inside a page"
    )


def swa_free(allocator: SwaAllocator, slots: list[int]) -> None:
    require_distinct(slots, "slot")
    _owned(allocator.full, slots, allocator.held_slots())
    peers_can_be_freed(allocator, slots)


def free_swa(allocator: SwaAllocator, slots: list[int]) -> None:
    """The full slots may be free or padding. With "page_start" at page size 1, each of them needs a peer."""
    slots_in_pool(allocator, slots)
    require_distinct([slot for slot in slots if slot > 0], "slot")
    peers_can_be_freed(allocator, slots)
    if allocator.free_rule == "page_start" and allocator.page_size == 1:
        _have_peers(allocator, slots)


def free_swa_segment(allocator: SwaAllocator, pieces: list[Segment]) -> None:
    """The call exists only under "page_start", and each page of the piece has a window page."""
    require(allocator.free_rule == "page_start", "free_swa_segment needs the free_rule page_start")
    page_start_free_segments(allocator, pieces)


def free_full(allocator: SwaAllocator, slots: list[int]) -> None:
    require_distinct(slots, "slot")
    _owned(allocator.full, slots, allocator.held_slots())
    if peers := allocator.peers_of(slots):
        raise IllegalCallError(f"free_full of a page that still maps to window slot {peers[0]}")


def free_full_segments(allocator: SwaAllocator, pieces: list[Segment]) -> None:
    free_full(allocator, _slots_of(pieces))


def page_start_free_segments(allocator: SwaAllocator, pieces: list[Segment]) -> None:
    """One `free` of all the pieces would be legal, and the first slot of each page has a peer."""
    first_slots = [slot for indices, _ in pieces for slot in as_list(indices)[:: allocator.page_size]]
    _owned(allocator.full, first_slots, allocator.held_slots())
    _have_peers(allocator, first_slots)
    free_segments(allocator, pieces)


def peers_can_be_freed(allocator: SwaAllocator, slots: list[int]) -> None:
    """The pages of these slots map to distinct window slots, all of which the caller owns."""
    peers = allocator.peers_of(slots)
    require_distinct(peers, "window slot")
    _owned(allocator.window, peers, allocator.held_window_slots(), "window slot")


def set_mapping(allocator: SwaAllocator, slots: list[int], peers: list[int]) -> None:
    require_same_length(full_indices=slots, swa_indices=peers)
    require_distinct(slots, "slot")
    _owned(allocator.full, slots, allocator.held_slots())
    _owned(allocator.window, [peer for peer in peers if peer != 0], allocator.held_window_slots(), "window slot")


def _full_rows(allocator: SwaAllocator, batch: list[Growth]) -> None:
    require(allocator.page_size > 1, "extend and decode need a page size above 1; use alloc")
    paged_rows(allocator.paged_pools()[0], batch)
    inside_a_page = [request.last_loc for request in batch if request.prefix_len % allocator.page_size]
    _owned(allocator.full, inside_a_page, allocator.held_slots())


def _have_peers(allocator: SwaAllocator, slots: list[int]) -> None:
    for slot in slots:
        require(int(allocator.full_to_swa_index_mapping[slot]) > 0, f"slot {slot} has no window slot")


# allocator.hisparse and allocator.hisparse_dsv4


def dsv4_alloc() -> NoReturn:
    raise IllegalCallError("this allocator has no alloc; use alloc_extend")


def hisparse_rows(allocator: HiSparseBase, batch: list[Growth]) -> None:
    """Each row can grow in both pools. So a row that ends inside a device page needs that page to be mapped."""
    allocator.logical.check_rows(batch)
    device_batch = [allocator.on_device(request) for request in batch]
    for request, on_device in zip(batch, device_batch, strict=True):
        if on_device.prefix_len % allocator.hisparse_page_size and on_device.last_loc <= 0:
            raise IllegalCallError(f"last_loc {request.last_loc} is in a partly filled page that has no device page")
    paged_rows(allocator.device_side, device_batch)


def device_buffer(allocator: HiSparseBase, keys: list[int], need_size: int) -> None:
    """The buffer is whole pages. If it is longer than the row's mapped part, the device pool has room for the rest."""
    page_size = allocator.hisparse_page_size
    require(need_size >= 0 and need_size % page_size == 0, f"need_size {need_size} is not whole device pages")
    release_keys(allocator, keys)
    mapped = allocator.peers_of(keys)
    if len(mapped) < need_size:
        to_page_end = len(mapped) + (-(mapped[-1] + 1) % page_size if mapped else 0)
        require(to_page_end % page_size == 0, "the mapped slots are not those of a row from its start")
        count, available = need_size - to_page_end, allocator.device_side.available_size()
        require(count <= available, f"the device buffer does not fit: it needs {count} more slots of {available}")


def hisparse_free(allocator: HiSparseBase, slots: list[int]) -> None:
    """The slots include every mapped slot of their pages, and no two of those pages share a device page."""
    allocator.logical.check_free(slots)
    keys, named = allocator.keys_of_pages(slots), set(allocator.keys_of(slots))
    release_keys(allocator, keys)
    page_pairs = set()
    for key, peer in zip(keys, as_list(allocator.mapping[as_tensor(keys)]), strict=True):
        if peer > 0:
            page_pairs.add((key // allocator.hisparse_page_size, peer // allocator.hisparse_page_size))
            if key not in named:
                slot = (key + 1) * allocator.compress_ratio - 1
                raise IllegalCallError(f"slot {slot} has a device slot, and is left out of the free of its page")
    require_distinct([device_page for _, device_page in page_pairs], "device page")


def release_keys(allocator: HiSparseBase, keys: list[int]) -> None:
    """The compressed indices lie in the mapping, and their device slots can be freed."""
    require_within(keys, 0, allocator.last_slot // allocator.compress_ratio, "index")
    require_distinct([key for key in keys if key > 0], "index")
    plain_free(allocator.device_side, allocator.peers_of(keys))


# allocator.unified_swa


def unified_free(allocator: UnifiedSwaAllocator, slots: list[int]) -> None:
    plain_free(allocator.virtual, slots)


def unified_free_full(allocator: UnifiedSwaAllocator, pieces: list[Segment]) -> None:
    slots = _slots_of(pieces)
    unified_free(allocator, slots)
    for page in allocator.pages_of(slots):
        require(not allocator.window.is_bound(page), f"free_full of page {page}, whose window side is still bound")


def unified_free_swa(allocator: UnifiedSwaAllocator, indices: Tensor, start_pos: int | None) -> None:
    slots = as_list(indices)
    slots_in_pool(allocator, slots)
    require_distinct([slot for slot in slots if slot > 0], "slot")
    if start_pos is not None:
        pieces_of_one_row([(indices, start_pos)], allocator.page_size)


def set_disagg_move_gate(lazy_compaction: bool) -> None:
    require(lazy_compaction, "a move gate needs lazy_compaction, since an eager free must move pages")


def transfer_swa_pages(allocator: UnifiedSwaAllocator, kept: list[int], incoming: list[int]) -> None:
    """Both are the caller's whole pages in row order, and only the incoming pages have window pages."""
    require_same_length(kept=kept, incoming=incoming)
    require(len(kept) % allocator.page_size == 0, f"{len(kept)} slots are not whole pages")
    pieces_of_one_row([(as_tensor(kept + incoming), 0)], allocator.page_size)
    unified_free(allocator, kept + incoming)
    for giver, taker in zip(allocator.pages_of(incoming), allocator.pages_of(kept), strict=True):
        require(allocator.window.is_bound(giver), f"incoming page {giver} has no window page")
        require(not allocator.window.is_bound(taker), f"kept page {taker} has a window page already")
