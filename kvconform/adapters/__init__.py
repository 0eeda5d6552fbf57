"""Backends over other projects' code."""
