"""What the reference, the optimized code and a vendor's port agree on: configs, interfaces and errors."""

import sys
from importlib import import_module
from types import ModuleType

from kvconform.contract.allocators.hisparse import HiSparseConfig, HiSparseDsv4Config
from kvconform.contract.allocators.mamba import MambaConfig
from kvconform.contract.allocators.unified import UnifiedSwaConfig
from kvconform.contract.backend import Backend
from kvconform.contract.caches import (
    EvictParams,
    EvictResult,
    InsertParams,
    InsertResult,
    KVDemand,
    MatchPrefixParams,
    MatchResult,
    NodeInfo,
    RadixKey,
)
from kvconform.contract.caches.configs import ChunkConfig, MambaRadixConfig, PageHashConfig, RadixConfig, SwaRadixConfig
from kvconform.contract.caches.requests import OutOfSlotsError, Req
from kvconform.contract.compressor import CompressStepConfig, CompressWindowsConfig, DecodePlanConfig, PrefillPlanConfig
from kvconform.contract.configs import MhaConfig, MlaConfig, PagedConfig, ReqToTokenConfig, SwaConfig, TokenConfig
from kvconform.contract.errors import BackendUnavailableError, IllegalCallError
from kvconform.contract.lifecycle import LifecycleConfig
from kvconform.contract.lifecycle.session import SessionConfig
from kvconform.contract.lifecycle.speculative import SpeculativeConfig
from kvconform.contract.lifecycle.transfer import TransferConfig
from kvconform.contract.pools.dcp import DcpDsaConfig, DcpHostMlaConfig, DcpMhaConfig, DcpMlaConfig, widened_allocator
from kvconform.contract.pools.decode_table import DecodeReqToTokenConfig
from kvconform.contract.pools.dsa import DsaConfig, HiSparseDsaConfig
from kvconform.contract.pools.dsv4 import Dsv4Config, Dsv4IndexConfig, Dsv4KvConfig, HiSparseC4Config
from kvconform.contract.pools.host import HostMhaConfig, HostMlaConfig
from kvconform.contract.pools.hybrid_linear import HybridLinearConfig
from kvconform.contract.pools.hybrid_table import HybridReqToTokenConfig
from kvconform.contract.pools.mla_indexed import MlaIndexedConfig
from kvconform.contract.pools.scaled import ScaledMhaConfig, ScaledMlaConfig
from kvconform.contract.pools.swa import SwaPoolConfig
from kvconform.contract.tiers import InitLoadBackParams, RankError
from kvconform.contract.tiers.configs import TieredConfig
from kvconform.contract.tiers.controller import ControllerConfig
from kvconform.contract.tiers.group import PoolSpec
from kvconform.contract.tiers.retraction import HostLifecycleConfig, MambaHostConfig, SwaHostConfig
from kvconform.contract.tiers.sidecars import SidecarTieredConfig
from kvconform.contract.tiers.stores import FileStoreConfig, Scope, StoreConfig

__all__ = [
    "Backend",
    "BackendUnavailableError",
    "ChunkConfig",
    "CompressStepConfig",
    "CompressWindowsConfig",
    "ControllerConfig",
    "DcpDsaConfig",
    "DcpHostMlaConfig",
    "DcpMhaConfig",
    "DcpMlaConfig",
    "DecodePlanConfig",
    "DecodeReqToTokenConfig",
    "DsaConfig",
    "Dsv4Config",
    "Dsv4IndexConfig",
    "Dsv4KvConfig",
    "EvictParams",
    "EvictResult",
    "FileStoreConfig",
    "HiSparseC4Config",
    "HiSparseConfig",
    "HiSparseDsaConfig",
    "HiSparseDsv4Config",
    "HostLifecycleConfig",
    "HostMhaConfig",
    "HostMlaConfig",
    "HybridLinearConfig",
    "HybridReqToTokenConfig",
    "IllegalCallError",
    "InitLoadBackParams",
    "InsertParams",
    "InsertResult",
    "KVDemand",
    "LifecycleConfig",
    "MambaConfig",
    "MambaHostConfig",
    "MambaRadixConfig",
    "MatchPrefixParams",
    "MatchResult",
    "MhaConfig",
    "MlaConfig",
    "MlaIndexedConfig",
    "NodeInfo",
    "OutOfSlotsError",
    "PageHashConfig",
    "PagedConfig",
    "PoolSpec",
    "PrefillPlanConfig",
    "RadixConfig",
    "RadixKey",
    "RankError",
    "Req",
    "ReqToTokenConfig",
    "ScaledMhaConfig",
    "ScaledMlaConfig",
    "Scope",
    "SessionConfig",
    "SidecarTieredConfig",
    "SpeculativeConfig",
    "StoreConfig",
    "SwaConfig",
    "SwaHostConfig",
    "SwaPoolConfig",
    "SwaRadixConfig",
    "TieredConfig",
    "TokenConfig",
    "TransferConfig",
    "UnifiedSwaConfig",
    "widened_allocator",
]

_OTHER_PATHS = {
    "cache_configs": ["caches.configs"],
    "dsa_pool": ["pools.dsa"],
    "dsv4_pool": ["pools.dsv4"],
    "hisparse": ["allocators.hisparse"],
    "host_pools": ["pools.host"],
    "host_retraction": ["tiers.retraction"],
    "mamba": ["allocators.mamba", "pools.hybrid_table"],
    "mla_indexed": ["pools.mla_indexed"],
    "requests": ["caches.requests"],
    "stores": ["tiers.stores"],
    "swa_pool": ["pools.swa"],
    "tier_config": ["tiers.configs"],
    "unified": ["allocators.unified"],
}
"""Programs that were written for the first release import these modules, so each still gives the same names."""

for _path, _sources in _OTHER_PATHS.items():
    globals()[_path] = sys.modules[f"{__name__}.{_path}"] = _module = ModuleType(f"{__name__}.{_path}")
    for _source in _sources:
        _members = vars(import_module(f"{__name__}.{_source}"))
        vars(_module).update({name: each for name, each in _members.items() if not name.startswith("_")})
