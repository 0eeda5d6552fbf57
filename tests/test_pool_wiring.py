"""The DeepSeek-V4 pool together with its allocator. The conformance cases test each of them alone."""

import pytest
import torch

from kvconform.backends import load_backend
from kvconform.contract.allocators.hisparse import HiSparseDsv4Config
from kvconform.contract.pools.dsv4 import Dsv4Config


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
