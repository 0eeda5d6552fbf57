"""What a family's module says about a component, and its tools for building one."""

import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from kvconform.adapters.sglang.installation import Installation


@dataclass(frozen=True)
class Part:
    stock: str
    """SGLang's own class, function or module, as `module:name` below `sglang.srt`."""
    build: Callable[..., Any]
    """Gets the installation, the class to test, and then a factory's arguments."""
    hook: str | None = None
    """How a platform hands its class over: "paged", or the kind of pool."""
    ascend: str | None = None
    """The class that takes the stock one's place on an NPU."""
    obstacle: Callable[[Installation], str | None] = lambda sglang: None
    """Why the component cannot be tested in this release or on this device, if so."""
    left_out: Callable[[Installation], Collection[str]] = lambda sglang: ()
    """Trace operations that this release lacks, or that cannot run on this device."""
    members: Collection[str] = ()
    """Operations that some release lacks. Each is left out if the stock class has no member of its name."""
    unobserved: Callable[[Installation], Collection[str]] = lambda sglang: ()
    """The observations whose member this release does not have."""
    caveat: Callable[[Installation], str] = lambda sglang: ""
    """For the summary: what is not SGLang's own, or not what a server builds by default."""
    declares: Callable[[Installation], Mapping[str, Any]] = lambda sglang: {}
    """The fields of `Backend` that it sets, such as the formats that this release has."""
    otherwise: str | None = None
    """What a server builds in a release that has no `stock`."""

    def lacking(self, sglang: Installation) -> list[str]:
        """All the operations that are left out."""
        stock = sglang.find(name) if sglang.has(name := self.name_in(sglang)) else None
        return [*self.left_out(sglang), *(member for member in self.members if stock and not hasattr(stock, member))]

    def name_in(self, sglang: Installation) -> str:
        """The name of the stock class in this SGLang."""
        return self.otherwise if self.otherwise and not sglang.has(self.stock) else self.stock


def not_on_ascend(sglang: Installation) -> str | None:
    return "a server does not build this class on Ascend" if sglang.device.type == "npu" else None


def accepted(cls: Any, **keywords: Any) -> Mapping[str, Any]:
    """Those of the keywords that a constructor names, or hands on to a parent that names them."""
    names: set[str] = set()
    for each in getattr(cls, "__mro__", ()):
        if "__init__" in vars(each) and each is not object:
            parameters = inspect.signature(each.__init__).parameters
            names.update(parameters)
            if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in parameters.values()):
                break
    return {name: value for name, value in keywords.items() if name in names}


def takes(function: Any, parameter: str) -> bool:
    """Says whether a function or a class names this parameter."""
    return parameter in inspect.signature(function).parameters


def hollow(cls: Any, **attributes: Any) -> Any:
    """A pool with no buffers. An allocator tests its pool's type, and calls it only to translate slots."""
    pool = object.__new__(cls)
    vars(pool).update(attributes)
    return pool


class Wrapper:
    """For where the contract's call is not SGLang's. All that a subclass does not define is the real object's."""

    def __init__(self, wrapped: Any) -> None:
        self.wrapped = wrapped

    def __getattr__(self, name: str) -> Any:
        return getattr(self.wrapped, name)


class View(Wrapper):
    """A wrapper whose writes go to the real object too."""

    def __init__(self, wrapped: Any) -> None:
        vars(self)["wrapped"] = wrapped

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.wrapped, name, value)


def real(subject: Any) -> Any:
    """SGLang's own object, to hand to SGLang's other classes."""
    return subject.wrapped if isinstance(subject, Wrapper) else subject
