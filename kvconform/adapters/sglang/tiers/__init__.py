"""SGLang's tiered cache: its own tree, controller and host pool, with the scenario's store, clock and other rank.

Its storage threads' loops run to their end inside each call, so that a run is repeatable. On a CPU, plain indexing
stands in for the transfer kernels. Work cannot be held in flight.
"""

import atexit
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from queue import Queue
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from kvconform.adapters.sglang.caches import TREE, Cache, init_params, server_args
from kvconform.adapters.sglang.installation import Installation
from kvconform.adapters.sglang.limits import is_sglangs
from kvconform.adapters.sglang.part import Part, real
from kvconform.adapters.sglang.pools.host import BACKUP, flat_page_obstacle, io_backend, transfer_obstacle
from kvconform.contract.caches import InsertParams, NodeInfo, RadixKey
from kvconform.contract.pools.host import HostConfig
from kvconform.contract.tiers import InitLoadBackParams, Ranks, TieredNodeInfo
from kvconform.contract.tiers.configs import TieredConfig
from kvconform.contract.tiers.stores import PageStore, Scope
from kvconform.engine.errors import UnsupportedError

ASSEMBLER = "mem_cache.hybrid_cache.hybrid_pool_assembler"
_STORAGE_QUEUES = {
    "hits": "prefetch_hit_queue",
    "reads": "ack_prefetch_queue",
    "backups": "ack_backup_queue",
    "releases": "host_mem_release_queue",
}
_STREAM_USERS = ("managers.cache_controller", "mem_cache.l2_transfer")
_THREADS = {
    "backup_thread_func": "backup_queue",
    "prefetch_thread_func": "prefetch_queue",
    "prefetch_io_aux_func": "prefetch_buffer",
    "prefetch_sync_thread_func": "prefetch_sync_queue",
}


class _Idle(BaseException):
    """Ends a thread's loop where it would wait for work. The loops catch each plain exception."""


def _next_job(jobs: Queue[Any], *_: Any, **__: Any) -> Any:
    if jobs.empty():
        raise _Idle
    return Queue.get(jobs)


def _no_threads() -> Any:
    """A thread then never starts. It is alive until it is joined, as SGLang checks both."""

    def thread(*_: Any, **__: Any) -> mock.Mock:
        made = mock.Mock()
        made.is_alive = lambda: not made.join.called
        return made

    return mock.patch("threading.Thread", thread)


class Storage:
    """A store with the calls of SGLang's storage backends. Those are not told a page's namespace."""

    def __init__(self, store: PageStore, scope: Scope) -> None:
        self._store, self._scope = store, scope
        self.register_mem_pool_host = self.register_mem_host_pool_v2 = lambda *_: None
        self.on_host_pools_registered = self.consumes_kv_hints = lambda: False
        self.publishes_kv_events = self.requires_rank_local_backup = False

    def batch_exists(self, keys: list[str], extra_info: Any = None) -> int:
        return self._store.batch_exists(self._scope, keys)

    def batch_get(self, keys: list[str], targets: list[Tensor]) -> list[Tensor | None]:
        found: list[Tensor | None] = [None] * len(keys)
        for at, page in enumerate(self._store.batch_get(self._scope, keys)):
            if len(page) == targets[at].nbytes:
                found[at] = torch.frombuffer(bytearray(page), dtype=targets[at].dtype)
        return found

    def batch_set(self, keys: list[str], pages: list[Tensor]) -> bool:
        data = [page.contiguous().view(torch.uint8).numpy().tobytes() for page in pages]
        return self._store.batch_set(self._scope, keys, data) == len(keys)


class TieredCache(Cache):
    def __init__(
        self, sglang: Installation, tree: Any, host_pool: Any, ranks: Ranks, clock: Callable[[], float]
    ) -> None:
        super().__init__(sglang, tree)
        self.host_pool, self._ranks, self._clock = host_pool, ranks, clock
        self._controller, self._module = tree.cache_controller, sglang.find(TREE.partition(":")[0])

    @property
    def prefetch_tokens_occupied(self) -> Any:
        return self._controller.prefetch_tokens_occupied

    def reset(self) -> None:
        with _no_threads():
            self.wrapped.reset()

    def init_load_back(self, params: InitLoadBackParams) -> Any:
        anchor = self._on_device(params.best_match_node)
        req = SimpleNamespace(kv=SimpleNamespace(mamba_pool_idx=None), last_node=anchor, window_host_hit_lengths={})
        req.swa_host_hit_length = req.mamba_host_hit_length = req.load_back_refusals = 0
        loaded, node = self.wrapped.init_load_back(self._records.InitLoadBackParams(**params._asdict(), req=req))
        self.ready_to_load_host_cache()
        return self.tree_core.collect_full_device_indices(node, anchor) if isinstance(loaded, int) else loaded, node

    def _on_device(self, node: int) -> int:
        """This node or its nearest ancestor that is on the device."""
        core = self.tree_core
        assert self._nodes is not None
        while not core.is_root(node) and core.is_full_device_evicted(node):
            node = self._nodes.parent_of(node)
        return node

    def insert(self, params: InsertParams) -> Any:
        """From 0.5.21 on, an insert only queues its copies to the host. The scheduler starts them in the same step."""
        inserted = super().insert(params)
        if hasattr(self.wrapped, "flush_pending_backups"):
            self.wrapped.flush_pending_backups()
        return inserted

    def _handle(self, req_id: str) -> Any:
        """From 0.5.20 on, the storage calls take a record in place of a request's id."""
        return self._records.CacheRequestHandle(req_id, 0) if hasattr(self._records, "CacheRequestHandle") else req_id

    def pop_prefetch_loaded_tokens(self, req_id: str) -> Any:
        return self.wrapped.pop_prefetch_loaded_tokens(self._handle(req_id))

    def release_aborted_request(self, req_id: str) -> None:
        if hasattr(self.wrapped, "release_aborted_request"):
            self.wrapped.release_aborted_request(self._handle(req_id))
        else:
            self.wrapped.finish(self._handle(req_id), self._records.CacheRequestOutcome.ABORT)

    def check_hicache_events(self) -> None:
        """A poll's first vote is on the lengths of the queues. In any later one, the other rank agrees."""

        def agree(lengths: Tensor, operation: Any) -> None:
            if vote.call_count > 1:
                return
            agreed = self._ranks.minimum(dict(zip(self.queue_lengths(), lengths.tolist(), strict=False)))
            lengths[: len(agreed)] = torch.tensor(list(agreed.values()))

        with mock.patch.object(self.wrapped, "_all_reduce", side_effect=agree) as vote:
            self.wrapped.check_hicache_events()

    def prefetch_from_storage(
        self, req_id: str, last_host_node: Any, new_input_tokens: Sequence[int], **namespace: str | None
    ) -> bool:
        """The test of the anchor is the scheduler's in SGLang."""
        handle = self._handle(req_id)
        if handle in self.ongoing_prefetch or not (self.is_root(last_host_node) or self.is_backuped(last_host_node)):
            return False
        tokens, last_hash = self._key(RadixKey(new_input_tokens)).token_ids, self.get_last_hash_value(last_host_node)
        self.wrapped.prefetch_from_storage(handle, last_host_node, tokens, last_hash, **namespace)
        if started := handle in self.ongoing_prefetch:
            self.ongoing_prefetch[handle].operation.start_time = self._clock()
        return started

    def check_prefetch_progress(self, req_id: str) -> Any:
        waits = self.prefetch_stop_policy == "timeout" and self._handle(req_id) in self.ongoing_prefetch
        has_timers = any(
            hasattr(self.wrapped, name) for name in ("_vote_prefetch_deadlines", "_prefetch_deadline_expired")
        )
        if waits and self._clock() and has_timers:
            raise UnsupportedError("from 0.5.23 on, a prefetch's time runs from its first poll, which no profile has")
        with mock.patch.object(self._module, "time", mock.Mock(wraps=self._module.time, monotonic=self._clock)):
            return self.wrapped.check_prefetch_progress(self._handle(req_id))

    def queue_lengths(self) -> dict[str, int]:
        """The suite asks after each step, so this is where the storage work gets done."""
        self.wait_for_transfers()
        controller = self._controller
        lengths = {"writes": len(controller.ack_write_queue), "loads": len(controller.ack_load_queue)}
        for name, queue in _STORAGE_QUEUES.items() if self.enable_storage else ():
            lengths[name] = getattr(controller, queue).qsize()
        return lengths

    def wait_for_transfers(self) -> None:
        controller = self._controller
        torch.get_device_module(torch.device(controller.device)).synchronize()
        if self.enable_storage:
            run_storage_threads(controller)

    def describe_nodes(self) -> list[NodeInfo]:
        return [node for node in super().describe_nodes() if node.slots]

    def describe_tiers(self) -> list[TieredNodeInfo]:
        assert self._nodes is not None
        return self._nodes.describe_tiers()


def _copy_by_indexing(host: Any, names: Sequence[str]) -> None:
    def to_host(device: Any, host_slots: Tensor, slots: Tensor, *_: Any) -> None:
        for name in names:
            getattr(host, name)[:, host_slots] = torch.stack([layer[slots] for layer in getattr(device, name)])

    def to_device(device: Any, host_slots: Tensor, slots: Tensor, layer: int, *_: Any, **__: Any) -> None:
        for name in names:
            getattr(device, name)[layer][slots] = getattr(host, name)[layer, host_slots]

    host.backup_from_device_all_layer, host.load_to_device_per_layer = to_host, to_device


def check_surroundings(config: TieredConfig, surroundings: Mapping[str, Any]) -> None:
    if not {"ranks", "clock"} <= surroundings.keys():
        raise UnsupportedError("SGLang's tiers run only with the scenario's clock and other rank")
    if config.separate_namespaces and config.storage and config.chain_rule == "namespace":
        raise UnsupportedError("this SGLang keeps namespaces apart by their digests, and has no scopes for them")


def check_host_pool(sglang: Installation, host_pool: Any, host: HostConfig, storage: bool) -> None:
    """The controller would catch the host pool's own refusal, and take it for a failed job."""
    if sglang.device.type != "cpu" and is_sglangs(host_pool, BACKUP) and (reason := transfer_obstacle(sglang, host)):
        raise UnsupportedError(reason)
    if storage and is_sglangs(host_pool, "get_data_page") and (reason := flat_page_obstacle(host)):
        raise UnsupportedError(reason)


@contextmanager
def building_controller(sglang: Installation, storage: Storage | None) -> Iterator[None]:
    """A controller that is built in this block gets `storage` for its backend, is the only rank, and has no threads."""
    for name in _STREAM_USERS if sglang.device.type == "cpu" else ():  # They choose by how torch was built.
        sglang.find(name).device_module = torch.cpu
    with (
        mock.patch.object(
            sglang.find("mem_cache.storage:StorageBackendFactory"), "create_backend", return_value=storage
        ),
        _no_threads(),
        sglang.find("runtime_context:get_parallel")().override(**_ONE_RANK),
    ):
        yield


def run_storage_threads(controller: Any) -> None:
    for loop, queue in _THREADS.items():
        jobs = getattr(controller, queue)
        with mock.patch.object(jobs, "get", partial(_next_job, jobs)), suppress(_Idle):
            getattr(controller, loop)()


def new_tree(
    sglang: Installation, cls: Any, config: TieredConfig, allocator: Any, host_pool: Any, storage: Any, io: str
) -> Any:
    """Builds SGLang's tree over this host pool for the KV. SGLang adds the host pool of any index keys."""
    sglang.configure(
        **server_args(config),
        hicache_write_policy=config.write_policy,
        hicache_mem_layout=config.layout,
        hicache_io_backend=io,
        hicache_storage_backend="file" if config.storage else None,
        hicache_storage_backend_extra_config=json.dumps({"prefetch_threshold": config.prefetch_threshold}),
        hicache_storage_prefetch_policy=config.prefetch_policy,
    )
    tree = cls(params := init_params(sglang, config, allocator, None))
    with (
        mock.patch.object(sglang.find(ASSEMBLER), "build_kv_host_pool", return_value=host_pool),
        building_controller(sglang, storage),
    ):
        tree.init_hicache(sglang.find("runtime_context:get_server_args")(), params)
    atexit.unregister(tree.shutdown)
    if hasattr(tree, "_vote_prefetch_deadlines"):  # It reads the machine's clock.
        tree._vote_prefetch_deadlines = lambda: None
    return tree


def scope_of(config: TieredConfig, surroundings: Mapping[str, Any]) -> Scope:
    ranks = surroundings["ranks"]
    return Scope(surroundings.get("model", ""), config.page_layout(ranks.size), ranks.rank)


def tiered(
    sglang: Installation, cls: Any, config: TieredConfig, create: Callable[..., Any], **surroundings: Any
) -> TieredCache:
    check_surroundings(config, surroundings)
    if sglang.device.type == "cpu" and config.layout != "layer_first":
        raise UnsupportedError("the stand-in for SGLang's transfer kernels has the layout layer_first only")
    host_pool = real(create(host := config.host_pool()))
    check_host_pool(sglang, host_pool, host, config.storage)
    if sglang.device.type == "cpu":
        _copy_by_indexing(host_pool, ["k_buffer", "v_buffer"] if config.kv_lora_rank is None else ["kv_buffer"])
    storage = Storage(surroundings["store"], scope_of(config, surroundings)) if config.storage else None
    allocator = create(config.allocator(), kvcache=host_pool.device_pool)
    tree = new_tree(sglang, cls, config, allocator, host_pool, storage, io_backend(sglang, host))
    return TieredCache(sglang, tree, host_pool, surroundings["ranks"], surroundings["clock"])


def tiers_obstacle(sglang: Installation) -> str | None:
    is_default = not sglang.has(TREE) or hasattr(sglang.find(TREE), "shutdown")
    return None if is_default else "before 0.5.19 a server's tiers are HiRadixCache, whose rules no profile has"


_ONE_RANK = {"tp_rank": 0, "tp_size": 1, "pp_rank": 0, "pp_size": 1}
SCRIPTED = ("hold", "finish", "fail_job", "set_peer", "set_storage", "stress", "two_ranks", "skip_collective")
PARTS = {
    TieredConfig.component: Part(
        TREE,
        tiered,
        obstacle=tiers_obstacle,
        left_out=lambda sglang: SCRIPTED,
        caveat=lambda sglang: (
            "its storage threads run in line, and on a CPU indexing stands in for its transfer kernels"
        ),
    )
}
