"""Conformance suite for the KV-cache memory layer of LLM servers.

The public names are listed in docs/python.md. This module imports nothing, so the command line starts fast.
"""

__version__ = "0.1.0"
