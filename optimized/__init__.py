"""The fast implementation: shared host logic over a small set of kernels.

A call costs what it touches, not what the pool holds, and allocation never waits for the device. Checks that
would need the device's data run only with `debug` on.
"""
