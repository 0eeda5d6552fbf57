"""The probes, on calls and kernels whose answer is known."""

import pytest
import torch
import triton.language as tl

from kvconform.contract import rules
from kvconform.engine.errors import BrokenRuleError
from kvconform.engine.launches import Launches
from kvconform.optimized.kernels.triton.jit import Function


@Function
def shift(target, source, count, BLOCK: tl.constexpr):
    item = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + item, tl.load(source + item, mask=item < count), mask=item < count)


@pytest.mark.parametrize(
    ("target", "source", "rule", "where"),
    [
        (slice(0, 4), slice(8, 11), rules.IN_BOUNDS, "shift, a load near source"),
        (slice(0, 3), slice(8, 12), rules.IN_BOUNDS, "shift, a store near target"),
        (slice(1, 5), slice(0, 4), rules.ANY_ORDER, "shift, byte 24 of the memory behind target"),
    ],
)
def test_a_watched_kernel_cannot_stray_or_depend_on_order(target, source, rule, where):
    memory = torch.arange(16)
    with pytest.raises(BrokenRuleError) as broken, Launches().watching():
        shift.launch((2,), memory[target], memory[source], 4, BLOCK=2)
    assert (broken.value.rule, broken.value.difference.where) == (rule, where)
    assert memory[5:].tolist() == list(range(5, 16))


def test_launches_and_variants_are_counted_only_while_watching():
    launches, target, source = Launches(), torch.zeros(16), torch.ones(16)
    with launches.watching():
        for count, block in [(3, 16), (5, 16), (16, 16), (3, 4)]:
            shift.launch((1,), target, source, count, BLOCK=block)
    shift.launch((1,), target, source, 1, BLOCK=1)
    assert (launches.counts, len(launches.variants["shift"]), launches.most_constants()) == (
        {"shift": 4},
        3,
        {"shift": 2},
    )
