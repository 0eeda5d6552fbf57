"""Mutation testing of optimized/, with only conformance cases as tests. docs/faults.md has the method."""
