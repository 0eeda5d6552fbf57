"""Backends with one planted fault each. `--backend kvconform.faults:NAME` loads one, with `_` for `-` and `.`."""

import re

from kvconform.faults import allocators, caches, calls, compressor, kinds, pools, tiers
from kvconform.faults.fault import Fault

FAULTS: dict[str, Fault] = {
    fault.name: fault
    for module in (kinds, calls, allocators, pools, compressor, caches, tiers)
    for fault in module.FAULTS
}


def __getattr__(attribute: str) -> Fault:
    for name, fault in FAULTS.items():
        if attribute == re.sub(r"\W", "_", name):
            return fault
    raise AttributeError(f"there is no fault called {attribute}")
