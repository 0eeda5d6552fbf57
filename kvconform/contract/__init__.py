"""What the reference, the optimized code and a vendor's port agree on: configs, interfaces and errors."""

from kvconform.contract.backend import Backend
from kvconform.contract.configs import MhaConfig, MlaConfig, PagedConfig, ReqToTokenConfig, SwaConfig, TokenConfig
from kvconform.contract.errors import BackendUnavailableError, IllegalCallError

__all__ = [
    "Backend",
    "BackendUnavailableError",
    "IllegalCallError",
    "MhaConfig",
    "MlaConfig",
    "PagedConfig",
    "ReqToTokenConfig",
    "SwaConfig",
    "TokenConfig",
]
