"""Allocators whose free lists stay on the device, with their lengths known to the host."""
