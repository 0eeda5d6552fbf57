"""pool.hybrid_req_to_token: the request table, with a state slot and tracking slots for each request."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kvconform.contract import IllegalCallError
from kvconform.contract.allocators.mamba import MambaConfig
from kvconform.contract.pools import TransferCounter
from kvconform.contract.pools.hybrid_table import HybridReqToTokenConfig, MambaRequest, MambaRequestKv, MambaState
from kvconform.reference.allocators.mamba import MambaAllocator
from kvconform.reference.indices import as_list, as_tensor
from kvconform.reference.pools.mamba_states import MambaPool
from kvconform.reference.pools.req_to_token import ReqToTokenPool
from kvconform.reference.preconditions import require, require_within

UNUSED = -1


class HybridReqToTokenPool(ReqToTokenPool):
    def __init__(self, config: HybridReqToTokenConfig) -> None:
        self._config = config
        self.enable_mamba_extra_buffer = config.enable_mamba_extra_buffer
        self.enable_mamba_extra_buffer_lazy = config.enable_mamba_extra_buffer_lazy
        self._num_places = 2 if config.enable_overlap_schedule else 1
        self._first_tracks = 1 if config.enable_mamba_extra_buffer_lazy else self._num_places
        self._counter: TransferCounter | None = None
        self.mamba_allocator = MambaAllocator(MambaConfig(size=config.mamba_size))
        self.mamba_pool = MambaPool(config)
        self.req_index_to_mamba_index_mapping = torch.zeros(config.size + 1, dtype=torch.int32)
        self._track_map = torch.zeros(config.size + 1, self._num_places, dtype=torch.int64)
        if self.enable_mamba_extra_buffer:
            self.req_index_to_mamba_ping_pong_track_buffer_mapping = self._track_map
        super().__init__(config)

    def clear(self) -> None:
        super().clear()
        self.mamba_allocator.clear()
        self.req_index_to_mamba_index_mapping[:] = 0
        self._track_map[:] = 0

    def alloc(self, reqs: Sequence[Any]) -> list[int] | None:
        require(len({id(req) for req in reqs}) == len(reqs), "a request is named twice")
        self._require_allocated([req.kv.req_pool_idx for req in reqs if req.kv.req_pool_idx is not None])
        self.mamba_allocator.check_free([slot for req in reqs for slot in _slots_of(req.kv)])
        need_sizes = [1 for req in reqs if req.kv.mamba_pool_idx is None]
        need_sizes += [self._first_tracks for req in reqs if self._lacks_tracks(req.kv)]
        if not self.mamba_allocator.has_room_for(need_sizes):
            return None
        rows = super().alloc(reqs)
        if rows is None:
            return None
        for req, row in zip(reqs, rows, strict=True):
            if req.kv.mamba_pool_idx is None:
                req.kv.mamba_pool_idx = torch.tensor(self._take(1)[0])
                req.kv.mamba_needs_clear = True
            if self._lacks_tracks(req.kv):
                unused = [UNUSED] * (self._num_places - self._first_tracks)
                req.kv.mamba_ping_pong_track_buffer = as_tensor(self._take(self._first_tracks) + unused)
                req.kv.mamba_next_track_idx = 0
                req.kv.mamba_last_track_idx = self._first_tracks - 1
            self.req_index_to_mamba_index_mapping[row] = req.kv.mamba_pool_idx
            if self.enable_mamba_extra_buffer:
                self._track_map[row] = req.kv.mamba_ping_pong_track_buffer
        return rows

    def _lacks_tracks(self, kv: MambaRequestKv) -> bool:
        return self.enable_mamba_extra_buffer and kv.mamba_ping_pong_track_buffer is None

    def _take(self, need_size: int) -> list[int]:
        slots = self.mamba_allocator.alloc(need_size)
        assert slots is not None
        return as_list(slots)

    def free_mamba_cache(self, req: MambaRequest, mamba_ping_pong_track_buffer_to_keep: int | None = None) -> None:
        kv, keep = req.kv, mamba_ping_pong_track_buffer_to_keep
        if kv.mamba_pool_idx is None:
            raise IllegalCallError("the request has no state slot")
        slots = [int(kv.mamba_pool_idx)]
        if self.enable_mamba_extra_buffer:
            tracks = as_list(self._tracks(kv))
            require_within([] if keep is None else [keep], 0, self._num_places - 1, "the place to keep")
            slots += [slot for place, slot in enumerate(tracks) if place != keep and slot != UNUSED]
        self.mamba_allocator.free(as_tensor(slots))
        kv.mamba_pool_idx = kv.mamba_ping_pong_track_buffer = None
        kv.mamba_next_track_idx = kv.mamba_last_track_idx = None

    def set_mamba_ping_pong_slot(self, req: MambaRequest, idx: int, value: int | Tensor) -> None:
        tracks, slot = self._tracks(req.kv), int(value)
        require_within([idx], 0, self._num_places - 1, "place")
        if slot == UNUSED:
            require(self._config.enable_mamba_extra_buffer_lazy, "only lazy tracking may leave a place unused")
        else:
            self.mamba_allocator.check_free([slot])
            require(slot not in _slots_of(req.kv), f"the request already holds slot {slot}")
        tracks[idx] = slot
        self._track_map[req.kv.req_pool_idx] = tracks

    def donate_mamba_ping_pong_slot(self, req: MambaRequest, new_slot: Tensor) -> Tensor:
        tracks, place = as_list(self._tracks(req.kv)), req.kv.mamba_last_track_idx
        require(len(as_list(new_slot)) == 1, f"new_slot has {len(new_slot)} slots, not 1")
        if place is None or tracks[place] == UNUSED:
            raise IllegalCallError("the request has no tracked state to donate")
        self.set_mamba_ping_pong_slot(req, place, new_slot[0])
        return as_tensor([tracks[place]])

    def _tracks(self, kv: MambaRequestKv) -> Tensor:
        if kv.mamba_ping_pong_track_buffer is None or kv.req_pool_idx is None:
            raise IllegalCallError("the request needs tracking slots and a row")
        self._require_allocated([kv.req_pool_idx])
        return kv.mamba_ping_pong_track_buffer

    def get_mamba_indices(self, req_indices: Tensor) -> Tensor:
        require_within(as_list(req_indices), 0, self.size, "row")
        return self.req_index_to_mamba_index_mapping[req_indices]

    def translate_mamba_indices(self, mamba_indices: Tensor) -> Tensor:
        return mamba_indices

    def register_layer_transfer_counter(self, layer_transfer_counter: TransferCounter | None) -> None:
        self._counter = layer_transfer_counter

    def mamba2_layer_cache(self, layer_id: int) -> MambaState:
        require(layer_id in self._config.mamba_layer_ids, f"layer {layer_id} is no Mamba layer")
        if self._counter is not None:
            self._counter.wait_until(layer_id - self._config.start_layer)
        layer = self._config.mamba_layer_ids.index(layer_id)
        conv, temporal = self.mamba_pool.mamba_cache
        return MambaState([tensor[layer] for tensor in conv], temporal[layer])


def _slots_of(kv: MambaRequestKv) -> list[int]:
    state = [] if kv.mamba_pool_idx is None else [int(kv.mamba_pool_idx)]
    tracks = [] if kv.mamba_ping_pong_track_buffer is None else as_list(kv.mamba_ping_pong_track_buffer)
    return state + [slot for slot in tracks if slot != UNUSED]
