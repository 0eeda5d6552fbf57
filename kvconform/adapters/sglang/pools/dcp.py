"""SGLang's pools under decode context parallelism. All ranks live in one process, and no process group is made.

SGLang reads its rank from one parallel state for the process, so the adapter overrides that state during each call.
"""

import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from functools import partial, partialmethod, wraps
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from kvconform.adapters.sglang import pools
from kvconform.adapters.sglang.installation import Installation
from kvconform.adapters.sglang.limits import is_sglangs, refuse
from kvconform.adapters.sglang.part import Part, Wrapper, real, takes
from kvconform.adapters.sglang.pools import dsa, host
from kvconform.contract.pools.dcp import DcpConfig, DcpDsaConfig, DcpHostMlaConfig, DcpMhaConfig, DcpMlaConfig
from kvconform.contract.pools.dsa import DsaConfig
from kvconform.engine.errors import UnsupportedError

_MHA, _MLA, _DSA = (f"mem_cache.memory_pool:{kind}TokenToKVPool" for kind in ("MHA", "MLA", "DSA"))
_HOST = "mem_cache.pool_host.mla:MLATokenToKVPoolHost"
_LAYOUT = "layers.dcp.layout"
_DIRECT = "transfer_kv_direct"
_CPU_COPIES = ["get_cpu_copy", "load_cpu_copy"]
_TINY: dict[str, Any] = {"size": 64, "page_size": 64, "dtype": "bfloat16", "layer_num": 1, "dcp_size": 2, "dcp_rank": 1}
_PROBES: dict[str, DcpConfig] = {
    "mha": DcpMhaConfig(**_TINY, head_num=1, head_dim=8),
    "mla": DcpMlaConfig(**_TINY, kv_lora_rank=8, qk_rope_head_dim=8),
}


def _as_rank(sglang: Installation, config: DcpConfig) -> AbstractContextManager[Any]:
    size, rank = config.dcp_size, config.dcp_rank
    state = {"dcp_enabled": size > 1, "dcp_size": size, "dcp_rank": rank, "attn_dcp_size": size, "attn_dcp_rank": rank}
    overridden: AbstractContextManager[Any] = sglang.find("runtime_context:get_parallel")().override(**state)
    return overridden


class Rank(Wrapper):
    """One rank's pool. Each of its methods runs under that rank's parallel state."""

    def __init__(self, sglang: Installation, pool: Any, config: DcpConfig) -> None:
        super().__init__(pool)
        self._sglang, self._config = sglang, config

    def __getattr__(self, name: str) -> Any:
        member = getattr(self.wrapped, name)
        if not callable(member):
            return member

        @wraps(member)
        def call(*arguments: Any, **keywords: Any) -> Any:
            with _as_rank(self._sglang, self._config):
                return member(*arguments, **keywords)

        return call

    def get_dcp_lens(self, lens: Tensor, start: Tensor | None = None) -> Any:
        return self._sglang.find(f"{_LAYOUT}:get_dcp_lens")(lens, self._config.dcp_size, self._config.dcp_rank, start)

    def filter_dcp_local_kv_indices(self, kv_indices: Tensor) -> Any:
        """Later releases only select the slots, and leave the division to the caller."""
        select = self._sglang.find(f"{_LAYOUT}:filter_dcp_local_kv_indices")
        span = self._config.dcp_size
        with _as_rank(self._sglang, self._config):
            probe = torch.tensor([span + self._config.dcp_rank], device=kv_indices.device)
            return select(kv_indices) // (span if torch.equal(select(probe), probe) else 1)


def mha(sglang: Installation, cls: Any, config: DcpMhaConfig) -> Rank:
    if not takes(cls.set_kv_buffer, "dcp_kv_mask"):
        raise UnsupportedError(f"{cls.__name__}.set_kv_buffer takes no dcp_kv_mask")
    with _as_rank(sglang, config):
        pool = pools.mha(sglang, cls, config)
    if config.v_head_dim not in (None, config.head_dim):
        refuse(real(pool), ["set_kv_buffer"], "SGLang's masked store needs a K and V of one width")
    return Rank(sglang, pool, config)


def mla(sglang: Installation, cls: Any, config: DcpMlaConfig) -> Rank:
    if config.dcp_replicated and not takes(cls, "dcp_replicated"):
        raise UnsupportedError(f"{cls.__name__} takes no dcp_replicated")
    with _as_rank(sglang, config):
        pool = pools.mla(sglang, _built_with(cls, dcp_replicated=True) if config.dcp_replicated else cls, config)
    if not is_sglangs(pool, "set_mla_kv_buffer") and _stores_as_one_rank(sglang, cls):
        raise UnsupportedError(f"{cls.__name__} has a store of its own, which knows no DCP: it takes a slot for a row")
    rank = Rank(sglang, pool, config)
    if config.dcp_replicated:  # SGLang's functions answer for the pool that is shared out.
        for name in ("get_dcp_lens", "filter_dcp_local_kv_indices", "owned_write_rows"):
            setattr(rank, name, partial(_unsupported, f"SGLang does not call {name} for a replicated pool"))
    return rank


def _unsupported(reason: str, *_: Any) -> None:
    raise UnsupportedError(reason)


def _built_with(cls: Any, **more: Any) -> Any:
    """Gives a subclass whose constructor gets these keywords too, so that a plain pool's builder can build it."""
    return type(cls.__name__, (cls,), {"__init__": partialmethod(cls.__init__, **more), "__module__": cls.__module__})


def _stores_as_one_rank(sglang: Installation, cls: Any) -> bool:
    """Says whether rank 1 of 2 puts slots 2 and 3 in rows 2 and 3, as a class that was not written for DCP does."""
    config: Any = _PROBES["mla"]
    ones = torch.ones(2, 1, 8, dtype=torch.bfloat16, device=sglang.device)
    with _as_rank(sglang, config):
        pool = pools.mla(sglang, cls, config)
        pool.set_mla_kv_buffer(SimpleNamespace(layer_id=0), torch.tensor([2, 3], device=sglang.device), ones, ones)
        return bool(pool.get_key_buffer(0).flatten(0, -2)[2:4].all())


def dsa_pool(sglang: Installation, cls: Any, config: DcpDsaConfig) -> Rank:
    fields = {name: getattr(config, name) for name in DsaConfig.__struct_fields__ if hasattr(config, name)}
    if not issubclass(cls, sglang.find(_DSA)):
        raise UnsupportedError(f"{cls.__name__} does not inherit SGLang's DCP")
    with _as_rank(sglang, config):
        return Rank(sglang, dsa.dsa(sglang, cls, DsaConfig(**fields)), config)


def _takes_rows(sglang: Installation, kind: str, call: Callable[[Any, Tensor, Tensor], object]) -> bool:
    """Says whether `call(pool, target, source)` on rank 1 of 2 copies row 5 to row 3, and not its row 2 to its row 1.

    It probes SGLang's own class, so that a port which differs from that still gets the cases.
    """
    build: Any = mha if kind == "mha" else mla
    with suppress(Exception):  # A call that cannot be probed is not tested.
        pool = build(sglang, sglang.find(_MHA if kind == "mha" else _MLA), _PROBES[kind])
        pool.get_key_buffer(0)[5] = 1
        call(pool, *(torch.tensor(slots, device=sglang.device) for slots in ([2, 3], [4, 5])))
        return bool(pool.get_key_buffer(0)[3].all())
    return True


def _left_out(kind: str, sglang: Installation) -> list[str]:
    """SGLang's move takes rows so far, and so does the CPU copy of its MHA pool. Neither is written for DCP."""
    left_out = ["move_kv_cache"] * _takes_rows(sglang, kind, lambda pool, *slots: pool.move_kv_cache(*slots))
    if kind == "mha" and _takes_rows(sglang, kind, lambda pool, to, at: pool.load_cpu_copy(pool.get_cpu_copy(at), to)):
        left_out += _CPU_COPIES
    return left_out


def _dsa_left_out(sglang: Installation) -> list[str]:
    """The DSA pool's CPU copy waits for CUDA by name."""
    return _left_out("mla", sglang) + _CPU_COPIES * (sglang.device.type != "cuda")


def _copy_rows(
    src_layers: Sequence[Tensor], dst_layers: Sequence[Tensor], src_indices: Tensor, dst_indices: Tensor, page_size: int
) -> None:
    """Stands in for SGLang's compiled `transfer_kv_direct`."""
    for source, target in zip(src_layers, dst_layers, strict=True):
        target[dst_indices] = source[src_indices]


class HostRankOnCpu(Rank):
    """SGLang's own methods translate the slots, and a stand-in for its compiled kernel copies the rows."""

    def backup_from_device_all_layer(self, *arguments: Any) -> None:
        self._transfer(host.BACKUP, *arguments[:-1])

    def load_to_device_per_layer(self, *arguments: Any) -> None:
        self._transfer(host.LOAD, *arguments[:-1])

    def _transfer(self, name: str, device_pool: Any, host_slots: Tensor, device_slots: Tensor, *layer: int) -> None:
        pool = real(self.wrapped)
        method = getattr(type(pool), name)
        if pool.layout != "layer_first" or _DIRECT not in method.__code__.co_names:
            raise UnsupportedError("on a CPU, only SGLang's direct copy for the layout layer_first has a stand-in")
        stand_in = mock.patch.object(sys.modules[method.__module__], _DIRECT, _copy_rows, create=True)
        with _as_rank(self._sglang, self._config), stand_in:
            method(pool, device_pool, host_slots.long(), device_slots.long(), *layer, "direct")


def host_pool(
    sglang: Installation, cls: Any, config: DcpHostMlaConfig, create: Callable[..., Any], device_pool: Any = None
) -> Rank:
    if not takes(cls, "dcp_size"):
        raise UnsupportedError(f"{cls.__name__} takes no dcp_size")

    class Widened(cls):  # type: ignore[misc]
        def __init__(self, rows: Any, ratio: float, host_size: int, page_size: int, *more: Any, **named: Any) -> None:
            """SGLang's host pool takes the allocator's page size."""
            rank = {"dcp_size": config.dcp_size, "dcp_rank": config.dcp_rank}
            super().__init__(rows, ratio, host_size, page_size * config.dcp_size, *more, **named, **rank)

    device_pool = real(device_pool or create(*config.parts()))
    with _as_rank(sglang, config):
        pool = host.host_pool(sglang, Widened, config, create, device_pool)
    return (HostRankOnCpu if sglang.device.type == "cpu" else Rank)(sglang, pool, config)


def _host_left_out(sglang: Installation) -> list[str]:
    """SGLang refuses storage under DCP until its host pools can find a widened page."""
    return ["get_data_page", "set_from_flat_data_page"] * (not sglang.has(f"{_HOST}._storage_page_index"))


def _obstacle(sglang: Installation) -> str | None:
    if sglang.device.type == "npu":
        return "on Ascend, SGLang's runner turns slots into rows, and its pools take those"
    has_state = sglang.has("runtime_context:ParallelContext.override") and sglang.has(f"{_LAYOUT}:get_dcp_lens")
    with suppress(ValueError):
        if has_state:
            with _as_rank(sglang, _PROBES["mla"]):
                return None
    return "this SGLang has no parallel state for decode context parallelism"


def _dsa_obstacle(sglang: Installation) -> str | None:
    widens = sglang.has(f"{_DSA}._index_buf_size_for")
    return _obstacle(sglang) or (None if widens else "this SGLang's DSA pool has no index keys for other ranks' slots")


def _host_obstacle(sglang: Installation) -> str | None:
    widens = sglang.has(_HOST) and takes(sglang.find(_HOST), "dcp_size")
    return _obstacle(sglang) or (None if widens else "this SGLang's host pool takes no dcp_size")


_LATER = ["owned_write_rows"]
PARTS = {
    DcpMhaConfig.component: Part(_MHA, mha, "mha", obstacle=_obstacle, left_out=partial(_left_out, "mha")),
    DcpMlaConfig.component: Part(
        _MLA, mla, "mla", obstacle=_obstacle, left_out=partial(_left_out, "mla"), members=_LATER
    ),
    DcpDsaConfig.component: Part(_DSA, dsa_pool, "dsa", obstacle=_dsa_obstacle, left_out=_dsa_left_out, members=_LATER),
    DcpHostMlaConfig.component: Part(
        _HOST,
        host_pool,
        obstacle=_host_obstacle,
        left_out=_host_left_out,
        caveat=lambda sglang: "a stand-in copies the rows of its transfers" * (sglang.device.type == "cpu"),
    ),
}
