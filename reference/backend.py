"""The reference as a backend. Each module that implements components names their classes in `CLASSES`."""

import pkgutil

import torch

from kvconform import reference
from kvconform.contract import Backend
from kvconform.contract.backend import StockOnly
from kvconform.contract.configs import ALL_DTYPE_NAMES

REFERENCE = Backend(
    name="reference",
    factories={
        component: cls
        for module in pkgutil.walk_packages(reference.__path__, "kvconform.reference.")
        if module.name != __name__
        for component, cls in getattr(pkgutil.resolve_name(module.name), "CLASSES", {}).items()
    },
    device=torch.device("cpu"),
    mode="hardware",
    dtypes=StockOnly(ALL_DTYPE_NAMES),
    padding_slots=StockOnly((0, -1)),
    keeps_padding_slot=True,
    strided_indices=True,
    checks_calls=True,
    follows_options=True,
)
