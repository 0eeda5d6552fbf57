"""The layouts that cases run on, by the name that they have in case ids."""

from typing import Any

from kvconform.conformance.compressor.plans import ring_size
from kvconform.conformance.kit import Examples
from kvconform.contract.compressor import DecodePlanConfig
from kvconform.engine.component import Component


def _paged(ratio: int, page: int, ring: int, **options: str) -> dict[str, Any]:
    return {"compress_ratio": ratio, "layout": "paged", "swa_page_size": page, "ring_size": ring, **options}


LAYOUTS: dict[str, dict[str, Any]] = {
    "c4-legacy": {"compress_ratio": 4, "layout": "legacy"},
    "c4-page8-ring8": _paged(4, 8, 8),
    "c4-page16-ring16": _paged(4, 16, 16),
    "c4-page24-ring12": _paged(4, 24, 12),
    "c4-page256-ring8": _paged(4, 256, 8),
    "c4-page256-ring16": _paged(4, 256, 16),
    "c128-legacy": {"compress_ratio": 128, "layout": "legacy"},
    "c128-page256-ring128": _paged(128, 256, 128),
    "c128-page256-ring256": _paged(128, 256, 256),
    "c128-page256-ring128-tables": _paged(128, 256, 128, c128_slot_rule="tables"),
    "c128-page512-ring256-tables": _paged(128, 512, 256, c128_slot_rule="tables"),
}
"""An option that is left open follows the backend's profile."""


def config_of(component: Component, layout: str, **fields: Any) -> Any:
    return component.config_type(**LAYOUTS[layout] | fields)


def examples(component: Component, layout: str) -> Examples:
    """A component with a state pool starts with a pattern in it."""
    return Examples(component, LAYOUTS[layout], fill=0 if "size" in component.config_type.__struct_fields__ else None)


def pool_size(layout: str, num_rows: int, length: int, skipped_pages: int = 0) -> int:
    """Enough slots for that many rows of that length, under either slot rule."""
    config = DecodePlanConfig(**LAYOUTS[layout])
    if config.swa_page_size is None:
        return num_rows * ring_size(config)
    return (num_rows * -(-length // config.swa_page_size) + 1 + skipped_pages) * ring_size(config)
