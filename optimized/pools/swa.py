"""pool.swa: two of the backend's own MHA pools. An unmapped slot translates to 0, which their writes skip."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvconform.contract import IllegalCallError
from kvconform.contract.pools import BufferInfos, Layer, Scale, TransferCounter
from kvconform.contract.pools.swa import SwaPoolConfig, WriteLoc
from kvconform.optimized.checks import check, check_vectors
from kvconform.optimized.kernels import Kernels
from kvconform.optimized.pools.mha import MhaPool
from kvconform.optimized.pools.slots import check_move, check_slots, translate


class _Snapshot(NamedTuple):
    length: int
    full_rows: Any
    window_rows: Any
    window_positions: Tensor
    """Where each window row is among the `length` slots."""


class SwaPool:
    def __init__(
        self, config: SwaPoolConfig, kernels: Kernels, device: torch.device, create: Callable[..., MhaPool]
    ) -> None:
        self.size, self.size_swa, self.page_size = config.size, config.size_swa, config.page_size
        self.dtype: torch.dtype = getattr(torch, config.dtype)
        self.device = device
        self.full_kv_pool, self.swa_kv_pool = map(create, config.parts())
        kinds = (self.full_kv_pool, config.full_attention_layer_ids), (self.swa_kv_pool, config.swa_attention_layer_ids)
        self._layers = {layer_id: (pool, at) for pool, ids in kinds for at, layer_id in enumerate(ids)}
        self.start_layer, self.layer_num = 0, len(self._layers)
        self.full_to_swa_index_mapping: Tensor | None = None
        self._debug = config.debug
        self._transfer_counter: TransferCounter | None = None

    def register_mapping(self, full_to_swa_index_mapping: Tensor) -> None:
        self.full_to_swa_index_mapping = full_to_swa_index_mapping

    def register_layer_transfer_counter(self, layer_transfer_counter: TransferCounter | None) -> None:
        self._transfer_counter = layer_transfer_counter

    def translate_loc_from_full_to_swa(self, kv_indices: Tensor) -> Tensor:
        return translate(self.full_to_swa_index_mapping, kv_indices, self._debug)

    def set_kv_buffer(
        self,
        layer: Layer,
        loc_info: Tensor | WriteLoc,
        cache_k: Tensor,
        cache_v: Tensor,
        k_scale: Scale = None,
        v_scale: Scale = None,
    ) -> None:
        pool, at = self._layer(layer.layer_id)
        if not isinstance(loc_info, Tensor):
            loc_info = loc_info.loc if pool is self.full_kv_pool else loc_info.swa_loc
        pool.set_kv_buffer(layer, loc_info, cache_k, cache_v, k_scale, v_scale, layer_id_override=at)

    def get_key_buffer(self, layer_id: int) -> Tensor:
        pool, at = self._await_layer(layer_id)
        return pool.get_key_buffer(at)

    def get_value_buffer(self, layer_id: int) -> Tensor:
        pool, at = self._await_layer(layer_id)
        return pool.get_value_buffer(at)

    def get_kv_buffer(self, layer_id: int) -> tuple[Tensor, Tensor]:
        pool, at = self._await_layer(layer_id)
        return pool.get_kv_buffer(at)

    def move_kv_cache(self, tgt_loc: Tensor, src_loc: Tensor) -> None:
        peers = self.translate_loc_from_full_to_swa(tgt_loc), self.translate_loc_from_full_to_swa(src_loc)
        check_move(*peers, self.size_swa + self.page_size, self._debug)  # Before the full pool changes.
        self.full_kv_pool.move_kv_cache(tgt_loc, src_loc)
        self.swa_kv_pool.move_kv_cache(*peers)

    def get_cpu_copy(self, indices: Tensor) -> _Snapshot:
        """Takes a snapshot without the unmapped window rows. That costs no wait, as a copy to the host waits anyway."""
        full_rows = self.full_kv_pool.get_cpu_copy(indices)
        mapped = self.full_to_swa_index_mapping is not None
        peers = self._window_slots(indices, written=False) if mapped else indices[:0]
        positions = peers.nonzero()[:, 0]
        return _Snapshot(len(indices), full_rows, self.swa_kv_pool.get_cpu_copy(peers[positions]), positions.cpu())

    def load_cpu_copy(self, kv_cache_cpu: _Snapshot, indices: Tensor) -> None:
        check(isinstance(kv_cache_cpu, _Snapshot), "the backup is from another kind of pool")
        check_vectors(indices)
        check(len(indices) == kv_cache_cpu.length, f"the backup has {kv_cache_cpu.length} slots, not {len(indices)}")
        peers = None
        if self.full_to_swa_index_mapping is not None:
            peers = self._window_slots(indices[kv_cache_cpu.window_positions.to(indices.device)], written=True)
            if self._debug:
                self.translate_loc_from_full_to_swa(indices)  # Every slot must have an entry, used or not.
        self.full_kv_pool.load_cpu_copy(kv_cache_cpu.full_rows, indices)
        if peers is not None:
            self.swa_kv_pool.load_cpu_copy(kv_cache_cpu.window_rows, peers)

    def get_contiguous_buf_infos(self) -> BufferInfos:
        return self.full_kv_pool.get_contiguous_buf_infos()

    def get_state_buf_infos(self) -> BufferInfos:
        return self.swa_kv_pool.get_contiguous_buf_infos()

    def get_kv_size_bytes(self) -> tuple[int, int]:
        full, window = self.full_kv_pool.get_kv_size_bytes(), self.swa_kv_pool.get_kv_size_bytes()
        return full[0] + window[0], full[1] + window[1]

    def _window_slots(self, loc: Tensor, written: bool) -> Tensor:
        """Translates slots and checks the result now, as the window pool is called only after the full one changes."""
        peers = self.translate_loc_from_full_to_swa(loc)
        check_slots(peers, self.size_swa + self.page_size, written, self._debug)
        return peers

    def _layer(self, layer_id: int) -> tuple[MhaPool, int]:
        if layer_id not in self._layers:
            raise IllegalCallError(f"layer {layer_id} is not one of {sorted(self._layers)}")
        return self._layers[layer_id]

    def _await_layer(self, layer_id: int) -> tuple[MhaPool, int]:
        found = self._layer(layer_id)
        if self._transfer_counter is not None:
            self._transfer_counter.wait_until(layer_id)
        return found


CLASSES = {"pool.swa": SwaPool}
