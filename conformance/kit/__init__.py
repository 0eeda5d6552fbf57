"""The kit that makes every kind of case from a family's declaration. It knows no component."""

from kvconform.conformance.kit.examples import Examples, step
from kvconform.conformance.kit.family import Family
from kvconform.conformance.kit.traffic import Do, Traffic, Variant, Weights, weighted

__all__ = ["Do", "Examples", "Family", "Traffic", "Variant", "Weights", "step", "weighted"]
