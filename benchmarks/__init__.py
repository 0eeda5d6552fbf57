"""Timed calls at the shapes of real models. docs/performance.md has the commands and the figures."""
