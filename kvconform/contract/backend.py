"""A backend: component factories, and one declaration of what they support."""

import sys
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal, get_args

import torch

from kvconform.contract.caches.configs import ALL_POLICIES, EVICTION_POLICIES
from kvconform.contract.configs import ALL_DTYPE_NAMES, DTYPE_NAMES, E4M3_NAMES, FNUZ_NAMES, Config
from kvconform.contract.pools.scaled import KV_FORMATS
from kvconform.contract.profiles import DEFAULT_PROFILE, LATER_OPTIONS, options_of, with_profile

Mode = Literal["hardware", "interpreted", "emulated"]


class Unpromised(tuple[str, ...]):
    """Operations in `never_waits` that the port itself did not list. A wait in one is noted, and fails nothing."""


class StockOnly(tuple[Any, ...]):
    """Values of `dtypes` or `padding_slots` that hold for a built-in backend's own classes only.

    A port that puts a class of its own into that backend has not declared them, and gets the field's default.
    """


@dataclass(frozen=True, kw_only=True)
class Backend:
    name: str
    factories: Mapping[str, Callable[..., Any]]
    """For each component that it supports, a function from a config to a new instance."""
    device: torch.device
    mode: Mode
    index_dtype: torch.dtype | None = torch.int64
    """The width of the slots that its allocators return. None admits both int32 and int64."""
    dtypes: Collection[Any] = DTYPE_NAMES
    """Each is a name such as "bfloat16", or a `torch.dtype`, which is taken for its name.

    The default leaves out the two fnuz formats. `ALL_DTYPE_NAMES` has them too.
    """
    padding_slots: Collection[int] = (0,)
    """The targets with which a write may mark a row as padding: 0 as in SGLang, -1 as in vLLM, or both."""
    kv_formats: Collection[str] = KV_FORMATS
    """The formats of its block-scaled pools, if it has those components."""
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
    watched_kernels: bool | Literal["unpromised"] = False
    """Its Triton kernels keep the `kernel.*` rules. Those are checked where the kernels are interpreted.

    With "unpromised" they are checked too, but too many variants of a kernel fail nothing.
    """
    profile: str = DEFAULT_PROFILE
    """Whose rules it follows where SGLang's releases differ."""
    follows_options: bool = False
    """It also follows a config that sets an option against its profile."""
    follows_later_options: bool = True
    """With `follows_options`, that holds for `LATER_OPTIONS` and every policy too. A port's factory turns it off."""
    launches: Callable[[], Mapping[str, int]] = dict
    """How often each of its kernels has been launched in this process."""
    implementations: Mapping[str, str] = field(default_factory=dict)
    """For the summary and the report: the class behind a component, where that is not plain from the name."""
    own_kernels: Mapping[str, int] = field(default_factory=dict)
    """The kernels that a port gave to `with_kernels`, each with the number of its calls so far."""
    own_classes: Collection[str] = ()
    """The components for which a port gave a class to `with_class`."""
    other_code: str = "kvconform"
    """Whose code runs where the port has none."""
    version: str = ""
    """For the report. Without it, the report names the package's version or the commit of the port's files."""
    sglang_release: str = ""
    """The version of the SGLang whose classes it runs. That decides which of SGLang's defects are known."""
    unobserved: Collection[str] = ()
    """The observations whose member that SGLang does not have yet, such as `req_generation`."""
    notes: Collection[str] = ()
    """For the summary and the report: what the backend chose when it was loaded."""
    driver: str = ""
    """For the report, if torch and the system do not tell the version of the device's driver."""
    warnings: Collection[str] = ()
    adopt: Callable[["Backend", str, Any], "Backend"] | None = None
    """What `with_class` does instead, if this backend's classes do not take a config."""
    forkable: bool = False
    """Once it is loaded, a fork of the process can run it. A crash then does not cost another load."""

    def __post_init__(self) -> None:
        """Refuses a declaration that names something unknown. A run also checks the components and operations."""
        for name in ("dtypes", "padding_slots", "kv_formats", "page_sizes", "left_out", "eviction_policies"):
            given = getattr(self, name)
            if isinstance(given, str) or not (isinstance(given, Collection) or (name, given) == ("page_sizes", None)):
                raise ValueError(f"{name} must be a tuple, a list or a set, not {given!r}")
        if not isinstance(self.dtypes, StockOnly):
            object.__setattr__(self, "dtypes", tuple(str(each).removeprefix("torch.") for each in self.dtypes))
        has_a_ports_factory = any(map(is_a_ports, self.factories.values()))
        for name in ("dtypes", "padding_slots"):
            if isinstance(getattr(self, name), StockOnly) and (has_a_ports_factory or self.own_classes):
                object.__setattr__(self, name, getattr(Backend, name))
        if not self.follows_options or has_a_ports_factory:
            object.__setattr__(self, "follows_later_options", False)
        options_of(self.profile)
        check_known("mode", [self.mode], get_args(Mode))
        check_known("dtype", self.dtypes, ALL_DTYPE_NAMES)
        check_known("padding slot", self.padding_slots, [0, -1])
        if not self.padding_slots:
            raise ValueError("padding_slots must have 0, -1 or both")
        check_known("KV format", self.kv_formats, KV_FORMATS)
        check_known("index_dtype", [self.index_dtype], [torch.int64, torch.int32, None])
        check_known("eviction policy", self.eviction_policies, ALL_POLICIES)
        if odd := [size for size in self.page_sizes or () if type(size) is not int or size < 1 or size & size - 1]:
            raise ValueError(f"unknown page size {odd[0]!r}; there are the powers of two: 1, 2, 4, 8 and so on")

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
        # A tree frees through its allocator, and a port's may wait where kvconform's does not.
        trees = [name for name in self.never_waits if name.startswith("cache.") and component.startswith("allocator.")]
        unpromised = {name: Unpromised(self.never_waits[name]) for name in trees}
        return replace(
            self,
            factories={**self.factories, component: cls},
            implementations={**self.implementations, component: name_of(cls)},
            never_waits={**self.never_waits, **unpromised, component: ()},
            own_classes={*self.own_classes, component} if is_a_ports(cls) else set(self.own_classes) - {component},
        )

    def without_promises(self) -> "Backend":
        """This backend as the base of a port. Its costs are still measured, but the port has not promised them."""
        never_waits = {component: Unpromised(operations) for component, operations in self.never_waits.items()}
        return replace(self, never_waits=never_waits, watched_kernels="unpromised" if self.watched_kernels else False)

    def only(self, *components: str) -> "Backend":
        """This backend with no other components."""
        if unknown := set(components) - self.factories.keys():
            raise ValueError(f"backend {self.name} has no {min(unknown)!r}; it has {', '.join(self.factories)}")
        return replace(self, factories={name: self.factories[name] for name in components})

    def field_limits(self) -> dict[str, Collection[Any]]:
        """The values that it takes, for each config field that its declaration can limit."""
        limits: dict[str, Collection[Any]] = {"dtype": self.dtypes, "eviction_policy": self.eviction_policies}
        limits["kv_format"] = self.kv_formats
        limits["fp8_dtype"] = [name for name in E4M3_NAMES if name in self.dtypes] or E4M3_NAMES[:1]
        if self.follows_later_options and set(self.eviction_policies) == set(EVICTION_POLICIES):
            limits["eviction_policy"] = ALL_POLICIES
        if self.page_sizes is not None:
            limits["page_size"] = self.page_sizes
        flags = {"is_eagle": self.eagle_keys, "need_sort": self.need_sort, "separate_namespaces": self.namespaces}
        return limits | {name: [False] for name, is_taken in flags.items() if not is_taken}

    def refuses_rows(self, dtype: str) -> bool:
        """Says whether a call may not pass or ask for rows of this dtype. Only fnuz rows need to be declared."""
        return dtype in FNUZ_NAMES and dtype not in self.dtypes

    def fixed_options(self) -> Mapping[str, str]:
        """The options that it follows only at its profile's value, each with that value."""
        options = options_of(self.profile)
        if not self.follows_options:
            return options
        return {} if self.follows_later_options else {name: options[name] for name in LATER_OPTIONS}

    def unsupported(self, config: Config) -> str | None:
        """Says why this backend does not take `config`, or gives None if it does."""
        if config.component not in self.factories:
            return f"backend {self.name} does not support {config.component}"
        limits = self.field_limits()
        if not self.checks_calls:
            limits["debug"] = [False]
        if fixed := self.fixed_options():
            limits |= {name: [fixed[name]] for name in config.options() if name in fixed}
        for key, supported in limits.items():
            value = getattr(config, key, None)
            if value is not None and value not in supported:
                return f"backend {self.name} does not support {key} {value}"
        return next(filter(None, map(self.unsupported, config.parts())), None)


def check_known(kind: str, given: Collection[Any], known: Collection[Any], where: str = "") -> None:
    """Raises a ValueError that lists the known names, if one of the given ones is not among them."""
    if unknown := [each for each in given if each not in list(known)]:
        names = ", ".join(map(repr, unknown))
        raise ValueError(f"unknown {kind} {names}{where}; there are {', '.join(map(str, known))}")


def name_of(code: Any) -> str:
    """The dotted name of a class or a function.

    A wrapper has the module of its own source, even under `functools.wraps`. Only those of Python and torch are
    looked through.
    """
    if isinstance(code, partial):
        return name_of(code.func)
    named = code if hasattr(code, "__qualname__") else type(code)
    module = getattr(code, "__globals__", {}).get("__name__", named.__module__) or ""
    if hasattr(code, "__wrapped__") and module.partition(".")[0] in {"torch", *sys.stdlib_module_names}:
        return name_of(code.__wrapped__)
    return f"{module}.{named.__qualname__}"


def is_a_ports(code: Any) -> bool:
    """Says whether a class or a function comes from outside kvconform."""
    return not name_of(code).startswith("kvconform.")
