"""The controller, which also moves window slots and states between the tiers."""
