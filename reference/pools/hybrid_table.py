"""pool.hybrid_req_to_token: the request table, with a state slot and tracking slots for each request."""

from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from kvconform.contract.allocators.mamba import MambaConfig
from kvconform.contract.pools import TransferCounter
from kvconform.contract.pools.hybrid_table import HybridReqToTokenConfig, MambaRequest, MambaRequestKv, MambaState
from kvconform.reference.allocators.mamba import MambaAllocator
from kvconform.reference.indices import as_list, as_tensor
from kvconform.reference.pools import preconditions
from kvconform.reference.pools.mamba_states import MambaPool
from kvconform.reference.pools.req_to_token import ReqToTokenPool

UNUSED = -1


class HybridReqToTokenPool(ReqToTokenPool):
    """The request table of a Mamba model, which also gives each request a slot for its state.

    With the extra buffer, a request also has one or two *places* for tracking slots, which hold copies of its state.
    """

    def __init__(self, config: HybridReqToTokenConfig) -> None:
        self._config = config
        self.enable_mamba_extra_buffer = config.enable_mamba_extra_buffer
        self.enable_mamba_extra_buffer_lazy = config.enable_mamba_extra_buffer_lazy
        self.num_places = 2 if config.enable_overlap_schedule else 1
        self._num_first_tracking_slots = 1 if config.enable_mamba_extra_buffer_lazy else self.num_places
        self._counter: TransferCounter | None = None
        self.mamba_allocator = MambaAllocator(MambaConfig(size=config.mamba_size))
        self.mamba_pool = MambaPool(config)
        self.req_index_to_mamba_index_mapping = torch.zeros(config.size + 1, dtype=torch.int32)
        self._tracking_map = torch.zeros(config.size + 1, self.num_places, dtype=torch.int64)
        if self.enable_mamba_extra_buffer:
            self.req_index_to_mamba_ping_pong_track_buffer_mapping = self._tracking_map
        super().__init__(config)

    def clear(self) -> None:
        """Frees every row and state slot, and zeroes both maps. The states stay. Rules: table.clear, mamba.maps."""
        super().clear()
        self.mamba_allocator.clear()
        self.req_index_to_mamba_index_mapping[:] = 0
        self._tracking_map[:] = 0

    def alloc(self, reqs: Sequence[Any]) -> list[int] | None:
        """Gives each request what it lacks of a row, a state slot and tracking slots, or gives None.

        Rules: mamba.admit, mamba.request, mamba.maps.
        """
        preconditions.hybrid_alloc(self, reqs)
        need_sizes = [1 for req in reqs if req.kv.mamba_pool_idx is None]
        need_sizes += [self._num_first_tracking_slots for req in reqs if self._lacks_tracking_slots(req.kv)]
        alloc = self._alloc_in_one_call if self._config.track_rule == "one_call" else self._alloc_by_request
        rows = alloc(reqs, need_sizes)
        for req, row in zip(reqs, rows or (), strict=False):
            self.req_index_to_mamba_index_mapping[row] = req.kv.mamba_pool_idx
            if self.enable_mamba_extra_buffer:
                self._tracking_map[row] = req.kv.mamba_ping_pong_track_buffer
        return rows

    def _alloc_by_request(self, reqs: Sequence[Any], need_sizes: list[int]) -> list[int] | None:
        """Up to SGLang 0.5.23, each request takes its state and then its tracking slots."""
        rows = super().alloc(reqs) if self.mamba_allocator.has_room_for(need_sizes) else None
        for req in reqs if rows else ():
            self._give_state(req.kv, self._take)
            self._give_tracking_slots(req.kv, self._take)
        return rows

    def _alloc_in_one_call(self, reqs: Sequence[Any], need_sizes: list[int]) -> list[int] | None:
        """In SGLang 1.0.1, the batch takes its rows, and then all its slots at once. The states get the first ones."""
        newcomers = [req for req in reqs if req.kv.req_pool_idx is None]
        rows = super().alloc(reqs)
        if rows is None:
            return None
        if not self.mamba_allocator.has_room_for([sum(need_sizes)]):
            for req in newcomers:
                self.free(req)
            return None
        slots = iter(self._take(sum(need_sizes)))
        for give in (self._give_state, self._give_tracking_slots):
            for req in reqs:
                give(req.kv, lambda count: list(islice(slots, count)))
        return rows

    def _give_state(self, kv: MambaRequestKv, take: Callable[[int], list[int]]) -> None:
        if kv.mamba_pool_idx is None:
            kv.mamba_pool_idx, kv.mamba_needs_clear = torch.tensor(take(1)[0]), True

    def _give_tracking_slots(self, kv: MambaRequestKv, take: Callable[[int], list[int]]) -> None:
        if self._lacks_tracking_slots(kv):
            unused = [UNUSED] * (self.num_places - self._num_first_tracking_slots)
            kv.mamba_ping_pong_track_buffer = as_tensor(take(self._num_first_tracking_slots) + unused)
            kv.mamba_next_track_idx, kv.mamba_last_track_idx = 0, self._num_first_tracking_slots - 1

    def _lacks_tracking_slots(self, kv: MambaRequestKv) -> bool:
        return self.enable_mamba_extra_buffer and kv.mamba_ping_pong_track_buffer is None

    def _take(self, need_size: int) -> list[int]:
        slots = self.mamba_allocator.alloc(need_size)
        assert slots is not None
        return as_list(slots)

    def free_mamba_cache(self, req: MambaRequest, mamba_ping_pong_track_buffer_to_keep: int | None = None) -> None:
        """Frees the state slot, then the tracking slots but the one at the place to keep. Rules: mamba.release."""
        kv, keep = req.kv, mamba_ping_pong_track_buffer_to_keep
        preconditions.free_mamba_cache(self, kv, keep)
        assert kv.mamba_pool_idx is not None
        slots = [int(kv.mamba_pool_idx)]
        if self.enable_mamba_extra_buffer:
            slots += [slot for place, slot in enumerate(self.tracking_slots(kv)) if place != keep and slot != UNUSED]
        self.mamba_allocator.free(as_tensor(slots))
        kv.mamba_pool_idx = kv.mamba_ping_pong_track_buffer = None
        kv.mamba_next_track_idx = kv.mamba_last_track_idx = None

    def set_mamba_ping_pong_slot(self, req: MambaRequest, idx: int, value: int | Tensor) -> None:
        """Puts a slot at tracking place `idx`. What was there passes to the caller. Rules: mamba.tracking."""
        kv = req.kv
        preconditions.set_tracking_slot(self, kv, idx, int(value))
        assert kv.mamba_ping_pong_track_buffer is not None
        kv.mamba_ping_pong_track_buffer[idx] = int(value)
        self._tracking_map[kv.req_pool_idx] = kv.mamba_ping_pong_track_buffer

    def donate_mamba_ping_pong_slot(self, req: MambaRequest, new_slot: Tensor) -> Tensor:
        """Gives the slot of the latest tracked state, and puts `new_slot` in its place. Rules: mamba.tracking."""
        preconditions.donate_tracking_slot(self, req.kv, new_slot)
        place = req.kv.mamba_last_track_idx
        assert place is not None
        donated = self.tracking_slots(req.kv)[place]
        self.set_mamba_ping_pong_slot(req, place, new_slot[0])
        return as_tensor([donated])

    @staticmethod
    def tracking_slots(kv: MambaRequestKv) -> list[int]:
        """Gives the slot at each of a request's tracking places, and -1 at an unused one."""
        return [] if kv.mamba_ping_pong_track_buffer is None else as_list(kv.mamba_ping_pong_track_buffer)

    def slots_of(self, kv: MambaRequestKv) -> list[int]:
        """Gives every slot that a request holds: its state slot, and then its tracking slots."""
        state = [] if kv.mamba_pool_idx is None else [int(kv.mamba_pool_idx)]
        return state + [slot for slot in self.tracking_slots(kv) if slot != UNUSED]

    def get_mamba_indices(self, req_indices: Tensor) -> Tensor:
        """Gives the state slot of each row. Rules: mamba.maps."""
        preconditions.rows_in_table(self, as_list(req_indices))
        return self.req_index_to_mamba_index_mapping[req_indices]

    def translate_mamba_indices(self, mamba_indices: Tensor) -> Tensor:
        """Gives its input, as a state slot is its own place in the pool. Rules: mamba.maps."""
        return mamba_indices

    def register_layer_transfer_counter(self, layer_transfer_counter: TransferCounter | None) -> None:
        """Sets the counter on which `mamba2_layer_cache` waits. Rules: mamba.layer."""
        self._counter = layer_transfer_counter

    def mamba2_layer_cache(self, layer_id: int) -> MambaState:
        """Waits until the layer has been loaded, and gives views of its states. Rules: mamba.layer."""
        preconditions.mamba_layer(layer_id, self._config.mamba_layer_ids)
        if self._counter is not None:
            self._counter.wait_until(layer_id - self._config.start_layer)
        layer = self._config.mamba_layer_ids.index(layer_id)
        conv, temporal = self.mamba_pool.mamba_cache
        return MambaState([tensor[layer] for tensor in conv], temporal[layer])


CLASSES = {"pool.hybrid_req_to_token": HybridReqToTokenPool}
