"""The hierarchical cache: device, host and storage tiers, across ranks."""
