"""SGLang's code for the two ends of a transfer.

That code is in methods of the scheduler, the decode queue and Mooncake's manager. Each runs on a stand-in for its
object, so no server, socket or transfer engine is made.
"""

import inspect
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from kvconform.adapters.sglang.installation import Installation
from kvconform.adapters.sglang.lifecycle.requests import Request
from kvconform.adapters.sglang.part import Part, real
from kvconform.contract.lifecycle.transfer import Block, PageIndices, Pages, Role, TransferConfig, TransferReq
from kvconform.contract.pools import BufferInfos
from kvconform.engine.errors import UnsupportedError

_QUEUE = "disaggregation.decode:DecodePreallocQueue"
_SCHEDULER = "disaggregation.prefill:SchedulerDisaggregationPrefillMixin"
_MANAGER = "disaggregation.mooncake.conn:MooncakeKVManager"
_STORAGE = "mem_cache.static_kv_storage:kv_storage_of"
_LENGTHS = ("req_pool_idx", "kv_committed_len", "kv_allocated_len", "swa_evicted_seqlen")


class _NoStandInError(UnsupportedError, AttributeError):
    """SGLang's code asks a stand-in for something that it lacks. To `hasattr`, that is a missing attribute."""


class _StandIn:
    """Has these attributes, and the methods of SGLang's class if one is given. It never runs that constructor."""

    def __init__(self, cls: Any = None, /, **attributes: Any) -> None:
        vars(self).update(attributes, _cls=cls)

    def __getattr__(self, name: str) -> Any:
        if (member := inspect.getattr_static(self._cls, name, self)) is self:
            raise _NoStandInError(f"this SGLang's transfer code needs a server's {name}, which the adapter lacks")
        return member.__get__(self, self._cls) if hasattr(member, "__get__") else member


def _call(function: Any, **offered: Any) -> Any:
    """Passes the arguments that this release's function names."""
    wanted = inspect.signature(function).parameters
    for name, parameter in wanted.items():
        if name not in offered and parameter.default is parameter.empty and "VAR" not in parameter.kind.name:
            raise UnsupportedError(f"this SGLang's {function.__name__} needs {name}, which the adapter lacks")
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in wanted.values()):
        raise UnsupportedError(f"this SGLang's {function.__name__} does not name its arguments")
    return function(**{name: value for name, value in offered.items() if name in wanted})


def _nothing(*_: Any, **__: Any) -> None:
    """Stands for a call that has no part in the indices."""


class TransferEnd:
    def __init__(
        self,
        sglang: Installation,
        queue: Any,
        config: TransferConfig,
        create: Callable[..., Any],
        role: Role = "decode",
        kvcache: Any = None,
    ) -> None:
        if (pool := config.pool()) is None:
            raise UnsupportedError("SGLang 0.5.19 refuses a transfer from its unified pool of full and window layers")
        self._sglang, self._config = sglang, config
        self._pool = create(pool) if kvcache is None else kvcache
        self.token_to_kv_pool_allocator = allocator = create(config.allocator(), kvcache=self._pool)
        self.req_to_token_pool = create(config.table(role))
        self.get_contiguous_buf_infos = self._pool.get_contiguous_buf_infos
        if config.size_swa is not None and sglang.has(_STORAGE):
            storage = sglang.find(_STORAGE)(real(self.req_to_token_pool), allocator)
            storage.bind_window_retention(config.sliding_window_size, None)
        kinds = [getattr(sglang.find("disaggregation.base.conn:StateType"), config.kv.upper(), None)]
        kinds = kinds if config.kv in ("swa", "dsa") else []
        kv_args = _StandIn(state_types=kinds, state_sub_pools=[None] * len(kinds), prefill_start_layer=0)
        self._shared: dict[str, Any] = {
            "token_to_kv_pool_allocator": allocator,
            "token_to_kv_pool": real(self._pool),
            "req_to_token_pool": real(self.req_to_token_pool),
            "tree_cache": _StandIn(supports_prefix_sharing=lambda: False, maybe_hand_to_session=_nothing),
            "sliding_window_size": config.sliding_window_size,
            "kv_manager": _StandIn(kv_args=kv_args),
        }
        settings = _StandIn(disaggregation_decode_enable_radix_cache=config.keep_insert_boundary)
        worker = _StandIn(is_hybrid_swa=config.size_swa is not None)
        scheduler = _StandIn(**self._shared, server_args=settings, tp_worker=worker, enable_hisparse=False)
        self._queue = _StandIn(
            queue,
            **self._shared,
            scheduler=scheduler,
            _keep_insert_boundary=lambda: config.keep_insert_boundary,
        )

    def get_state_buf_infos(self) -> BufferInfos:
        infos: BufferInfos = self._pool.get_state_buf_infos() if self._config.kv in ("swa", "dsa") else ([], [], [])
        return infos

    def _request(self, req: TransferReq) -> Any:
        """Makes SGLang's own request with the same tokens and row."""
        sampling = self._sglang.find("sampling.sampling_params:SamplingParams")()
        made = self._sglang.find("managers.schedule_batch:Req")("", "", array("q", req.origin_input_ids), sampling)
        made.output_ids.extend(req.output_ids)
        made.kv.req_pool_idx, made.disagg_decode_prefix_len = req.kv.req_pool_idx, req.disagg_decode_prefix_len
        return made

    def pre_alloc(self, req: TransferReq, prefix_indices: Tensor | None = None) -> Any:
        made, held = self._request(req), 0 if prefix_indices is None else len(prefix_indices)
        with self._tree_setting():
            if not self._is_admitted(len(req.origin_input_ids) + len(req.output_ids[:-1]), held):
                return None
            slots = _call(self._queue._pre_alloc, req=made, prefix_indices=prefix_indices, prefix_len=held)
        for name in _LENGTHS:
            setattr(req.kv, name, getattr(Request(made, None).kv, name))
        req.kv.cache_protected_len = req.disagg_decode_prefix_len = held
        return slots

    @contextmanager
    def _tree_setting(self) -> Iterator[None]:
        """Releases read this setting from the scheduler, from the process's settings, or through a method."""
        if not self._config.keep_insert_boundary or hasattr(self._sglang.find(_QUEUE), "_keep_insert_boundary"):
            yield
            return
        self._sglang.configure(disaggregation_decode_enable_radix_cache=True)
        try:
            yield
        finally:
            self._sglang.configure()

    def _is_admitted(self, length: int, held: int) -> bool:
        """`_pre_alloc` asserts that there is room. A server checks that first, by these two counts of SGLang's."""
        allocator, queue = self.token_to_kv_pool_allocator, self._queue
        needed = _call(queue._required_alloc_tokens, fill_len=length, prefix_len=held)
        if not self.req_to_token_pool.available_size():
            return False
        if self._config.size_swa is None or not queue._uses_swa_tail_prealloc():
            return bool(needed <= allocator.available_size())
        (tail,) = (
            queue._window_tails(length).values() if hasattr(queue, "_window_tails") else [queue._swa_tail_len(length)]
        )
        return bool(needed <= allocator.full_available_size() and tail <= allocator.swa_available_size())

    def destination_pages(self, req: TransferReq) -> Pages:
        """SGLang has most of this inside its admission loop. Its sender names the same span, so that runs here."""
        start, length = req.disagg_decode_prefix_len, len(req.origin_input_ids)
        pages, _ = self._send(req, start, length)
        if pages is None:
            raise RuntimeError("SGLang made no last send")
        if pages.state_indices is None or not hasattr(self._queue, "state_transfer_payloads"):
            return pages
        payloads = self._queue.state_transfer_payloads
        (state,) = _call(payloads, req=self._request(req), total_prefix_len=start, seq_len=length)
        return Pages(pages.page_indices, state)

    def send_kv(self, req: TransferReq) -> Pages | None:
        pages, req.start_send_idx = self._send(req, req.start_send_idx, req.kv.kv_committed_len)
        return pages

    def _send(self, req: TransferReq, start: int, ready: int) -> tuple[Pages | None, int]:
        """Gives what the scheduler hands to its sender, and where the next send starts."""
        sglang, made, sent = self._sglang, self._request(req), list[Pages]()
        sends_whole_index = self._config.kv == "dsa" and not sglang.has("mem_cache.common:suffix_page_indices")
        if sends_whole_index and req.disagg_decode_prefix_len:
            raise UnsupportedError("this SGLang sends the index pages of a shared prefix again")

        def send(page_indices: PageIndices, state_indices: Any = None, **_: Any) -> None:
            sent.append(Pages(page_indices, state_indices[0] if state_indices else None))

        manager = _StandIn(kv_shard_size=1, enable_all_cp_ranks_for_transfer=False, _dcp_pack_max_tokens=None)
        made.disagg_kv_sender = _StandIn(
            sglang.find("disaggregation.common.conn:CommonKVSender"), send=send, kv_mgr=manager
        )
        made.disagg_kv_sender.supports_host_tensor_indices = False
        made.start_send_idx, made.bootstrap_room, made.bootstrap_host = start, 1, "peer"
        if hasattr(made, "set_extend_range"):
            made.set_extend_range(start, ready)
        else:
            made.extend_end = ready
        scheduler = _StandIn(
            sglang.find(_SCHEDULER),
            **self._shared,
            enable_staging=False,
            kv_checksum_computer=None,
            disaggregation_mode=sglang.find("disaggregation.utils:DisaggregationMode").PREFILL,
            transfer_backend=sglang.find("disaggregation.utils:TransferBackend").MOONCAKE,
            disagg_metadata_buffers=_StandIn(set_buf=_nothing),
            disagg_prefill_bootstrap_queue=_StandIn(**self._shared),
            disagg_prefill_pending_chunk_rids=set(),
            disagg_prefill_early_sent_rids=set(),
        )
        method = scheduler.send_kv if hasattr(scheduler, "send_kv") else scheduler.send_kv_chunk
        _call(method, req=made, last_chunk=ready >= len(req.origin_input_ids))
        return (sent[0] if sent else None), made.start_send_idx

    def group_concurrent_contiguous(self, src_indices: PageIndices, dst_indices: PageIndices) -> Any:
        return self._sglang.find("disaggregation.common.utils:group_concurrent_contiguous")(src_indices, dst_indices)

    def transfer_blocks(
        self,
        src_data_ptrs: Sequence[int],
        dst_data_ptrs: Sequence[int],
        item_lens: Sequence[int],
        src_indices: PageIndices,
        dst_indices: PageIndices,
    ) -> list[Block]:
        """Notes what the manager would give to its engine. Later releases name a buffer by a key, here its address."""
        blocks: list[Block] = []

        def by_key(_: str, copies: list[Any]) -> None:
            blocks.extend((each.src + a, each.dst + b, size) for each in copies for a, b, size in each.ranges.tolist())

        manager = _StandIn(
            self._sglang.find(_MANAGER),
            kv_args=self._shared["kv_manager"].kv_args,
            is_mla_backend=self._config.kv in ("mla", "dsa") or len(item_lens) % 2 == 1,
            is_hybrid_mla_backend=False,
            enable_custom_mem_pool=False,
            max_transfer_batch_indices=0,
            _transfer_data=lambda _, given: blocks.extend(given),
            _transfer_copies=by_key,
        )
        _call(
            manager._send_kvcache_generic,
            mooncake_session_id="",
            executor=None,
            **dict.fromkeys(("src_data_ptrs", "src_keys"), src_data_ptrs),
            **dict.fromkeys(("dst_data_ptrs", "dst_keys"), dst_data_ptrs),
            item_lens=item_lens,
            prefill_data_indices=src_indices,
            dst_data_indices=dst_indices,
        )
        return [block for block in blocks if block[2]]


def _obstacle(sglang: Installation) -> str | None:
    if not sglang.has("mem_cache.common:free_kv_row_segments"):
        return "before 0.5.19 the scheduler itself keeps a request's lengths"
    return next((f"there is no {name}" for name in (_SCHEDULER, _MANAGER) if not sglang.has(name)), None)


PARTS = {TransferConfig.component: Part(_QUEUE, TransferEnd, obstacle=_obstacle)}
