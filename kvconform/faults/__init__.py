"""Backends with one planted fault each. `--backend kvconform.faults:NAME` loads one, with `_` for `-` and `.`."""

import re

from kvconform.contract.discovery import modules_of
from kvconform.faults import kinds
from kvconform.faults.fault import Fault

FAULTS: dict[str, Fault] = {
    fault.name: fault for module in (kinds, *modules_of(__name__)) for fault in getattr(module, "FAULTS", ())
}
"""Each module of this package lists its own in `FAULTS`."""


def __getattr__(attribute: str) -> Fault:
    for name, fault in FAULTS.items():
        if attribute == re.sub(r"\W", "_", name):
            return fault
    raise AttributeError(f"there is no fault called {attribute}")
