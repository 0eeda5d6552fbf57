"""pool.hybrid_req_to_token. A batch takes all its slots in one read, and writes each map once."""

from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvconform.contract import IllegalCallError
from kvconform.contract.allocators.mamba import MambaConfig
from kvconform.contract.pools import TransferCounter
from kvconform.contract.pools.hybrid_table import HybridReqToTokenConfig, MambaRequest, MambaRequestKv, MambaState
from kvconform.optimized.allocators.mamba import MambaAllocator
from kvconform.optimized.checks import check, check_range, check_vectors
from kvconform.optimized.device import upload
from kvconform.optimized.kernels import Kernels
from kvconform.optimized.pools.mamba_states import MambaPool
from kvconform.optimized.pools.req_to_token import ReqToTokenPool


class HybridReqToTokenPool(ReqToTokenPool):
    _allocator_class = MambaAllocator

    def __init__(self, config: HybridReqToTokenConfig, kernels: Kernels, device: torch.device) -> None:
        self.enable_mamba_extra_buffer = config.enable_mamba_extra_buffer
        self.enable_mamba_extra_buffer_lazy = config.enable_mamba_extra_buffer_lazy
        self._lazy = config.enable_mamba_extra_buffer_lazy
        self._in_one_call = config.track_rule == "one_call"
        self._places = 1 + config.enable_overlap_schedule
        self._layers = {layer_id: layer for layer, layer_id in enumerate(config.mamba_layer_ids)}
        self._start_layer = config.start_layer
        self._counter: TransferCounter | None = None
        slots = MambaConfig(size=config.mamba_size, debug=config.debug)
        self.mamba_allocator = self._allocator_class(slots, kernels, device)
        self.mamba_pool = MambaPool(config, kernels, device)
        self.req_index_to_mamba_index_mapping = torch.empty(config.size + 1, dtype=torch.int32, device=device)
        self._tracks_by_row = torch.empty((config.size + 1, self._places), dtype=torch.int64, device=device)
        if self.enable_mamba_extra_buffer:
            self.req_index_to_mamba_ping_pong_track_buffer_mapping = self._tracks_by_row
        super().__init__(config, kernels, device)

    def clear(self) -> None:
        super().clear()
        self.mamba_allocator.clear()
        self.req_index_to_mamba_index_mapping.zero_()
        self._tracks_by_row.zero_()

    def alloc(self, reqs: Sequence[Any]) -> list[int] | None:
        kvs = [req.kv for req in reqs]
        if not kvs:
            return []
        kept_rows = [kv.req_pool_idx for kv in kvs if kv.req_pool_idx is not None]
        if self._debug:
            check(len(set(map(id, reqs))) == len(reqs), "a request is repeated")
            self._check_allocated(kept_rows)
            self.mamba_allocator.check_allocated(torch.cat([self._slots_of(kv) for kv in kvs]))
        if (num_new := len(kvs) - len(kept_rows)) > self.available_size():
            return None
        if not self._give_slots(kvs):
            if self._in_one_call:  # The rows come back with a new generation.
                self.free_rows(self.alloc_rows(num_new) or ())
            return None
        rows = super().alloc(reqs)
        on_device = upload(np.array(rows), self.device)
        self.req_index_to_mamba_index_mapping[on_device] = torch.stack([kv.mamba_pool_idx for kv in kvs]).int()
        if self.enable_mamba_extra_buffer:
            self._tracks_by_row[on_device] = torch.stack([kv.mamba_ping_pong_track_buffer for kv in kvs])
        return rows

    def _give_slots(self, kvs: list[MambaRequestKv]) -> bool:
        num_tracks = 1 if self._lazy else self._places
        needs = []
        for kv in kvs:
            if kv.mamba_pool_idx is None:
                needs.append((kv, False))
            if self.enable_mamba_extra_buffer and kv.mamba_ping_pong_track_buffer is None:
                needs.append((kv, True))
        if self._in_one_call:
            needs.sort(key=itemgetter(1))
        sizes = [num_tracks if tracks else 1 for _, tracks in needs]
        taken = self.mamba_allocator.alloc_each([sum(sizes)] if self._in_one_call and sizes else sizes)
        if taken and self._in_one_call:
            taken = list(torch.split(taken[0], sizes))
        if taken is None:
            return False
        tracked = []
        for (kv, tracks), slots in zip(needs, taken, strict=True):
            if tracks:
                tracked.append((kv, slots))
            else:
                kv.mamba_pool_idx, kv.mamba_needs_clear = slots[0], True
        if tracked:
            first = torch.stack([slots for _, slots in tracked])
            buffers = torch.nn.functional.pad(first, (0, self._places - num_tracks), value=-1)
            for (kv, _), buffer in zip(tracked, buffers, strict=True):
                kv.mamba_ping_pong_track_buffer = buffer
                kv.mamba_next_track_idx, kv.mamba_last_track_idx = 0, num_tracks - 1
        return True

    def free_mamba_cache(self, req: MambaRequest, mamba_ping_pong_track_buffer_to_keep: int | None = None) -> None:
        """Frees a request's Mamba slots. With lazy tracking it waits for the device, to learn which places are used."""
        kv, keep = req.kv, mamba_ping_pong_track_buffer_to_keep
        if kv.mamba_pool_idx is None:
            raise IllegalCallError("the request holds no state slot")
        slots = kv.mamba_pool_idx.view(1)
        if self.enable_mamba_extra_buffer:
            tracks = self._tracks(kv)
            check(keep is None or 0 <= keep < self._places, "the place to keep is not a tracking place")
            slots = torch.cat([slots, tracks] if keep is None else [slots, tracks[:keep], tracks[keep + 1 :]])
        self.mamba_allocator.free(slots[slots != -1] if self._lazy else slots)
        kv.mamba_pool_idx = kv.mamba_ping_pong_track_buffer = None
        kv.mamba_next_track_idx = kv.mamba_last_track_idx = None

    def set_mamba_ping_pong_slot(self, req: MambaRequest, idx: int, value: int | Tensor) -> None:
        tracks = self._tracks(req.kv)
        check(0 <= idx < self._places, "idx is not a tracking place")
        if self._debug and not (self._lazy and value == -1):
            slot = torch.tensor([int(value)], device=self.device)
            self.mamba_allocator.check_allocated(slot)
            check(not torch.isin(slot, self._slots_of(req.kv)), "the request holds that slot already")
        tracks[idx].fill_(value)
        self._tracks_by_row[req.kv.req_pool_idx] = tracks

    def donate_mamba_ping_pong_slot(self, req: MambaRequest, new_slot: Tensor) -> Tensor:
        tracks, place = self._tracks(req.kv), req.kv.mamba_last_track_idx
        if place is None or (self._debug and tracks[place] == -1):
            raise IllegalCallError("the request has no tracked state")
        donated = tracks[place : place + 1].clone()
        check_vectors(donated, new_slot)
        self.set_mamba_ping_pong_slot(req, place, new_slot[0])
        return donated

    def _tracks(self, kv: MambaRequestKv) -> Tensor:
        if kv.req_pool_idx is None or kv.mamba_ping_pong_track_buffer is None:
            raise IllegalCallError("the request holds no row or no tracking slots")
        if self._debug:
            self._check_allocated([kv.req_pool_idx])
        return kv.mamba_ping_pong_track_buffer

    def _slots_of(self, kv: MambaRequestKv) -> Tensor:
        """Gives every Mamba slot that a request holds. It waits for the device, and is for `debug` only."""
        parts = [part for part in (kv.mamba_pool_idx, kv.mamba_ping_pong_track_buffer) if part is not None]
        return torch.cat([self._tracks_by_row.new_empty(0), *(part[part != -1] for part in parts)])

    def get_mamba_indices(self, req_indices: Tensor) -> Tensor:
        if self._debug:
            check_range(req_indices, 0, self.size + 1, "row")
        return self.req_index_to_mamba_index_mapping[req_indices]

    def translate_mamba_indices(self, mamba_indices: Tensor) -> Tensor:
        return mamba_indices

    def register_layer_transfer_counter(self, layer_transfer_counter: TransferCounter | None) -> None:
        self._counter = layer_transfer_counter

    def mamba2_layer_cache(self, layer_id: int) -> MambaState:
        check(layer_id in self._layers, "the layer is not a Mamba layer")
        if self._counter is not None:
            self._counter.wait_until(layer_id - self._start_layer)
        layer, cache = self._layers[layer_id], self.mamba_pool.mamba_cache
        return MambaState([conv[layer] for conv in cache.conv], cache.temporal[layer])


CLASSES = {"pool.hybrid_req_to_token": HybridReqToTokenPool}
