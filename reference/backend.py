"""The reference as a backend. Each subpackage names its components' classes in `CLASSES`."""

import pkgutil

import torch

from kvconform import reference
from kvconform.contract import Backend

REFERENCE = Backend(
    name="reference",
    factories={
        component: cls
        for family in pkgutil.iter_modules(reference.__path__, "kvconform.reference.")
        if family.ispkg
        for component, cls in pkgutil.resolve_name(family.name).CLASSES.items()
    },
    device=torch.device("cpu"),
    mode="hardware",
    keeps_padding_slot=True,
    strided_indices=True,
    checks_calls=True,
    follows_options=True,
)
