"""What the reference, the optimized code and a vendor's port agree on: configs, interfaces and errors."""

from kvconform.contract.backend import Backend
from kvconform.contract.cache_configs import ChunkConfig, MambaRadixConfig, PageHashConfig, RadixConfig, SwaRadixConfig
from kvconform.contract.caches import EvictParams, InsertParams, MatchPrefixParams, RadixKey
from kvconform.contract.compressor import CompressStepConfig, CompressWindowsConfig, DecodePlanConfig, PrefillPlanConfig
from kvconform.contract.configs import MhaConfig, MlaConfig, PagedConfig, ReqToTokenConfig, SwaConfig, TokenConfig
from kvconform.contract.dsa_pool import DsaConfig, HiSparseDsaConfig
from kvconform.contract.dsv4_pool import Dsv4Config, Dsv4IndexConfig, Dsv4KvConfig, HiSparseC4Config
from kvconform.contract.errors import BackendUnavailableError, IllegalCallError
from kvconform.contract.hisparse import HiSparseConfig, HiSparseDsv4Config
from kvconform.contract.host_pools import HostMhaConfig, HostMlaConfig
from kvconform.contract.host_retraction import HostLifecycleConfig, SwaHostConfig
from kvconform.contract.lifecycle import LifecycleConfig
from kvconform.contract.mamba import HybridReqToTokenConfig, MambaConfig
from kvconform.contract.mla_indexed import MlaIndexedConfig
from kvconform.contract.requests import OutOfSlotsError, Req
from kvconform.contract.stores import FileStoreConfig, Scope, StoreConfig
from kvconform.contract.swa_pool import SwaPoolConfig
from kvconform.contract.tier_config import TieredConfig
from kvconform.contract.tiers import InitLoadBackParams, RankError
from kvconform.contract.unified import UnifiedSwaConfig

__all__ = [
    "Backend",
    "BackendUnavailableError",
    "ChunkConfig",
    "CompressStepConfig",
    "CompressWindowsConfig",
    "DecodePlanConfig",
    "DsaConfig",
    "Dsv4Config",
    "Dsv4IndexConfig",
    "Dsv4KvConfig",
    "EvictParams",
    "FileStoreConfig",
    "HiSparseC4Config",
    "HiSparseConfig",
    "HiSparseDsaConfig",
    "HiSparseDsv4Config",
    "HostLifecycleConfig",
    "HostMhaConfig",
    "HostMlaConfig",
    "HybridReqToTokenConfig",
    "IllegalCallError",
    "InitLoadBackParams",
    "InsertParams",
    "LifecycleConfig",
    "MambaConfig",
    "MambaRadixConfig",
    "MatchPrefixParams",
    "MhaConfig",
    "MlaConfig",
    "MlaIndexedConfig",
    "OutOfSlotsError",
    "PageHashConfig",
    "PagedConfig",
    "PrefillPlanConfig",
    "RadixConfig",
    "RadixKey",
    "RankError",
    "Req",
    "ReqToTokenConfig",
    "Scope",
    "StoreConfig",
    "SwaConfig",
    "SwaHostConfig",
    "SwaPoolConfig",
    "SwaRadixConfig",
    "TieredConfig",
    "TokenConfig",
    "UnifiedSwaConfig",
]
