"""The kit that makes every kind of case from a family's declaration. It knows no component."""

from kvconform.conformance.kit.examples import Examples, step
from kvconform.conformance.kit.family import Family
from kvconform.conformance.kit.search import Search
from kvconform.conformance.kit.traffic import (
    SLOT_16,
    Do,
    Options,
    Traffic,
    Variant,
    Weights,
    past_16_bits,
    past_32_bits,
    weighted,
)
from kvconform.engine.search import Bounds, Space

__all__ = [
    "SLOT_16",
    "Bounds",
    "Do",
    "Examples",
    "Family",
    "Options",
    "Search",
    "Space",
    "Traffic",
    "Variant",
    "Weights",
    "past_16_bits",
    "past_32_bits",
    "step",
    "weighted",
]
