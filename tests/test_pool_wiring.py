"""A HiSparse allocator together with its pool: writes through its mappings, and ports that cannot be joined."""

from dataclasses import replace

import pytest
import torch

from kvconform.backends import load_backend
from kvconform.conformance.catalog import all_cases
from kvconform.contract.allocators.hisparse import HiSparseConfig, HiSparseDsv4Config
from kvconform.contract.pools.dsv4 import Dsv4Config
from kvconform.engine.errors import UnsupportedError
from kvconform.engine.runner import run
from kvconform.reference.backend import REFERENCE


@pytest.mark.parametrize("name", ["reference", "torch"])
def test_the_pool_writes_through_both_of_its_allocators_mappings(name):
    backend = load_backend(name, "cpu")
    sizes = {"swa_size": 256, "c4_size": 64, "c128_size": 4, "c4_state_pool_size": 8, "c128_state_pool_size": 128}
    pool = backend.create(Dsv4Config(compression_ratios=(4,), enable_hisparse=True, **sizes))
    config = HiSparseDsv4Config(size=512, size_swa=256, size_hisparse=64, page_size=256)
    allocator = backend.create(config, kvcache=pool)
    zero, eight = torch.tensor([0]), torch.tensor([8])
    row = allocator.alloc_extend(zero, zero, eight, eight, zero - 1, 8)
    assert pool.translate_loc_from_full_to_swa(row).tolist() == list(range(256, 264))

    compressed = pool.c4_kv_pool.translate_loc_from_full_to_compressed(row)
    pool.set_extra_key_buffer_fused(0, compressed, torch.full((2, 512), 448.0))
    page = pool.get_extra_key_buffer(0)[1].view(torch.uint8)
    assert page[: 3 * 576 : 576].tolist() == [0x7E, 0x7E, 0]

    allocator.free(row)
    pool.set_extra_key_buffer_fused(0, compressed, torch.zeros(2, 512))
    assert page[: 3 * 576 : 576].tolist() == [0x7E, 0x7E, 0]


DSA = "allocator.hisparse"
JOINED = next(case for case in all_cases() if case.id == f"{DSA}/story/the-joined-pool-follows-the-mapping").scenario(0)


@pytest.mark.parametrize(
    ("port", "reason"),
    [
        (REFERENCE.only(DSA), "does not support pool.hisparse_dsa"),
        (replace(REFERENCE, left_out=[("pool.hisparse_dsa", "translate_loc_to_hisparse_device")]), "leaves out"),
        (REFERENCE.with_class(DSA, lambda config: REFERENCE.create(config)), "takes no kvcache"),
        (REFERENCE.with_class(DSA, lambda config, **_: REFERENCE.create(config)), "does not give its pool"),
    ],
)
def test_a_port_that_cannot_be_joined_to_a_pool_is_unsupported(port, reason):
    with pytest.raises(UnsupportedError, match=reason):
        run(JOINED, REFERENCE, port)


def test_an_allocator_that_keeps_its_pool_and_registers_nothing_fails():
    def allocator(config, kvcache):
        made = REFERENCE.create(config)
        made.get_kvcache = lambda: kvcache
        return made

    assert run(JOINED, REFERENCE, REFERENCE.with_class(DSA, allocator)).failure.rule.id == "hisparse.joined"


def test_a_pool_of_other_sizes_is_refused():
    with pytest.raises(ValueError, match="kv_pool must have the allocator's size"):
        HiSparseConfig(size=64, page_size=64, kv_pool=JOINED.config.kv_pool)
