"""Runs a candidate in a process of its own, so that a crash or a hang ends one case and not the run."""
