"""The members of the contract's interface that a port's class lacks."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from kvconform.contract import Backend, allocators, caches, compressor, lifecycle, pools, tiers
from kvconform.contract.allocators import hisparse, mamba, unified
from kvconform.contract.configs import Config
from kvconform.contract.lifecycle import session, speculative, transfer
from kvconform.contract.pools import (
    dcp,
    decode_table,
    dsa,
    dsv4,
    host,
    hybrid_linear,
    hybrid_table,
    mla_indexed,
    scaled,
    swa,
)
from kvconform.contract.tiers import controller, stores
from kvconform.engine.errors import UnsupportedError
from kvconform.engine.scenario import Scenario

INTERFACES: dict[str, tuple[type, ...]] = {
    "allocator.token": (allocators.PlainAllocator,),
    "allocator.paged": (allocators.PlainAllocator, allocators.ExtendingAllocator),
    "allocator.swa": (allocators.SwaAllocator,),
    "allocator.hisparse": (hisparse.HiSparseAllocator,),
    "allocator.hisparse_dsv4": (hisparse.HiSparseDsv4Allocator,),
    "allocator.mamba": (mamba.MambaAllocator,),
    "allocator.unified_swa": (unified.UnifiedSwaAllocator,),
    "cache.chunk": (caches.PrefixCache,),
    "cache.radix": (caches.PrefixCache,),
    "cache.swa_radix": (caches.SwaPrefixCache,),
    "cache.mamba_radix": (caches.MambaPrefixCache,),
    "cache.tiered_sidecars": (tiers.SidecarTieredCache,),
    "cache.tiered": (tiers.TieredCache,),
    "cache.mamba_host": (caches.MambaPrefixCache, lifecycle.HostRetraction),
    "cache.swa_host": (caches.SwaPrefixCache, lifecycle.HostRetraction),
    "compressor.decode_plan": (compressor.DecodePlanner,),
    "compressor.prefill_plan": (compressor.PrefillPlanner,),
    "compressor.step": (compressor.Compressor,),
    "compressor.windows": (compressor.WindowCompressor,),
    "lifecycle": (lifecycle.Lifecycle,),
    "lifecycle.session": (session.SessionLifecycle,),
    "lifecycle.host_pool": (lifecycle.Lifecycle,),
    "lifecycle.transfer": (transfer.TransferEnd,),
    "pool.decode_req_to_token": (decode_table.DecodeReqToTokenPool,),
    "pool.req_to_token": (pools.ReqToTokenPool,),
    "pool.hybrid_req_to_token": (hybrid_table.HybridReqToTokenPool,),
    "pool.hybrid_linear": (hybrid_linear.HybridLinearPool,),
    "pool.mha": (pools.MhaPool,),
    "pool.mla": (pools.MlaPool,),
    "pool.mla_indexed": (mla_indexed.MlaIndexedPool,),
    "pool.scaled_mha": (scaled.ScaledMhaPool,),
    "pool.scaled_mla": (scaled.ScaledMlaPool,),
    "pool.swa": (swa.SwaPool,),
    "pool.dcp_mha": (dcp.DcpMhaPool,),
    "pool.dcp_mla": (dcp.DcpMlaPool,),
    "pool.dcp_dsa": (dcp.DcpDsaPool,),
    "pool.dcp_host_mla": (dcp.DcpHostPool,),
    "pool.dsa": (dsa.DsaPool,),
    "pool.hisparse_dsa": (dsa.HiSparseDsaPool,),
    "pool.dsv4": (dsv4.Dsv4Pool,),
    "pool.dsv4_kv": (dsv4.Dsv4KvPool,),
    "pool.dsv4_index": (dsa.IndexPool,),
    "pool.hisparse_c4": (dsv4.Dsv4KvPool, dsa.HiSparsePool),
    "pool.host_mha": (host.HostPool,),
    "pool.host_mla": (host.HostPool,),
    "speculative.indices": (speculative.SpeculativeIndices,),
    "tiers.controller": (controller.Controller,),
    "storage.page_hash": (caches.PageHasher,),
    "storage.store": (stores.PageStore,),
    "storage.files": (stores.PageStore,),
}


@dataclass(frozen=True)
class Inspection(Scenario):
    """Asks a worker for the members that the component lacks. It makes no call."""

    inspects: bool = True


def lacking_members(backend: Backend, config: Config) -> list[str]:
    """Builds the component, as a constructor may set members. One that is declared `left_out` does not count."""
    try:
        subject = backend.create(config)
    except UnsupportedError:
        raise
    except Exception:  # The component's cases fail on this, and say why.
        return []
    protocols = {base for each in INTERFACES[config.component] for base in each.__mro__}
    names = {name for each in protocols for name in (*vars(each), *getattr(each, "__annotations__", ()))}
    due = [name for name in names if not name.startswith("_") and (config.component, name) not in backend.left_out]
    return sorted(name for name in due if not _has(subject, name))


def _has(subject: Any, name: str) -> bool:
    with suppress(Exception):
        return hasattr(subject, name)
    return True  # It is a property that raises.
