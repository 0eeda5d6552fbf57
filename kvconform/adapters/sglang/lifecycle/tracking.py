"""SGLang's tracking of Mamba states: the methods of its batch record and its result processor, with no model."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch

from kvconform.adapters.sglang.installation import Installation
from kvconform.adapters.sglang.part import hollow, real, takes
from kvconform.contract.lifecycle import LifecycleConfig
from kvconform.contract.lifecycle.tracking import Tracked
from kvconform.engine.errors import UnsupportedError

_MODULE = "managers.schedule_batch"
_BATCH = f"{_MODULE}:ScheduleBatch"
_PROCESSOR = "managers.scheduler_components.batch_result_processor:SchedulerBatchResultProcessor"
_RESULT = "managers.utils:GenerationBatchResult"
_NEEDED = (
    _RESULT,
    f"{_BATCH}._mamba_radix_cache_v2_req_prepare_for_extend",
    f"{_BATCH}.mamba_lazy_prealloc_at_boundary",
    f"{_PROCESSOR}._mamba_check_track_boundary",
    f"{_PROCESSOR}._mamba_prefix_cache_update",
    "runtime_context:mamba_track_grid",
)


class Tracker:
    def __init__(self, sglang: Installation, config: LifecycleConfig) -> None:
        if lacking := [name for name in _NEEDED if not sglang.has(name)]:
            raise UnsupportedError(f"this SGLang tracks states without {lacking[0]}")
        if config.enable_mamba_extra_buffer_lazy and config.speculative:
            raise UnsupportedError("with lazy tracking, SGLang takes a slot before a verify step, and not after it")
        if config.mamba_chunk_size == 1:
            raise UnsupportedError("SGLang names a depth inside an extend by the token after it, so chunks need two")
        self._sglang, self._config = sglang, config

    def track_extend(self, reqs: Sequence[Any], tree_cache: Any) -> Tracked:
        """A kernel saves the state after the last whole chunk before `track_seqlen`, or else its final state."""
        batch, chunk, saved = self._batch(reqs, tree_cache), self._config.mamba_chunk_size, []
        for at, req in enumerate(reqs):
            start, end, place = len(req.prefix_indices), req.kv.kv_committed_len, req.kv.mamba_next_track_idx
            with self._starting_at(start):
                entry = batch._mamba_radix_cache_v2_req_prepare_for_extend(real(req))
            if entry.track_mask:
                rest = (entry.track_seqlen - start) % chunk
                slot = getattr(entry, "track_index", None) or _slot(req, getattr(entry, "track_position", place))
                saved.append((at, entry.track_seqlen - rest if rest else end, slot))
        return _tracked(saved)

    def _starting_at(self, start: int) -> AbstractContextManager[Any]:
        """A chunk ends inside a tree's page only under decode context parallelism, whose pages are wider."""
        page = self._config.page_size
        if start % page == 0:
            return nullcontext()
        if page % self._config.mamba_chunk_size or page == self._config.mamba_chunk_size:
            raise UnsupportedError("SGLang's scheduler ends a chunk inside a page only if pages are several chunks")
        parallel = SimpleNamespace(dcp_enabled=True)
        return mock.patch.object(self._sglang.find(_MODULE), "get_parallel", return_value=parallel, create=True)

    def track_decode(self, reqs: Sequence[Any], num_new_tokens: Sequence[int], tree_cache: Any) -> Tracked:
        batch, grid = self._batch(reqs, tree_cache), tree_cache.mamba_track_grid
        verifies = set(num_new_tokens) != {1}
        batch.spec_algorithm = SimpleNamespace(is_none=lambda: not verifies)
        batch.mamba_decode_batch_idx_cpu = [req.decode_batch_idx for req in reqs]
        batch.seq_lens_cpu = torch.tensor([req.kv.kv_committed_len for req in reqs])
        result = hollow(self._sglang.find(_RESULT), num_correct_drafts_per_req_cpu=[n - 1 for n in num_new_tokens])
        processor = object.__new__(self._sglang.find(_PROCESSOR))
        object.__setattr__(processor, "tree_cache", batch.tree_cache)
        allowed = torch.ones(len(reqs), dtype=torch.bool)
        if self._config.enable_mamba_extra_buffer_lazy:
            if takes(prealloc := batch.mamba_lazy_prealloc_at_boundary, "mamba_track_interval"):
                prealloc(grid)
            else:
                allowed = prealloc(batch.seq_lens_cpu % grid == 0)
        batch.mamba_track_buffer_indices, saved = [req.kv.mamba_next_track_idx for req in reqs], []
        for at, req in enumerate(reqs):
            crosses, depth = processor._mamba_check_track_boundary(real(req), batch, result, at)
            if crosses and allowed[at]:
                saved.append((at, depth, _slot(req, req.kv.mamba_next_track_idx)))
                processor._mamba_prefix_cache_update(real(req), batch, result, at)
        return _tracked(saved)

    def check_donation(self, req: Any, tree_cache: Any) -> None:
        """Some releases let a lazy request that finds no slot give up the lock on its own cached state."""
        depth = req.kv.mamba_last_track_seqlen
        donates = depth and (self._config.state_rule != "one_per_path" or depth == req.mamba_branching_seqlen)
        is_short = donates and not tree_cache.mamba_allocator.available_size()
        may_unlock = self._config.enable_mamba_extra_buffer_lazy and hasattr(tree_cache, "unlock")
        if may_unlock and is_short and req.kv.cache_protected_len:
            raise UnsupportedError("with no free slot, this SGLang's lazy tracking may unlock the request's state")

    def _batch(self, reqs: Sequence[Any], tree_cache: Any) -> Any:
        model = SimpleNamespace(mamba_chunk_size=self._config.mamba_chunk_size)
        return hollow(
            self._sglang.find(_BATCH),
            reqs=[real(req) for req in reqs],
            tree_cache=real(tree_cache),
            req_to_token_pool=real(tree_cache).req_to_token_pool,
            token_to_kv_pool_allocator=real(tree_cache).token_to_kv_pool_allocator,
            model_config=SimpleNamespace(hf_text_config=model),
        )


def _slot(req: Any, place: int) -> int:
    return int(req.kv.mamba_ping_pong_track_buffer[place])


def _tracked(saved: list[tuple[int, int, int]]) -> Tracked:
    places, depths, slots = ([each[column] for each in saved] for column in range(3))
    return Tracked(places, depths, torch.tensor(slots, dtype=torch.int64))
