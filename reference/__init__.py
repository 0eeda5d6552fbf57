"""The specification, as plain PyTorch on the CPU: lists and loops, obvious before fast.

It checks every call first. An illegal one raises IllegalCallError and changes nothing.
"""
