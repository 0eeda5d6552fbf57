"""The rule of a HiSparse allocator that is joined to its pool. Its other rules are with those of all allocators."""

from kvconform.contract.rules import Rule

JOINED = Rule(
    "hisparse.joined",
    "After every call, the pool that an allocator was given translates by the allocator's mappings as they are then. "
    "In DeepSeek-V4's pool, the ratio-4 part has the device mapping and the whole pool has the window mapping.",
)
