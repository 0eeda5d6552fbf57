"""SGLang's request lifecycle, on its own requests. The adapter stands in for the scheduler and its batch record."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import wraps
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from kvconform.adapters.sglang.installation import Installation
from kvconform.adapters.sglang.lifecycle.requests import Request
from kvconform.adapters.sglang.lifecycle.tracking import Tracker
from kvconform.adapters.sglang.part import Part, Wrapper, real, takes
from kvconform.contract.caches.requests import OutOfSlotsError
from kvconform.contract.lifecycle import LifecycleConfig
from kvconform.engine.errors import UnsupportedError

_NO_ROOM = ("out of memory", "can not alloc", "not enough space")
_REQ = "managers.schedule_batch:Req"
_SLIDES = ("mem_cache.common:free_swa_out_of_window_slots", "mem_cache.common:retire_window_rows")
_RENAMED = {
    "retraction_backup": "backup_kv_cache",
    "retraction_restore": "restore_kv_cache",
    "retraction_discard": "discard_kv_cache_backup",
}


@contextmanager
def _room() -> Iterator[None]:
    """SGLang says that it has no room with a plain error or an assertion."""
    try:
        yield
    except (RuntimeError, AssertionError) as error:
        if any(words in str(error).lower() for words in _NO_ROOM):
            raise OutOfSlotsError(str(error)) from error
        raise


def _no_backup(*_: Any, **__: Any) -> None:
    raise UnsupportedError("SGLang makes no CPU copy of the unified buffer")


class Lifecycle:
    """Its other functions are those of the module `common`."""

    _tracker: Tracker | None = None

    def __init__(
        self,
        sglang: Installation,
        common: Any,
        config: LifecycleConfig,
        create: Callable[..., Any],
        kvcache: Any = None,
    ) -> None:
        if config.mamba_track_interval is not None:
            self._tracker = Tracker(sglang, config)
            self.track_extend, self.track_decode = self._tracker.track_extend, self._tracker.track_decode
        elif (
            config.cache == "radix" and config.mamba_size and (config.page_size > 1 or config.enable_mamba_extra_buffer)
        ):
            raise UnsupportedError("with pages or the extra buffer, SGLang's tree needs a mamba_track_interval")
        self._is_unified = config.unified
        self._sglang, self._common, self._allocation = sglang, common, sglang.find("mem_cache.allocation")
        if kvcache is None and not config.unified:
            # The pool holds float32, which SGLang's Ascend pool can write only in its form for FIA.
            with mock.patch.dict(os.environ, ASCEND_USE_FIA="1"):
                kvcache = create(config.pool())
        allocator, table = create(config.allocator(), kvcache=kvcache), create(config.table())
        if config.mamba_size and not hasattr(real(table), "free_mamba_cache"):  # A refused extend's caller needs it.
            real(table).free_mamba_cache = table.free_mamba_cache
        if isinstance(kvcache, Wrapper):
            allocator.get_kvcache = lambda: kvcache
        self.tree_cache = create(config.prefix_cache(), token_to_kv_pool_allocator=allocator, req_to_token_pool=table)

    def __getattr__(self, name: str) -> Any:
        function = self._sglang.first(*(f"mem_cache.common:{each}" for each in (name, _RENAMED.get(name, name))))
        if name == "retraction_backup" and self._is_unified:
            function = _no_backup

        @wraps(function)
        def call(*arguments: Any, **keywords: Any) -> Any:
            if name == "retraction_discard" and not takes(function, "backend"):
                arguments = arguments[:2]
            with _room():
                return function(*map(real, arguments), **{key: real(value) for key, value in keywords.items()})

        return call

    def new_request(self, origin_input_ids: Any, *, skip_radix_cache_insert: bool = False, **fields: Any) -> Request:
        cls, sampling = self._sglang.find(_REQ), self._sglang.find("sampling.sampling_params:SamplingParams")()
        req = cls("", "", origin_input_ids, sampling, **fields)
        req.skip_radix_cache_insert = skip_radix_cache_insert
        return Request(req, self.tree_cache)

    def admit(self, request: Request, tree_cache: Any) -> Any:
        req, cache = real(request), real(tree_cache)
        req.reset_for_retract()
        req.finished_reason = None
        with _room():
            req.init_next_round_input(cache)
        if hasattr(cache, "lock"):
            req.lock = cache.lock(req.last_node)
        elif hasattr(req, "lock_receipt"):
            req.lock_receipt = cache.inc_lock_ref(req.last_node).to_dec_params()
        else:
            req.swa_uuid_for_lock = cache.inc_lock_ref(req.last_node).swa_uuid_for_lock
        if (state := request.kv.mamba_cow_src_index) is not None:  # A server copies it in the next forward pass.
            cache.req_to_token_pool.mamba_pool.copy_from(state, request.kv.mamba_pool_idx.unsqueeze(0))
            request.kv.mamba_cow_src_index = None
        return request.prefix_indices

    def alloc_for_extend(self, reqs: Sequence[Request], seq_lens: Sequence[int], tree_cache: Any) -> Any:
        batch = self._batch(reqs, seq_lens, tree_cache)
        batch.prefix_lens = [len(req.prefix_indices) for req in reqs]
        batch.extend_lens = [end - start for start, end in zip(batch.prefix_lens, seq_lens, strict=True)]
        batch.extend_num_tokens = sum(batch.extend_lens)
        for req, start, end in zip(batch.reqs, batch.prefix_lens, seq_lens, strict=True):
            req.init_next_round_input()
            if hasattr(req, "set_extend_range"):
                req.set_extend_range(start, end)
            else:
                req.extend_end = end
        with _room():
            return self._allocation.alloc_for_extend(batch)[0]

    def alloc_for_decode(self, reqs: Sequence[Any], tree_cache: Any) -> Any:
        batch = self._batch(reqs, [req.kv.kv_committed_len for req in reqs], tree_cache)
        batch.req_pool_indices, batch.req_pool_indices_cpu = self._pair([req.kv.req_pool_idx for req in reqs])
        with _room():
            return self._allocation.alloc_for_decode(batch, token_per_req=1)

    def alloc_for_spec_decode(self, reqs: Sequence[Any], reserve_lens: Sequence[int], tree_cache: Any) -> Tensor:
        rows, starts = [req.kv.req_pool_idx for req in reqs], [req.kv.kv_allocated_len for req in reqs]
        ends = list(map(max, starts, reserve_lens))
        batch, (now, now_cpu) = self._batch(reqs, ends, tree_cache), self._pair(starts)
        with _room():
            self._allocation.alloc_for_spec_decode(
                batch.tree_cache,
                batch.req_to_token_pool,
                reqs=batch.reqs,
                req_pool_indices=self._pair(rows)[0],
                cur_kv_lens=now,
                cur_kv_lens_cpu=now_cpu,
                nxt_kv_lens=batch.seq_lens,
                nxt_kv_lens_cpu=batch.seq_lens_cpu,
                num_needed_tokens=sum(ends) - sum(starts),
                batch=batch,
            )
        cells = batch.req_to_token_pool.req_to_token
        return torch.cat([cells[row, start:end] for row, start, end in zip(rows, starts, ends, strict=True)])

    def check_decode_mem(self, reqs: Sequence[Any], tree_cache: Any) -> Any:
        allocator = tree_cache.token_to_kv_pool_allocator
        needed = sum(allocator.page_size for req in reqs if req.kv.kv_committed_len % allocator.page_size == 0)
        return allocator.check_decode_capacity(num_tokens=needed, tree_cache=real(tree_cache))

    def maybe_cache_unfinished_req(self, req: Request, tree_cache: Any, **chunked: bool) -> None:
        if self._tracker is not None:
            self._tracker.check_donation(req, tree_cache)
        with _room():
            if hasattr(self._common, "checkpoint_kv_cache"):
                self._common.checkpoint_kv_cache(real(req), real(tree_cache))
            else:
                self._common.maybe_cache_unfinished_req(real(req), real(tree_cache), **chunked)

    def free_swa_out_of_window_slots(self, req: Request, pre_len: int, *, is_chunk_cache: bool, **fields: Any) -> None:
        """The options among the keywords are for implementations that follow several releases."""
        slide = self._sglang.first(*_SLIDES)
        fields = {name: real(value) for name, value in fields.items()}
        fields |= {"is_chunk_cache": is_chunk_cache, "supports_prefix_sharing": not is_chunk_cache}
        if takes(slide, "window_sub_pool"):
            ((fields["window_sub_pool"], _),) = self.tree_cache.window_lengths()
        slide(real(req), pre_len, **{name: value for name, value in fields.items() if takes(slide, name)})

    def free_kv_row_segments(self, allocator: Any, segments: Any, *, swa_evicted_seqlen: int, **_: str) -> None:
        free = self._common.free_kv_row_segments
        name = "swa_evicted_seqlen" if takes(free, "swa_evicted_seqlen") else "window_evicted_seqlen"
        free(allocator, segments, **{name: swa_evicted_seqlen})

    def release_kv_cache(self, request: Request, tree_cache: Any, is_insert: bool = True) -> None:
        req, cache, release = real(request), real(tree_cache), self._common.release_kv_cache
        has_row = request.kv.req_pool_idx is not None
        if not has_row and req.last_node is not None:  # A server has not locked that match yet.
            self._unlock(req, cache)
        if is_insert:
            req.finished_reason = self._sglang.find("managers.schedule_batch:FINISH_LENGTH")(len(req.output_ids))
        if has_row or cache.supports_mamba():
            release(req, cache, **{"checkpoint" if takes(release, "checkpoint") else "is_insert": is_insert})

    def _unlock(self, req: Any, cache: Any) -> None:
        if hasattr(cache, "unlock"):
            cache.unlock(req.lock)
        elif hasattr(req, "lock_receipt"):
            cache.dec_lock_ref(req.last_node, req.lock_receipt)
        else:
            params = self._sglang.find("mem_cache.base_prefix_cache:DecLockRefParams")
            cache.dec_lock_ref(req.last_node, params(swa_uuid_for_lock=req.swa_uuid_for_lock))

    def _batch(self, reqs: Sequence[Any], seq_lens: Sequence[int], tree_cache: Any) -> SimpleNamespace:
        """Sliding the window is a step of its own here."""
        batch = SimpleNamespace(
            reqs=[real(req) for req in reqs],
            tree_cache=real(tree_cache),
            req_to_token_pool=tree_cache.req_to_token_pool,
            token_to_kv_pool_allocator=tree_cache.token_to_kv_pool_allocator,
            device=self._sglang.device.type,
            model_config=SimpleNamespace(is_encoder_decoder=False, hf_config=SimpleNamespace(architectures=[])),
            out_cache_loc_dsv4=None,
            hisparse_coordinator=None,
            maybe_evict_swa=lambda: None,
            is_dllm=lambda: False,
        )
        batch.seq_lens, batch.seq_lens_cpu = self._pair(seq_lens)
        return batch

    def _pair(self, numbers: Sequence[int]) -> tuple[Tensor, Tensor]:
        on_host = torch.tensor(numbers, dtype=torch.int64)
        return on_host.to(self._sglang.device), on_host


def _obstacle(sglang: Installation) -> str | None:
    if sglang.has("mem_cache.common:free_kv_row_segments"):
        return None
    return "before 0.5.19 the scheduler itself keeps a request's lengths, and each cache frees its row in its own way"


PARTS = {LifecycleConfig.component: Part("mem_cache.common", Lifecycle, obstacle=_obstacle)}
