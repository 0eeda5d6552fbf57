"""Pages out of the ring and back into it, and the mappings between pools."""

import torch
from torch import Tensor

from kvconform.optimized.device import zero_at
from kvconform.optimized.kernels import ExtendPlan, Ring


def take(ring: Ring, count: int) -> Tensor:
    pages = ring.pages[ring.start : ring.start + count]
    if wrapped := count - pages.numel():
        pages = torch.cat([pages, ring.pages[:wrapped]])
    if ring.page_size == 1:
        return pages.clone()
    return torch.add(torch.arange(ring.page_size, device=pages.device), pages[:, None], alpha=ring.page_size).view(-1)


def extend(ring: Ring, plan: ExtendPlan, last_loc: Tensor, mapping: Tensor | None) -> Tensor:
    """Numbers the new tokens along the request's fresh pages. Those of its partly filled page are negative."""
    page_size = ring.page_size
    if mapping is not None and plan.ratio > 1:
        last_loc = (last_loc.long() + 1) // plan.ratio - 1
    token = torch.arange(plan.num_tokens, device=last_loc.device)
    request = torch.searchsorted(plan.token_starts, token, right=True) - 1
    room = -plan.prefix_lens & (page_size - 1)
    fresh = token - (plan.token_starts + room)[request]
    continued = (_last_slots(last_loc, mapping) + 1 + room)[request] + fresh
    entry = plan.page_starts[request] + (fresh >> (page_size.bit_length() - 1))
    return torch.where(fresh < 0, continued, _page_starts(ring, entry) + (fresh & (page_size - 1)))


def decode(ring: Ring, seq_lens: Tensor, last_loc: Tensor, mapping: Tensor | None) -> Tensor:
    opens = (seq_lens - 1) & (ring.page_size - 1) == 0
    return torch.where(opens, _page_starts(ring, opens.cumsum(0) - 1), _last_slots(last_loc, mapping) + 1)


def release(ring: Ring, slots: Tensor, offset: int, count: int) -> None:
    page_size = ring.page_size
    one_per_page = torch.cat([slots[:1], slots[page_size - offset :: page_size]]) if offset else slots[::page_size]
    pages = one_per_page >> (page_size.bit_length() - 1)
    before_wrap = min(count, len(ring.pages) - ring.start)
    ring.pages[ring.start : ring.start + before_wrap] = pages[:before_wrap]
    if before_wrap < count:
        ring.pages[: count - before_wrap] = pages[before_wrap:]


def distinct_pages(slots: Tensor, page_size: int) -> Tensor:
    pages: Tensor = torch.unique(slots.long() >> (page_size.bit_length() - 1))
    return pages


def first_slots(row: Tensor, start: int, end: int, page_size: int) -> Tensor:
    return row[start:end:page_size].to(torch.int64, copy=True)


def whole_pages(firsts: list[Tensor], page_size: int) -> Tensor:
    joined = torch.cat(firsts)
    return joined if page_size == 1 else (joined[:, None] + torch.arange(page_size, device=joined.device)).view(-1)


def map_keys(mapping: Tensor, slots: Tensor, places: Tensor, peers: Tensor, ratio: int) -> None:
    mapping.scatter_(0, slots[places] >> (ratio.bit_length() - 1), peers)


def unmap(mapping: Tensor, keys: Tensor) -> Tensor:
    peers = mapping[keys]
    zero_at(mapping, 0, keys)
    return peers[peers > 0]


def _page_starts(ring: Ring, entry: Tensor) -> Tensor:
    """Gives the first slot of each entry's page. Any entry reads inside the ring, so no token needs a mask."""
    return ring.pages[(entry + ring.start) % len(ring.pages)] * ring.page_size


def _last_slots(last_loc: Tensor, mapping: Tensor | None) -> Tensor:
    return last_loc.long() if mapping is None else mapping[last_loc]
