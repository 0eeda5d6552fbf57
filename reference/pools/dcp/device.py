"""pool.dcp_mha, pool.dcp_mla and pool.dcp_dsa: plain pools whose calls pick their own rank's slots."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvconform.contract.pools import Layer, Scale
from kvconform.contract.pools.dcp import DcpDsaConfig, Share, share_of
from kvconform.contract.pools.dsv4 import Dsv4IndexConfig
from kvconform.reference.indices import as_list, as_tensor
from kvconform.reference.pools import preconditions as plain_preconditions
from kvconform.reference.pools.base import KvPool
from kvconform.reference.pools.dcp import preconditions
from kvconform.reference.pools.mha import MhaPool
from kvconform.reference.pools.mla import MlaPool
from kvconform.reference.pools.pages import IndexPool
from kvconform.reference.pools.slots import without_padding


def own_rows(share: Share, slots: list[int]) -> Tensor:
    """Leaves out the slots of other ranks, and gives the rows of the rest. Rules: dcp.owner, dcp.held-once."""
    return as_tensor(slot // share.span for slot in slots if slot % share.span == share.rank)


class _Backup(NamedTuple):
    num_slots: int
    """Of all ranks together."""
    rows: list[Tensor]


class _RankPool(KvPool):
    """What the pools of one rank share. A replicated pool counts as the only rank. Rules: dcp.replicated."""

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self._share = share_of(config)
        self._num_all_slots = (config.size + config.page_size) * self._share.span

    def filter_dcp_local_kv_indices(self, kv_indices: Tensor) -> Tensor:
        """Gives the rows of this rank's slots, in their order. Rules: dcp.owner."""
        preconditions.sources(as_list(kv_indices), self._num_all_slots)
        return own_rows(self._share, as_list(kv_indices)).to(kv_indices.dtype)

    def get_dcp_lens(self, lens: Tensor, start: Tensor | None = None) -> Tensor:
        """Counts this rank's positions in each range. Rules: dcp.lens."""
        starts = [0] * len(as_list(lens)) if start is None else as_list(start)
        preconditions.lengths(as_list(lens), starts)
        span, rank = self._share
        counts = []
        for first, length in zip(starts, as_list(lens), strict=True):
            own_before_end, own_before_first = range(rank, first + length, span), range(rank, first, span)
            counts.append(len(own_before_end) - len(own_before_first))
        return torch.tensor(counts, dtype=lens.dtype)

    def move_kv_cache(self, tgt_loc: Tensor, src_loc: Tensor) -> None:
        """Copies the pairs that this rank owns, by way of a snapshot of their sources. Rules: dcp.move."""
        preconditions.move(as_list(tgt_loc), as_list(src_loc), self._num_all_slots, self._share.span)
        targets, sources = map(as_list, without_padding(tgt_loc, src_loc))
        super().load_cpu_copy(super().get_cpu_copy(own_rows(self._share, sources)), own_rows(self._share, targets))

    def get_cpu_copy(self, indices: Tensor) -> Any:
        """Copies the rows of this rank's slots out of every buffer. Rules: dcp.backup."""
        slots = as_list(indices)
        preconditions.in_turn(slots, self._num_all_slots, self._share.span)
        return _Backup(len(slots), super().get_cpu_copy(own_rows(self._share, slots)))

    def load_cpu_copy(self, kv_cache_cpu: Any, indices: Tensor) -> None:
        """Writes a snapshot to the rows of this rank's new slots. Rules: dcp.backup."""
        slots = as_list(indices)
        preconditions.backup_of(_Backup, kv_cache_cpu)
        preconditions.in_turn(slots, self._num_all_slots, self._share.span)
        preconditions.load_cpu_copy(kv_cache_cpu.num_slots, slots, self._num_all_slots)
        super().load_cpu_copy(kv_cache_cpu.rows, own_rows(self._share, slots))


class DcpMhaPool(_RankPool, MhaPool):
    """One rank's MHA pool. The caller of a store has divided the slots, and says which tokens are this rank's."""

    def set_kv_buffer(
        self,
        layer: Layer,
        loc: Tensor,
        cache_k: Tensor,
        cache_v: Tensor,
        k_scale: Scale = None,
        v_scale: Scale = None,
        layer_id_override: int | None = None,
        dcp_kv_mask: Tensor | None = None,
    ) -> None:
        """Stores the tokens that the mask keeps. The others become padding. Rules: dcp.store, dcp.not-owned."""
        rows = as_list(loc)
        if dcp_kv_mask is not None:
            preconditions.mask(loc, dcp_kv_mask)
            rows = [row if is_own else 0 for row, is_own in zip(rows, dcp_kv_mask.tolist(), strict=True)]
        super().set_kv_buffer(layer, as_tensor(rows), cache_k, cache_v, k_scale, v_scale, layer_id_override)


class DcpMlaPool(_RankPool, MlaPool):
    """One rank's MLA pool. A store takes slots, and `get_mla_kv_buffer` takes rows. Rules: dcp.read."""

    def owned_write_rows(self, loc: Tensor) -> Tensor:
        """Gives each slot's row, or -1 for a padding slot or one of another rank. Rules: dcp.owner."""
        preconditions.slots_or_padding(as_list(loc), self._num_all_slots)
        span, rank = self._share
        rows = [slot // span if slot > 0 and slot % span == rank else -1 for slot in as_list(loc)]
        return torch.tensor(rows, dtype=loc.dtype)

    def set_mla_kv_buffer(self, layer: Layer, loc: Tensor, cache_k_nope: Tensor, cache_k_rope: Tensor) -> None:
        """Stores the tokens of this rank's slots. The others become padding. Rules: dcp.store, dcp.not-owned."""
        preconditions.targets(as_list(loc), self._num_all_slots)
        rows = [0 if row == -1 else row for row in as_list(self.owned_write_rows(loc))]
        super().set_mla_kv_buffer(layer, as_tensor(rows), cache_k_nope, cache_k_rope)


class _DsaBackup(NamedTuple):
    rows: _Backup
    index_pages: list[Tensor]


class DcpDsaPool(DcpMlaPool):
    """One rank's DSA pool. Its index pool is addressed by slots, and is as large as the rows of all ranks together."""

    def __init__(self, config: DcpDsaConfig) -> None:
        super().__init__(config)
        size = self._num_all_slots - self.page_size
        index = Dsv4IndexConfig(
            size=size, page_size=self.page_size, layer_num=self.layer_num, fp8_dtype=config.fp8_dtype
        )
        self._index = IndexPool(index)

    def get_index_k_with_scale_buffer(self, layer_id: int) -> Tensor:
        """Gives a view of one layer's index pages. Rules: dcp.index, pool.layer-wait."""
        return self._index.get_index_k_with_scale_buffer(self._wait_for_layer(layer_id))

    def set_index_k_scale_buffer(self, layer_id: int, loc: Tensor, index_k: Tensor, index_k_scale: Tensor) -> None:
        """Stores an index key and its scale in each slot, whoever owns it. Rules: dcp.index."""
        self._index.set_index_k_scale_buffer(self._layer_index(layer_id), loc, index_k, index_k_scale)

    def get_index_k_scale_buffer(
        self, layer_id: int, seq_len_tensor: Tensor, page_indices: Tensor, seq_len_sum: int, max_seq_len: int
    ) -> tuple[Tensor, Tensor]:
        """Gives the index keys and scales of all tokens of a batch of requests. Rules: dcp.index."""
        number = self._wait_for_layer(layer_id)
        return self._index.get_index_k_scale_buffer(number, seq_len_tensor, page_indices, seq_len_sum, max_seq_len)

    def move_kv_cache(self, tgt_loc: Tensor, src_loc: Tensor) -> None:
        """Copies the rows of this rank's pairs, and the index keys of all pairs. Rules: dcp.move, dcp.index."""
        super().move_kv_cache(tgt_loc, src_loc)
        self._index.move(*map(as_list, without_padding(tgt_loc, src_loc)))

    def get_cpu_copy(self, indices: Tensor) -> Any:
        """Copies this rank's rows, and the whole index pages of all the slots. Rules: dcp.backup, dcp.index."""
        pages = self._index_pages(indices)
        return _DsaBackup(super().get_cpu_copy(indices), [buffer[pages] for buffer in self._index.buffers])

    def load_cpu_copy(self, kv_cache_cpu: Any, indices: Tensor) -> None:
        """Writes a snapshot's rows and its whole index pages to these slots. Rules: dcp.backup, dcp.index."""
        pages = self._index_pages(indices)
        preconditions.backup_of(_DsaBackup, kv_cache_cpu)
        super().load_cpu_copy(kv_cache_cpu.rows, indices)
        for buffer, saved in zip(self._index.buffers, kv_cache_cpu.index_pages, strict=True):
            buffer[pages] = saved

    def get_kv_size_bytes(self) -> int:
        """Counts the bytes of this rank's rows and of all index pages. Rules: pool.sizes."""
        return super().get_kv_size_bytes() + sum(buffer.nbytes for buffer in self._index.buffers)

    def _index_pages(self, indices: Tensor) -> list[int]:
        plain_preconditions.dsa_row(indices, self._num_all_slots, self.page_size)
        return [slot // self.page_size for slot in as_list(indices)[:: self.page_size]]


CLASSES = {"pool.dcp_mha": DcpMhaPool, "pool.dcp_mla": DcpMlaPool, "pool.dcp_dsa": DcpDsaPool}
