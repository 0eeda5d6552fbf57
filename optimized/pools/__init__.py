"""Pools that keep all layers of a buffer in one tensor, so that one launch serves them all."""
