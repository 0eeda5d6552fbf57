"""The pools of decode context parallelism behind a real allocator, and their configs."""

from types import SimpleNamespace

import msgspec
import pytest
import torch

from kvconform.backends import load_backend
from kvconform.conformance.pools.dcp.components import DSA, HOST, MLA
from kvconform.contract.pools.dcp import DcpDsaConfig, DcpHostMlaConfig, DcpMlaConfig, widened_allocator
from kvconform.engine.errors import BadInputError

SHAPE = {"dtype": "float32", "layer_num": 1, "kv_lora_rank": 1, "qk_rope_head_dim": 1}
LAYER = SimpleNamespace(layer_id=0)


def extend(allocator, length):
    zero, end = torch.tensor([0]), torch.tensor([length])
    return allocator.alloc_extend(zero, zero, end, end, zero - 1, length)


@pytest.mark.parametrize("name", ["reference", "torch", "npu"])
@pytest.mark.parametrize(("dcp_size", "page_size"), [(2, 1), (4, 2), (8, 1)])
def test_a_request_comes_back_from_a_retraction_through_the_widened_allocator(name, dcp_size, page_size):
    backend, width = load_backend(name, "cpu"), dcp_size * page_size
    length, seen = 2 * width + 1, {}
    for rank in range(dcp_size):
        config = DcpMlaConfig(size=4 * page_size, page_size=page_size, dcp_size=dcp_size, dcp_rank=rank, **SHAPE)
        pool = backend.create(config)
        allocator = backend.create(widened_allocator(config), kvcache=pool)
        positions, row = torch.arange(float(length)).view(-1, 1, 1), extend(allocator, length)
        pool.set_mla_kv_buffer(LAYER, row, positions, positions)
        saved = allocator.get_cpu_copy(row)
        allocator.free(row)

        extend(allocator, 1)
        row = extend(allocator, length)
        assert (allocator.available_size(), int(row.max()) // width) == (0, 4)
        pool.get_key_buffer(0).fill_(-1)
        allocator.load_cpu_copy(saved, row)
        seen[rank] = pool.get_mla_kv_buffer(LAYER, pool.filter_dcp_local_kv_indices(row))[0].flatten().tolist()
        assert pool.get_dcp_lens(torch.tensor([length])).tolist() == [len(seen[rank])]
    assert seen == {rank: list(range(rank, length, dcp_size)) for rank in range(dcp_size)}


def test_a_replicated_pool_has_a_plain_allocator():
    config = DcpMlaConfig(size=8, page_size=2, dcp_size=4, dcp_replicated=True, **SHAPE)
    assert (widened_allocator(config).size, widened_allocator(config).page_size) == (8, 2)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"dcp_size": 0}, "dcp_size must be at least 1, not 0"),
        ({"dcp_size": 2, "dcp_rank": 2}, "dcp_rank must be from 0 to 1, not 2"),
        ({"dcp_size": 2, "dcp_rank": -1}, "dcp_rank must be from 0 to 1, not -1"),
    ],
)
def test_a_rank_outside_its_group_is_refused(fields, message):
    with pytest.raises(ValueError, match=message):
        DcpMlaConfig(size=4, page_size=1, **SHAPE, **fields)


@pytest.mark.parametrize(
    ("component", "config", "changes", "message"),
    [
        (MLA, DcpMlaConfig, {"dcp_rank": 1}, "dcp_rank must be 0"),
        (MLA, DcpMlaConfig, {"dcp_size": 65}, "64 ranks"),
        (MLA, DcpMlaConfig, {"dcp_size": 64, "size": 1 << 20}, "bytes"),
        (DSA, DcpDsaConfig, {"dcp_size": 64, "size": 1024}, "bytes"),
        (HOST, DcpHostMlaConfig, {"dcp_size": 64, "host_size": 1 << 17}, "slots"),
    ],
)
def test_the_limits_of_a_trace_count_all_ranks(component, config, changes, message):
    small = config(size=64, page_size=64, dcp_size=2, **SHAPE)
    component.check_size(small)
    with pytest.raises(BadInputError, match=message):
        component.check_size(msgspec.structs.replace(small, **changes))
