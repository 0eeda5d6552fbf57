"""The stores of pages. A store in a folder gets the cases of any store, and its own."""

from collections.abc import Iterator
from random import Random
from typing import Any

from kvconform.conformance.kit import Examples, Family, Traffic, Variant
from kvconform.conformance.tiers.stores import operations as op
from kvconform.conformance.tiers.stores.components import FILES, STORE
from kvconform.engine.component import Component, Operation
from kvconform.engine.scenario import Call, Case, Scenario

K1, K2, K3 = KEYS = ["0" * 63 + digit for digit in "123"]
_ONE, _TWO = "3 bytes, crc 7a6c86f1", "3 bytes, crc 11ca8a66"
_LARGE = bytes(range(256)) * 64
_SCOPES = [
    *[("other", "layout", 0, ""), ("model", "other", 0, ""), ("model", "layout", 1, ""), ("model", "layout", 0, "a")],
    *[
        ("Model", "layout", 0, ""),
        ("modell", "ayout", 0, ""),
        ("org/model", "layout", 0, "é *"),
        ("m" * 300, "", 0, ""),
    ],
    *[("a_b", "c", 0, ""), ("a", "b_c", 0, ""), ("a/b", "c", 0, ""), ("a", "b/c", 0, "")],
]
"""Each differs from the default, and from the others, even if a store joins the fields or folds their case."""

_ANY_STORE = {
    "a-chain-ends-at-its-first-gap": [
        *(Call(op.Set(KEYS, [b"one", b"two", b""]), 3), Call(op.Exists(KEYS), 3), Call(op.Get([K2, K1]), [_TWO, _ONE])),
        *(Call(op.Remove(K2)), Call(op.Remove(K2)), Call(op.Exists(KEYS), 1), Call(op.Get(KEYS), [_ONE])),
        *(Call(op.Get([K3]), ["0 bytes, crc 00000000"]), Call(op.Get([]), []), Call(op.Set([], []), 0)),
    ],
    "scopes-share-no-pages": [
        Call(op.Set([K1], [b"one"]), 1),
        *(
            call
            for scope in _SCOPES
            for call in (Call(op.Get([K1], scope=scope), []), Call(op.Set([K1], [b"two"], scope=scope), 1))
        ),
        *(Call(op.Remove(K1, scope=_SCOPES[0])), Call(op.Get([K1]), [_ONE])),
    ],
    "threads-see-whole-pages": [Call(op.Race(15))],
}
_FILES = {
    "pages-outlive-the-store": [Call(op.Set([K1], [b"one"]), 1), Call(op.Reopen()), Call(op.Get(KEYS), [_ONE])],
    "a-full-disk-is-a-partial-write": [
        *(
            Call(op.SetOnFullDisk(KEYS, [b"one", _LARGE, b"two"]), 1),
            Call(op.Exists([K2]), 0),
            Call(op.Exists([K3]), 0),
        ),
        *(Call(op.Set([K2], [_LARGE]), 1), Call(op.Exists(KEYS), 2)),
    ],
    "a-killed-writer-leaves-whole-pages": [
        *(Call(op.KilledWrite(KEYS, [b"one", b"two", _LARGE])), Call(op.Exists(KEYS), 2)),
        *(Call(op.Get(KEYS), [_ONE, _TWO]), Call(op.Set([K3], [_LARGE]), 1)),
    ],
}
_SMOKE = ("a-chain-ends-at-its-first-gap", "scopes-share-no-pages", "a-full-disk-is-a-partial-write")


def _examples() -> Iterator[Case]:
    for component, stories in ((STORE, _ANY_STORE), (FILES, _ANY_STORE | _FILES)):
        for name, calls in stories.items():
            yield Examples(component).story(name, *calls, level="smoke" if name in _SMOKE else "standard")
        yield Examples(component).illegal(
            "malformed-key",
            *(op.Set([K1, "a/" + K2[2:]], [b"one", b"two"]), op.Set([K1, K2], [b"one"])),
            *(op.Get(["A" * 64]), op.Exists([K1 + "\n"]), op.Remove("")),
        )
    hows: list[Any] = ["cut", "flip", "grow", "zero"]
    damages = [op.Damage("swap"), *(op.Damage(how, at) for how in hows for at in (0, 15, 30, 49, 2000, -1))]
    yield Examples(FILES).sweep("damage", *map(Call, damages))


def _draw(component: Component, random: Random, length: int) -> Scenario:
    """A key stands for its content, so in one scope it is always stored with the same bytes."""
    keys, operations = [random.randbytes(32).hex() for _ in range(6)], list[Operation]()
    for _ in range(length):
        scope, chain = random.choice(_SCOPES[:3]), random.sample(keys, random.randint(1, 3))
        pages = [Random(f"{scope} {key}").randbytes(int(key[:3], 16)) for key in chain]
        options: list[Operation] = [op.Set(chain, pages, scope=scope), op.Remove(chain[0], scope=scope)]
        options += [op.Exists(chain, scope=scope), op.Get(chain, scope=scope), *[op.Reopen()] * (component is FILES)]
        operations.append(random.choice(options))
    return Scenario(component, component.config_type(), [*map(Call, operations)])


_VARIANTS = {"chains": Variant("standard", 60)}
FAMILY = Family([STORE, FILES], [_examples], [Traffic(STORE, _draw, _VARIANTS), Traffic(FILES, _draw, _VARIANTS)])
