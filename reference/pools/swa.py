"""pool.swa: one MHA pool for the full-attention layers, and a smaller one for the window layers."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvconform.contract.pools import BufferInfos, Layer, Scale, TransferCounter
from kvconform.contract.pools.swa import SwaPoolConfig, WriteLoc
from kvconform.reference.indices import as_list, as_tensor
from kvconform.reference.pools import preconditions
from kvconform.reference.pools.mha import MhaPool
from kvconform.reference.pools.slots import look_up


class Backup(NamedTuple):
    """A snapshot of some full slots. `window` has rows only for those slots that `was_mapped` marks."""

    full: Any
    window: Any
    was_mapped: list[bool]


class SwaPool:
    """The pool of a model with sliding-window layers. It passes each call on to the pool that has the layer."""

    def __init__(self, config: SwaPoolConfig, create: Callable[..., MhaPool]) -> None:
        self.size = config.size
        self.size_swa = config.size_swa
        self.page_size = config.page_size
        self.dtype: torch.dtype = getattr(torch, config.dtype)
        self.device = torch.device("cpu")
        self._full_ids = config.full_attention_layer_ids
        self._window_ids = config.swa_attention_layer_ids
        self.layer_num = len(self._full_ids) + len(self._window_ids)
        self.start_layer = 0
        self.full_kv_pool, self.swa_kv_pool = (create(part) for part in config.parts())
        self.full_to_swa_index_mapping: Tensor | None = None
        self._counter: TransferCounter | None = None

    def register_mapping(self, full_to_swa_index_mapping: Tensor) -> None:
        """Keeps the allocator's own tensor, so that later changes to it show here. Rules: pool.translate."""
        self.full_to_swa_index_mapping = full_to_swa_index_mapping

    def translate_loc_from_full_to_swa(self, kv_indices: Tensor) -> Tensor:
        """Gives the window slot of each full slot. Rules: pool.translate."""
        return look_up(self.full_to_swa_index_mapping, kv_indices)

    def set_kv_buffer(
        self,
        layer: Layer,
        loc_info: Tensor | WriteLoc,
        cache_k: Tensor,
        cache_v: Tensor,
        k_scale: Scale = None,
        v_scale: Scale = None,
    ) -> None:
        """Stores rows in the layer's pool. The slots are that pool's, and are not translated. Rules: swa-pool.store."""
        pool, number = self._find(layer.layer_id)
        if not isinstance(loc_info, Tensor):
            loc_info = loc_info.swa_loc if pool is self.swa_kv_pool else loc_info.loc
        pool.set_kv_buffer(layer, loc_info, cache_k, cache_v, k_scale, v_scale, layer_id_override=number)

    def register_layer_transfer_counter(self, layer_transfer_counter: TransferCounter | None) -> None:
        """Sets the counter on which each getter waits for its layer's id. Rules: pool.layer-wait."""
        self._counter = layer_transfer_counter

    def get_kv_buffer(self, layer_id: int) -> tuple[Tensor, Tensor]:
        """Gives views of one layer's keys and values. Rules: pool.read, pool.layer-wait."""
        pool, number = self._find(layer_id)
        if self._counter is not None:
            self._counter.wait_until(layer_id)
        return pool.get_kv_buffer(number)

    def get_key_buffer(self, layer_id: int) -> Tensor:
        """Gives a view of one layer's keys. Rules: pool.read, pool.layer-wait."""
        return self.get_kv_buffer(layer_id)[0]

    def get_value_buffer(self, layer_id: int) -> Tensor:
        """Gives a view of one layer's values. Rules: pool.read, pool.layer-wait."""
        return self.get_kv_buffer(layer_id)[1]

    def move_kv_cache(self, tgt_loc: Tensor, src_loc: Tensor) -> None:
        """Moves full slots in the full pool, and their window slots in the window pool. Rules: swa-pool.move."""
        window_tgt = self.translate_loc_from_full_to_swa(tgt_loc)
        window_src = self.translate_loc_from_full_to_swa(src_loc)
        preconditions.swa_move(self, window_tgt, window_src)
        self.full_kv_pool.move_kv_cache(tgt_loc, src_loc)
        self.swa_kv_pool.move_kv_cache(window_tgt, window_src)

    def get_cpu_copy(self, indices: Tensor) -> Backup:
        """Copies the rows of these full slots, and the window rows of the mapped ones. Rules: swa-pool.backup."""
        peers = self._peers(indices)
        return Backup(
            full=self.full_kv_pool.get_cpu_copy(indices),
            window=self.swa_kv_pool.get_cpu_copy(as_tensor(peer for peer in peers if peer != 0)),
            was_mapped=[peer != 0 for peer in peers],
        )

    def load_cpu_copy(self, kv_cache_cpu: Backup, indices: Tensor) -> None:
        """Restores every full row, and the window rows of slots mapped both then and now. Rules: swa-pool.backup."""
        preconditions.swa_load_cpu_copy(kv_cache_cpu, indices)
        peers = self._peers(indices)
        # A row whose slot is unmapped now goes to slot 0, and so nowhere.
        window_loc = as_tensor(peer for peer, kept in zip(peers, kv_cache_cpu.was_mapped, strict=True) if kept)
        preconditions.targets(window_loc, self.size_swa + self.page_size)
        self.full_kv_pool.load_cpu_copy(kv_cache_cpu.full, indices)
        self.swa_kv_pool.load_cpu_copy(kv_cache_cpu.window, window_loc)

    def get_contiguous_buf_infos(self) -> BufferInfos:
        """Describes the full pool's buffers. Rules: pool.buffer-infos."""
        return self.full_kv_pool.get_contiguous_buf_infos()

    def get_state_buf_infos(self) -> BufferInfos:
        """Describes the window pool's buffers. Rules: pool.buffer-infos."""
        return self.swa_kv_pool.get_contiguous_buf_infos()

    def get_kv_size_bytes(self) -> tuple[int, int]:
        """Counts the bytes of both pools' keys, and those of their values. Rules: pool.sizes."""
        full_k, full_v = self.full_kv_pool.get_kv_size_bytes()
        window_k, window_v = self.swa_kv_pool.get_kv_size_bytes()
        return full_k + window_k, full_v + window_v

    def _find(self, layer_id: int) -> tuple[MhaPool, int]:
        """Gives the pool that has this layer, and the layer's number there."""
        if layer_id in self._window_ids:
            return self.swa_kv_pool, self._window_ids.index(layer_id)
        preconditions.swa_layer(layer_id, self._full_ids)
        return self.full_kv_pool, self._full_ids.index(layer_id)

    def _peers(self, indices: Tensor) -> list[int]:
        """Gives each full slot's window slot, or 0 if it has none. Before a mapping is registered, none has one."""
        if self.full_to_swa_index_mapping is None:
            return [0] * len(as_list(indices))
        return as_list(self.translate_loc_from_full_to_swa(indices))


CLASSES = {"pool.swa": SwaPool}
