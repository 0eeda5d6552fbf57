"""A backend's two ends, with what is outside the contract: both schedulers, the model and the transfer engine."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from kvconform.conformance.lifecycle.transfer import rules
from kvconform.conformance.lifecycle.transfer.memory import KV, SIDE_NAMES, STATE, Memory, marks
from kvconform.contract import Backend, IllegalCallError
from kvconform.contract.allocators import ExtendingAllocator
from kvconform.contract.configs import Config
from kvconform.contract.lifecycle.transfer import ROLES, MovingAllocator, Pages, Role, TransferConfig, TransferEnd
from kvconform.contract.lifecycle.transfer import TransferReq as Req
from kvconform.engine.errors import BadInputError, UnsupportedError, expect

_FOR_MOVING = [name for name in dir(MovingAllocator) if not name.startswith("_")]


@dataclass
class Progress:
    """How far a request has come. The calls alone decide it, and nothing that an end reports."""

    seed: int
    prompt_len: int
    output_len: int
    prefix_len: int = 0
    lender: str | None = None
    """The request whose row at the decode end has the prefix."""
    computed: int = 0
    sent: int = 0
    arrived: int = 0
    stage: str = "new"
    """It goes from "new" through "allocated", "named" and "sent" to "arrived". A release before that has "ended" it."""

    def is_in_flight(self, role: Role) -> bool:
        """Says whether this end has named pages that are still to be copied."""
        if role == "decode":
            return self.stage in ("named", "sent")
        return self.stage == "sent" or (self.stage == "named" and self.sent > self.arrived)


@dataclass
class _Request:
    progress: Progress
    at: dict[Role, Req]
    destination: Pages | None = None
    chunks: list[Pages] = field(default_factory=list)
    """The sends that are not yet copied."""
    pages_copied: int = 0


def window_start(config: TransferConfig, length: int) -> int:
    """Gives the start of the page in which the last window of so many tokens begins, or 0 with no window."""
    return max(length - (config.sliding_window_size or length), 0) // config.page_size * config.page_size


def _require(condition: object, otherwise: str) -> None:
    if not condition:
        raise IllegalCallError(otherwise)


def _all_parts(config: Config) -> Iterator[Config]:
    for part in config.parts():
        yield from (part, *_all_parts(part))


class Servers:
    def __init__(self, backend: Backend, config: TransferConfig) -> None:
        self.config, self._device = config, backend.device
        parts = {part.component for part in _all_parts(config)}
        self._left_out = {op: f"{op} of {name}" for name, op in sorted(backend.left_out) if name in parts}
        self._backend_name = backend.name
        self.ends: dict[Role, TransferEnd] = {role: backend.create(config, role=role) for role in ROLES}
        self.allocators = {role: end.token_to_kv_pool_allocator for role, end in self.ends.items()}
        self.requests: dict[str, _Request] = {}
        for role, allocator in self.allocators.items() if config.kv == "unified" else ():
            for name in _FOR_MOVING:
                if not hasattr(allocator, name) and (config.lazy_compaction or name != "set_disagg_move_gate"):
                    raise UnsupportedError(f"the unified allocator has no {name}, which a transfer needs")
            if config.lazy_compaction:
                allocator.set_disagg_move_gate(lambda role=role: not self._in_flight(role))
        self.memory = {role: Memory(self.allocators[role], config, role) for role in ROLES}

    def _uses(self, *operations: str) -> None:
        """A backend that leaves an operation out of one of the parts is not asked for it here either."""
        if lacking := [self._left_out[op] for op in operations if op in self._left_out]:
            raise UnsupportedError(f"backend {self._backend_name} leaves out {lacking[0]}")

    def _in_flight(self, role: Role, besides: _Request | None = None) -> bool:
        return any(each.progress.is_in_flight(role) for each in self.requests.values() if each is not besides)

    def _may_free(self, role: Role, besides: _Request | None = None) -> bool:
        """With eager compaction every free moves pages, so none may happen during a transfer."""
        return self.config.kv != "unified" or self.config.lazy_compaction or not self._in_flight(role, besides)

    def _request(self, name: str) -> _Request:
        if name not in self.requests:
            raise BadInputError(f"no earlier step gave the name {name!r}")
        return self.requests[name]

    def new_request(self, name: str | None, progress: Progress) -> None:
        if name is None or name in self.requests:
            raise BadInputError("a request needs a name that no other has")
        limit = self.config.max_context_len
        _require(0 <= progress.prompt_len <= 2 * limit and 0 <= progress.output_len <= 2 * limit, "a length is absurd")
        prompt = [0] * progress.prompt_len
        self.requests[name] = _Request(progress, {"prefill": Req(prompt), "decode": Req(prompt)})
        self.requests[name].at["decode"].output_ids = [0] * progress.output_len

    def row(self, role: Role, req: Req) -> torch.Tensor:
        """Gives a copy of the request's slots."""
        cells: torch.Tensor = self.ends[role].req_to_token_pool.req_to_token
        return cells[req.kv.req_pool_idx or 0, : req.kv.kv_allocated_len].to(torch.int64, copy=True)

    def places(self, role: Role, slots: torch.Tensor) -> list[list[int]]:
        """Gives the slots' physical places on each side, or 0 for none, by the tables that attention reads."""
        allocator, page = self.allocators[role], self.config.page_size
        if self.config.kv == "unified":
            tables = allocator.full_v2p_page_table, allocator.swa_v2p_page_table
            return [(table[slots // page] * page + slots % page).clamp(min=0).tolist() for table in tables]
        if self.config.kv == "swa":
            return [slots.tolist(), allocator.full_to_swa_index_mapping[slots].tolist()]
        return [slots.tolist()] * len(self.memory[role].sides)

    # The prefill server

    def prefill(self, name: str, length: int) -> list[int] | None:
        """Slides the window, grows the row, and writes the new positions' marks. It gives the new slots."""
        request, table = self._request(name), self.ends["prefill"].req_to_token_pool
        req, progress, start = request.at["prefill"], request.progress, request.progress.computed
        _require(start < length <= self.config.max_context_len, f"the row cannot grow from {start} to {length}")
        _require(progress.stage not in ("arrived", "ended"), "the request's transfer is over")
        self._uses("alloc" if self.config.page_size == 1 else "alloc_extend", "write", "free_swa")
        row, slid = self.row("prefill", req), window_start(self.config, min(start, progress.prompt_len))
        if slid > req.kv.swa_evicted_seqlen and self._may_free("prefill"):
            self.allocators["prefill"].free_swa(row[req.kv.swa_evicted_seqlen : slid])
            req.kv.swa_evicted_seqlen = slid
        if not (start or table.available_size()) or (slots := self._grow(row, length)) is None:
            return None
        table.write((req.kv.req_pool_idx or table.alloc([req])[0], slice(start, length)), slots)
        progress.computed = req.kv.kv_committed_len = req.kv.kv_allocated_len = length
        memory = self.memory["prefill"]
        vector = memory.load()
        for number, (side, places) in enumerate(zip(memory.sides, self.places("prefill", slots.long()), strict=True)):
            vector.numpy()[side.bytes_of(places)] = marks(progress.seed, number, side, start, length)
        memory.store(vector)
        return slots.tolist()

    def _grow(self, row: torch.Tensor, length: int) -> torch.Tensor | None:
        allocator: ExtendingAllocator = self.allocators["prefill"]
        page, start = self.config.page_size, len(row)
        needed = length + -length % page - (start + -start % page)
        if self.config.kv != "unified" and needed > allocator.available_size():
            return None
        if page == 1:
            return allocator.alloc(needed)
        prefix, whole = torch.tensor([start]), torch.tensor([length])
        last_loc = row[-1:] if start else torch.tensor([-1], device=self._device)
        lengths = prefix.to(self._device), prefix, whole.to(self._device), whole
        return allocator.alloc_extend(*lengths, last_loc, length - start)

    def send(self, name: str) -> Pages | None:
        request = self._request(name)
        progress = request.progress
        _require(progress.stage == "named", "the request has no destination, or has had its last send")
        pages = self.ends["prefill"].send_kv(request.at["prefill"])
        if progress.computed >= progress.prompt_len:
            progress.sent, progress.stage = progress.prompt_len, "sent"
        else:
            progress.sent = max(progress.sent, progress.computed - progress.computed % self.config.page_size)
        request.chunks += [] if pages is None else [pages]
        return pages

    # The decode server

    def pre_alloc(self, name: str, lender: str | None, prefix_len: int) -> torch.Tensor | None:
        request, prefix = self._request(name), None
        _require(request.progress.stage != "ended", "the request's transfer is over")
        extend = "alloc_extend_swa_tail" if self.config.kv == "swa" else "alloc_extend"
        self._uses("alloc" if self.config.page_size == 1 else extend, "write")
        if lender is not None:
            prefix = self.row("decode", self._request(lender).at["decode"])[:prefix_len]
        _require(prefix_len == (0 if prefix is None else len(prefix)), "no request has so long a prefix to lend")
        slots = self.ends["decode"].pre_alloc(request.at["decode"], prefix)
        if slots is not None:
            request.progress.stage, request.progress.lender = "allocated", lender
            request.progress.prefix_len = request.progress.sent = request.progress.arrived = prefix_len
        return slots

    def name_destination(self, name: str) -> Pages:
        """The decode end names its pages, and the prefill end learns the length of its prefix."""
        request = self._request(name)
        progress, sender = request.progress, request.at["prefill"]
        _require(progress.stage in ("new", "allocated"), "the request has had its destination")
        _require(progress.output_len <= 1, "a request that resumes gets its KV from a backup")
        request.destination = self.ends["decode"].destination_pages(request.at["decode"])
        sender.start_send_idx = sender.disagg_decode_prefix_len = progress.prefix_len
        progress.stage = "named"
        return request.destination

    # Either server

    def release(self, role: Role, name: str) -> None:
        """Frees the request's own slots and its row. If its transfer is not complete, that ends it."""
        request, allocator = self._request(name), self.allocators[role]
        req, progress = request.at[role], request.progress
        _require(req.kv.req_pool_idx is not None, "the request has no row")
        _require(self._may_free(role, besides=request), "an eager free would move pages that are in flight")
        borrowers = [each for each in self.requests.values() if each.progress.lender == name]
        _require(role == "prefill" or not borrowers, "another request shares the row's prefix")
        row, first = self.row(role, req), progress.prefix_len * (role == "decode")
        is_apart = self.config.kv == "swa" and self.config.page_size == 1 and self.config.free_rule == "page_start"
        bare = req.kv.swa_evicted_seqlen if is_apart else 0
        self._uses("free", *["free_full"] * bool(bare))
        if bare:
            allocator.free_full(row[:bare])
        allocator.free(row[first + bare :])
        self.ends[role].req_to_token_pool.free(req)
        req.kv.kv_committed_len = req.kv.kv_allocated_len = 0
        if role == "decode":
            progress.lender = None
        if role == "decode" or progress.stage != "arrived":
            progress.stage, request.chunks = "ended", []

    def occupy(self, role: Role, num_slots: int) -> int | None:
        """Takes slots for good, and gives the last of them."""
        self._uses("alloc")
        _require(num_slots > 0, "there is no slot to take")
        slots = self.allocators[role].alloc(num_slots)
        return None if slots is None else int(slots[-1])

    def idle(self, role: Role) -> int:
        """A server with nothing to do lets the unified allocator pack its pages. It gives the number of moves."""
        self._uses("flush_opportunistic")
        return int(self.allocators[role].flush_opportunistic()) if self.config.kv == "unified" else 0

    # The transfer engine

    def copy(self, name: str) -> dict[str, int]:
        """Copies all that was sent. Nothing is written until every block has been found in the buffers."""
        request = self._request(name)
        _require(request.progress.is_in_flight("prefill"), "nothing was sent")
        self._uses("get_contiguous_buf_infos", "get_state_buf_infos", "read_page")
        assert request.destination is not None
        copies, runs = list[tuple[torch.Tensor, torch.Tensor]](), 0
        for chunk in request.chunks:
            first, request.pages_copied = request.pages_copied, request.pages_copied + len(chunk.page_indices)
            pairs = {KV: (chunk.page_indices, request.destination.page_indices[first : request.pages_copied])}
            if chunk.state_indices is not None and request.destination.state_indices is not None:
                pairs[STATE] = chunk.state_indices, request.destination.state_indices
            for number, (sources, targets) in pairs.items():
                found, num_buffers = self._blocks(number, sources, targets)
                copies, runs = copies + found, runs + len(found) // max(num_buffers, 1)
        for source, target in copies:
            target.copy_(source)
        request.progress.arrived, request.chunks = request.progress.sent, []
        if request.progress.stage == "sent":
            request.progress.stage = "arrived"
        return {"runs": runs, "bytes": sum(len(source) for source, _ in copies)}

    def _blocks(self, number: int, sources: Any, targets: Any) -> tuple[list[tuple[torch.Tensor, torch.Tensor]], int]:
        """Gives views of the source and the target of each block of one side, and the number of its buffers."""
        expect(rules.PAGES, f"{SIDE_NAMES[number]} pages at the decode end", len(sources), len(targets))
        infos = {
            role: end.get_state_buf_infos() if number == STATE else end.get_contiguous_buf_infos()
            for role, end in self.ends.items()
        }
        here, there = (self.memory[role].register(number, infos[role]) for role in ROLES)
        (from_addresses, _, item_lens), (to_addresses, _, _) = infos.values()
        on_the_wire = (np.asarray(pages, dtype=np.int32) for pages in (sources, targets))
        blocks = self.ends["prefill"].transfer_blocks(from_addresses, to_addresses, item_lens, *on_the_wire)
        found = [(here.at(int(src), int(size)), there.at(int(dst), int(size))) for src, dst, size in blocks]
        return found, len(here.buffers)
