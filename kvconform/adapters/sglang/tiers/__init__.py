"""SGLang's tiered cache: its own tree, controller and host pool, with the scenario's store, clock and other rank.

Its storage threads' loops run to their end inside each call, so that a run is repeatable. On a CPU, plain indexing
stands in for the transfer kernels. Work cannot be held in flight.
"""

import atexit
import json
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from kvconform.adapters.sglang.caches import TREE, Cache, init_params, server_args
from kvconform.adapters.sglang.installation import Installation
from kvconform.adapters.sglang.limits import is_sglangs
from kvconform.adapters.sglang.part import Part, before_1_0, real
from kvconform.adapters.sglang.pools.host import BACKUP, flat_page_obstacle, io_backend, transfer_obstacle
from kvconform.contract.caches import NodeInfo, RadixKey
from kvconform.contract.tiers import InitLoadBackParams, Ranks, TieredNodeInfo
from kvconform.contract.tiers.configs import TieredConfig
from kvconform.contract.tiers.stores import PageStore, Scope
from kvconform.engine.errors import UnsupportedError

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


class _Storage:
    """A store with the calls of SGLang's storage backends. Those are not told a page's namespace."""

    def __init__(self, store: PageStore, scope: Scope) -> None:
        self._store, self._scope = store, scope
        self.register_mem_pool_host = self.register_mem_host_pool_v2 = lambda *_: None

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
        with mock.patch("threading.Thread"):
            self.wrapped.reset()

    def init_load_back(self, params: InitLoadBackParams) -> Any:
        node = self.tree_core.node_by_id(params.best_match_node)
        while node.evicted:
            node = node.parent
        kv = SimpleNamespace(mamba_pool_idx=None)
        req = SimpleNamespace(kv=kv, last_node=node.id, swa_host_hit_length=0, mamba_host_hit_length=0)
        result = self.wrapped.init_load_back(self._records.InitLoadBackParams(**params._asdict(), req=req))
        self.ready_to_load_host_cache()
        return result

    def check_hicache_events(self) -> None:
        def agree(lengths: Tensor, operation: Any) -> None:
            agreed = self._ranks.minimum(dict(zip(self.queue_lengths(), lengths.tolist(), strict=False)))
            lengths[: len(agreed)] = torch.tensor(list(agreed.values()))

        with mock.patch.object(self.wrapped, "_all_reduce", agree):
            self.wrapped.check_hicache_events()

    def prefetch_from_storage(
        self, req_id: str, last_host_node: Any, new_input_tokens: Sequence[int], **namespace: str | None
    ) -> bool:
        """The test of the anchor is the scheduler's in SGLang."""
        if req_id in self.ongoing_prefetch or not (self.is_root(last_host_node) or self.is_backuped(last_host_node)):
            return False
        tokens, last_hash = self._key(RadixKey(new_input_tokens)).token_ids, self.get_last_hash_value(last_host_node)
        self.wrapped.prefetch_from_storage(req_id, last_host_node, tokens, last_hash, **namespace)
        if started := req_id in self.ongoing_prefetch:
            self.ongoing_prefetch[req_id].operation.start_time = self._clock()
        return started

    def check_prefetch_progress(self, req_id: str) -> Any:
        with mock.patch.object(self._module, "time", mock.Mock(wraps=self._module.time, monotonic=self._clock)):
            return self.wrapped.check_prefetch_progress(req_id)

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
        for loop, queue in _THREADS.items() if self.enable_storage else ():
            once_empty = SimpleNamespace(is_set=getattr(controller, queue).empty)
            with mock.patch.object(controller, "storage_stop_event", once_empty):
                getattr(controller, loop)()

    def describe_nodes(self) -> list[NodeInfo]:
        return [node for node in super().describe_nodes() if node.slots]

    def describe_tiers(self) -> list[TieredNodeInfo]:
        parts = [(start, node.component_data[self._kinds.FULL]) for node, start in self.nodes()]
        return [
            TieredNodeInfo(start, _list(part.value), part.lock_ref, _list(part.host_value), part.host_lock_ref, False)
            for start, part in parts
        ]


def _list(slots: Tensor | None) -> list[int] | None:
    return None if slots is None else slots.tolist()


def _copy_by_indexing(host: Any, names: Sequence[str]) -> None:
    def to_host(device: Any, host_slots: Tensor, slots: Tensor, *_: Any) -> None:
        for name in names:
            getattr(host, name)[:, host_slots] = torch.stack([layer[slots] for layer in getattr(device, name)])

    def to_device(device: Any, host_slots: Tensor, slots: Tensor, layer: int, *_: Any, **__: Any) -> None:
        for name in names:
            getattr(device, name)[layer][slots] = getattr(host, name)[layer, host_slots]

    host.backup_from_device_all_layer, host.load_to_device_per_layer = to_host, to_device


def tiered(
    sglang: Installation, cls: Any, config: TieredConfig, create: Callable[..., Any], **surroundings: Any
) -> TieredCache:
    if not {"ranks", "clock"} <= surroundings.keys():
        raise UnsupportedError("SGLang's tiers run only with the scenario's clock and other rank")
    if sglang.device.type == "cpu" and config.layout != "layer_first":
        raise UnsupportedError("the stand-in for SGLang's transfer kernels has the layout layer_first only")
    ranks, host_pool = surroundings["ranks"], real(create(host := config.host_pool()))
    # The controller would catch the host pool's own refusal, and take it for a failed job.
    if sglang.device.type != "cpu" and is_sglangs(host_pool, BACKUP) and (reason := transfer_obstacle(sglang, host)):
        raise UnsupportedError(reason)
    if config.storage and is_sglangs(host_pool, "get_data_page") and (reason := flat_page_obstacle(host)):
        raise UnsupportedError(reason)
    if sglang.device.type == "cpu":
        _copy_by_indexing(host_pool, ["k_buffer", "v_buffer"] if config.kv_lora_rank is None else ["kv_buffer"])
        for name in _STREAM_USERS:  # They choose by how torch was built.
            sglang.find(name).device_module = torch.cpu
    sglang.configure(
        **server_args(config),
        hicache_write_policy=config.write_policy,
        hicache_mem_layout=config.layout,
        hicache_io_backend=io_backend(sglang, host),
        hicache_storage_backend="file" if config.storage else None,
        hicache_storage_backend_extra_config=json.dumps({"prefetch_threshold": config.prefetch_threshold}),
        hicache_storage_prefetch_policy=config.prefetch_policy,
    )
    params = init_params(sglang, config, create(config.allocator(), kvcache=host_pool.device_pool), None)
    tree = cls(params)
    scope = Scope(surroundings.get("model", ""), config.page_layout(ranks.size), ranks.rank)
    assembler = sglang.find("mem_cache.hybrid_cache.hybrid_pool_assembler")
    factory = sglang.find("mem_cache.storage:StorageBackendFactory")
    storage = _Storage(surroundings["store"], scope) if config.storage else None
    with (
        mock.patch.object(assembler, "build_kv_host_pool", return_value=host_pool),
        mock.patch.object(factory, "create_backend", return_value=storage),
        mock.patch("threading.Thread"),
        sglang.find("runtime_context:get_parallel")().override(**_ONE_RANK),
    ):
        tree.init_hicache(sglang.find("runtime_context:get_server_args")(), params)
    atexit.unregister(tree.shutdown)
    return TieredCache(sglang, tree, host_pool, ranks, surroundings["clock"])


_ONE_RANK = {"tp_rank": 0, "tp_size": 1, "pp_rank": 0, "pp_size": 1}
_SCRIPTED = ("hold", "finish", "set_peer", "set_storage", "stress", "two_ranks", "skip_collective")
PARTS = {
    TieredConfig.component: Part(
        TREE,
        tiered,
        obstacle=before_1_0,
        left_out=lambda sglang: _SCRIPTED,
        caveat="its storage threads run in line, and on a CPU indexing stands in for its transfer kernels",
    )
}
