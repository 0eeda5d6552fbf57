"""A backend: component factories, and one declaration of what they support."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch

from kvconform.contract.caches.configs import EVICTION_POLICIES
from kvconform.contract.configs import DTYPE_NAMES, Config
from kvconform.contract.profiles import DEFAULT_PROFILE, PROFILES, with_profile


@dataclass(frozen=True, kw_only=True)
class Backend:
    name: str
    factories: Mapping[str, Callable[..., Any]]
    """For each component that it supports, a function from a config to a new instance."""
    device: torch.device
    mode: Literal["hardware", "interpreted", "emulated"]
    index_dtype: torch.dtype | None = torch.int64
    """The width of the slots that its allocators return. None admits both int32 and int64."""
    dtypes: Collection[str] = DTYPE_NAMES
    page_sizes: Collection[int] | None = None
    """None stands for every power of two."""
    left_out: Collection[tuple[str, str]] = ()
    """Each is a component and one of its trace operations. Generated cases leave such calls out."""
    namespaces: bool = True
    """Its trees keep keys apart by `extra_key` and `cache_salt`."""
    eagle_keys: bool = True
    """Its trees take `is_eagle`, with which a key's units are pairs of tokens."""
    need_sort: bool = True
    """Its allocators take `need_sort`."""
    eviction_policies: Collection[str] = EVICTION_POLICIES
    keeps_padding_slot: bool = False
    """Padding writes leave slot 0 unchanged. Only then is slot 0 compared."""
    strided_indices: bool = False
    """Index tensors need not be contiguous. Data tensors never need to be."""
    checks_calls: bool = False
    """With `debug` on in its config, a component refuses illegal calls."""
    never_waits: Mapping[str, Collection[str]] = field(default_factory=dict)
    """For each component, the trace operations that never make the host wait for the device, with `debug` off."""
    watched_kernels: bool = False
    """Its Triton kernels keep the `kernel.*` rules. Those are checked where the kernels are interpreted."""
    profile: str = DEFAULT_PROFILE
    """Whose rules it follows where SGLang's releases differ."""
    follows_options: bool = False
    """It also follows a config that sets an option against its profile."""
    launches: Callable[[], Mapping[str, int]] = dict
    """How often each of its kernels has been launched in this process."""
    implementations: Mapping[str, str] = field(default_factory=dict)
    """For the summary and the report: the class behind a component, where that is not plain from the name."""
    warnings: Collection[str] = ()
    adopt: Callable[["Backend", str, Any], "Backend"] | None = None
    """What `with_class` does instead, if this backend's classes do not take a config."""
    forkable: bool = False
    """Once it is loaded, a fork of the process can run it. A crash then does not cost another load."""

    def __post_init__(self) -> None:
        if self.profile not in PROFILES:
            raise ValueError(f"unknown profile {self.profile!r}; there are {', '.join(PROFILES)}")

    def create(self, config: Config, **parts: Any) -> Any:
        """Builds the component that `config` describes. An allocator takes its pool as `kvcache=`."""
        if reason := self.unsupported(config):
            raise ValueError(reason)
        if config.parts():
            parts["create"] = self.create
        return self.factories[config.component](with_profile(config, self.profile), **parts)

    def with_class(self, component: str, cls: Callable[..., Any]) -> "Backend":
        """This backend with one component replaced. `cls` is called like any factory, with the config."""
        if self.adopt is not None:
            return self.adopt(self, component, cls)
        described = {**self.implementations, component: f"{cls.__module__}.{cls.__qualname__}"}
        factories, never_waits = {**self.factories, component: cls}, {**self.never_waits, component: ()}
        return replace(self, factories=factories, implementations=described, never_waits=never_waits)

    def only(self, *components: str) -> "Backend":
        """This backend with no other components."""
        if unknown := set(components) - self.factories.keys():
            raise ValueError(f"backend {self.name} has no {min(unknown)!r}; it has {', '.join(self.factories)}")
        return replace(self, factories={name: self.factories[name] for name in components})

    def field_limits(self) -> dict[str, Collection[Any]]:
        """The values that it takes, for each config field that its declaration can limit."""
        limits: dict[str, Collection[Any]] = {"dtype": self.dtypes, "eviction_policy": self.eviction_policies}
        if self.page_sizes is not None:
            limits["page_size"] = self.page_sizes
        flags = {"is_eagle": self.eagle_keys, "need_sort": self.need_sort, "separate_namespaces": self.namespaces}
        return limits | {name: [False] for name, is_taken in flags.items() if not is_taken}

    def unsupported(self, config: Config) -> str | None:
        """Says why this backend does not take `config`, or gives None if it does."""
        if config.component not in self.factories:
            return f"backend {self.name} does not support {config.component}"
        limits = self.field_limits()
        if not self.checks_calls:
            limits["debug"] = [False]
        if not self.follows_options:
            limits |= {name: [PROFILES[self.profile][name]] for name in config.options()}
        for key, supported in limits.items():
            value = getattr(config, key, None)
            if value is not None and value not in supported:
                return f"backend {self.name} does not support {key} {value}"
        return next(filter(None, map(self.unsupported, config.parts())), None)
