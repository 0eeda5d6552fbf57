"""Where each side's pages lie in the buffer, by the config alone."""

from typing import NamedTuple

from kvconform.contract.allocators.unified import UnifiedSwaConfig


class SideLayout(NamedTuple):
    table: str
    """The observation of its page table."""
    page_bytes: int
    pages: range
    """The usable ones, from this side's end of the buffer toward the other."""


def buffer_bytes(config: UnifiedSwaConfig) -> int:
    return (config.size * config.full_layers + config.size_swa * config.swa_layers) * config.layer_bytes


def sides(config: UnifiedSwaConfig) -> tuple[SideLayout, SideLayout]:
    """The full side, then the window side."""
    full, window = (config.page_size * config.layer_bytes * n for n in (config.full_layers, config.swa_layers))

    def usable(page_bytes: int) -> range:
        return range(-(-max(full, window) // page_bytes), buffer_bytes(config) // page_bytes)

    return SideLayout("full_page_table", full, usable(full)[::-1]), SideLayout("swa_page_table", window, usable(window))
