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
    caveat: str = ""
    """For the summary: what is not SGLang's own."""


def before_1_0(sglang: Installation) -> str | None:
    return None if sglang.version.major < 1 else "SGLang 1.0 has another interface for it"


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


def real(subject: Any) -> Any:
    """SGLang's own object, to hand to SGLang's other classes."""
    return subject.wrapped if isinstance(subject, Wrapper) else subject
