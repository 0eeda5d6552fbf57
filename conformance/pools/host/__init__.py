"""The host pools and their transfers."""
