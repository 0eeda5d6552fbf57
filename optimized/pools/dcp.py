"""pool.dcp_mha, pool.dcp_mla and pool.dcp_dsa: plain pools behind a translation of slots to this rank's rows.

No store or move counts this rank's tokens, as that would wait for the device. Those of other ranks go to row 0, which
the kernels skip. Slots that are in turn need no mask at all: this rank's are a strided view of them.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvconform.contract.pools import Layer, Scale
from kvconform.contract.pools.dcp import DcpDsaConfig, Share, share_of
from kvconform.contract.pools.dsv4 import Dsv4IndexConfig
from kvconform.optimized.checks import check, check_none, check_range, check_unique, check_vectors
from kvconform.optimized.kernels import Kernels
from kvconform.optimized.pools.base import KvPool
from kvconform.optimized.pools.mha import MhaPool
from kvconform.optimized.pools.mla import MlaPool
from kvconform.optimized.pools.pages import IndexPool


def rows_in_turn(slots: Tensor, share: Share, num_slots: int, debug: bool) -> Tensor:
    """Gives this rank's rows for slots that the ranks own in turn."""
    check_vectors(slots)
    if debug:
        check_range(slots, 0, num_slots, "slot")
        out_of_turn = (slots - torch.arange(len(slots), device=slots.device)) % share.span != 0
        check_none(out_of_turn, slots, "slot {} is not at a place where it is its owner's turn")
    return slots[share.rank :: share.span] // share.span


class _Backup(NamedTuple):
    num_slots: int
    """Of all ranks together, so that every rank refuses a restore of another length."""
    rows: list[Tensor]


class _RankPool(KvPool):
    def __init__(self, config: Any, kernels: Kernels, device: torch.device) -> None:
        super().__init__(config, kernels=kernels, device=device)  # type: ignore[call-arg]  # A whole pool comes next.
        self._share = self._span, self._rank = share_of(config)
        self._num_all_slots = (config.size + config.page_size) * self._span

    def filter_dcp_local_kv_indices(self, kv_indices: Tensor) -> Tensor:
        self._check_all_slots(kv_indices, lowest=0)
        return kv_indices[kv_indices % self._span == self._rank] // self._span

    def get_dcp_lens(self, lens: Tensor, start: Tensor | None = None) -> Tensor:
        given = [lens] if start is None else [lens, start]
        check_vectors(*given)
        if self._debug:
            check(not any((each < 0).any() for each in given), "a length or a start is negative")
        # Only `skipped` positions come before this rank's first one, and from there it has one in every `span`.
        skipped = self._rank if start is None else ((self._rank - start) % self._span).to(lens.dtype)
        return (lens - 1 - skipped) // self._span + 1

    def move_kv_cache(self, tgt_loc: Tensor, src_loc: Tensor) -> None:
        check_vectors(tgt_loc, src_loc)
        self._check_all_slots(src_loc, lowest=-1)
        self._check_all_slots(tgt_loc, lowest=-1, written=True)
        if self._debug:
            elsewhere = ((tgt_loc - src_loc) % self._span != 0) | (src_loc < 0)
            check_none(elsewhere & (tgt_loc > 0), tgt_loc, "the source of slot {} is not a slot of the same owner")
        super().move_kv_cache(self._rows_or(0, tgt_loc), self._rows_or(0, src_loc))

    def get_cpu_copy(self, indices: Tensor) -> Any:
        rows = rows_in_turn(indices, self._share, self._num_all_slots, self._debug)
        return _Backup(len(indices), super().get_cpu_copy(rows))

    def load_cpu_copy(self, kv_cache_cpu: Any, indices: Tensor) -> None:
        check(isinstance(kv_cache_cpu, _Backup), "the backup is from another kind of pool")
        self._check_all_slots(indices, lowest=0, written=True)
        check(kv_cache_cpu.num_slots == len(indices), "the backup has another number of slots")
        super().load_cpu_copy(kv_cache_cpu.rows, rows_in_turn(indices, self._share, self._num_all_slots, self._debug))

    def _rows_or(self, otherwise: int, slots: Tensor) -> Tensor:
        """Gives each slot's row, or `otherwise` for padding and for the slots of other ranks."""
        return (slots // self._span).masked_fill_((slots % self._span != self._rank) | (slots <= 0), otherwise)

    def _check_all_slots(self, slots: Tensor, lowest: int, written: bool = False) -> None:
        """Checks the slots of every rank, so that the ranks agree on a refusal."""
        check_vectors(slots)
        if self._debug:
            check_range(slots, lowest, self._num_all_slots, "slot")
            if written:
                check_unique(slots[slots > 0], "target slot")


class DcpMhaPool(_RankPool, MhaPool):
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
        if dcp_kv_mask is not None:
            fits = dcp_kv_mask.dtype == torch.bool and dcp_kv_mask.shape == (check_vectors(loc),)
            check(fits, "dcp_kv_mask needs one bool for each row")
            loc = loc * dcp_kv_mask
        super().set_kv_buffer(layer, loc, cache_k, cache_v, k_scale, v_scale, layer_id_override)


class DcpMlaPool(_RankPool, MlaPool):
    def owned_write_rows(self, loc: Tensor) -> Tensor:
        self._check_all_slots(loc, lowest=-1)
        return self._rows_or(-1, loc)

    def set_mla_kv_buffer(self, layer: Layer, loc: Tensor, cache_k_nope: Tensor, cache_k_rope: Tensor) -> None:
        self._check_all_slots(loc, lowest=-1, written=True)
        super().set_mla_kv_buffer(layer, self._rows_or(0, loc), cache_k_nope, cache_k_rope)


class _DsaBackup(NamedTuple):
    rows: _Backup
    index_pages: Tensor


class DcpDsaPool(DcpMlaPool):
    def __init__(self, config: DcpDsaConfig, kernels: Kernels, device: torch.device) -> None:
        super().__init__(config, kernels, device)
        size = self._num_all_slots - self.page_size
        index = Dsv4IndexConfig(
            size=size,
            page_size=self.page_size,
            layer_num=self.layer_num,
            fp8_dtype=config.fp8_dtype,
            debug=config.debug,
        )
        self._index = IndexPool(index, kernels, device)

    def get_index_k_with_scale_buffer(self, layer_id: int) -> Tensor:
        return self._index.get_index_k_with_scale_buffer(self._await_layer(layer_id).start)

    def set_index_k_scale_buffer(self, layer_id: int, loc: Tensor, index_k: Tensor, index_k_scale: Tensor) -> None:
        self._index.set_index_k_scale_buffer(self._layer(layer_id).start, loc, index_k, index_k_scale)

    def get_index_k_scale_buffer(
        self, layer_id: int, seq_len_tensor: Tensor, page_indices: Tensor, seq_len_sum: int, max_seq_len: int
    ) -> tuple[Tensor, Tensor]:
        number = self._await_layer(layer_id).start
        return self._index.get_index_k_scale_buffer(number, seq_len_tensor, page_indices, seq_len_sum, max_seq_len)

    def move_kv_cache(self, tgt_loc: Tensor, src_loc: Tensor) -> None:
        super().move_kv_cache(tgt_loc, src_loc)
        self._index.move(tgt_loc.clamp(min=0), src_loc.clamp(min=0))

    def get_cpu_copy(self, indices: Tensor) -> Any:
        return _DsaBackup(super().get_cpu_copy(indices), self._index.block[:, self._index_pages(indices)].cpu())

    def load_cpu_copy(self, kv_cache_cpu: Any, indices: Tensor) -> None:
        check(isinstance(kv_cache_cpu, _DsaBackup), "the backup is from another kind of pool")
        pages = self._index_pages(indices)
        super().load_cpu_copy(kv_cache_cpu.rows, indices)
        self._index.block[:, pages] = kv_cache_cpu.index_pages.to(self.device)

    def get_kv_size_bytes(self) -> int:
        return super().get_kv_size_bytes() + self._index.block.nbytes

    def _index_pages(self, slots: Tensor) -> Tensor:
        check_vectors(slots)
        pages = slots[:: self.page_size].long() // self.page_size
        if self._debug:
            places = torch.arange(len(slots), device=slots.device)
            due = pages[places // self.page_size] * self.page_size + places % self.page_size
            check_none((slots != due) | (slots < self.page_size), slots, "slot {} is not in a row from a page's start")
        return pages


CLASSES = {"pool.dcp_mha": DcpMhaPool, "pool.dcp_mla": DcpMlaPool, "pool.dcp_dsa": DcpDsaPool}
