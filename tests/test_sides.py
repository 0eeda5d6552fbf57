"""What lies beside the KV: old stores, real threads, the pools' own calls, and parts that do not fit."""

import shutil

import pytest
import torch
from msgspec.structs import asdict, replace

from kvconform.conformance.tiers.controller import family as controllers
from kvconform.conformance.tiers.harness import Harness
from kvconform.conformance.tiers.scripted import CopyError
from kvconform.conformance.tiers.sidecars.components import SidecarHarness
from kvconform.conformance.tiers.sidecars.family import STACKS
from kvconform.contract import EvictParams, IllegalCallError
from kvconform.contract.tiers.controller import ControllerConfig
from kvconform.contract.tiers.group import PoolSpec
from kvconform.contract.tiers.sidecars import SidecarTieredConfig
from kvconform.contract.tiers.stores import FileStoreConfig, Scope
from tests.test_tiers import BOTH, CONFIG, SAMPLE, TOKENS, TORCH, ids_from_storage, insert, load_back, on_files, settle

KV = PoolSpec(name="kv", size=8, host_size=8)
STATES = PoolSpec(name="mamba", kind="mamba", size=2, host_size=2, trailing_pages=1)


def with_sidecars(stack, **fields):
    return SidecarTieredConfig(**asdict(CONFIG) | STACKS[stack] | fields)


def sidecars_on_files(backend, folder, config):
    return SidecarHarness(backend, config, store=backend.create(FileStoreConfig(), folder=folder), background=None)


@BOTH
def test_the_first_releases_pages_are_a_hit_only_for_a_stack_that_needs_no_more(backend, tmp_path):
    shutil.copytree(SAMPLE, folder := tmp_path / "store")
    assert ids_from_storage(sidecars_on_files(backend, folder, with_sidecars("draft", sidecars=()))) == TOKENS[:12]
    harness = sidecars_on_files(backend, folder, with_sidecars("draft"))
    assert ids_from_storage(harness) == []

    insert(harness)
    settle(harness)
    assert ids_from_storage(sidecars_on_files(backend, folder, with_sidecars("draft"))) == TOKENS
    plain = on_files(backend, folder)
    assert len(ids_from_storage(plain)) == len(TOKENS)
    slots = list(range(4, 44))
    assert (plain.marks.read(slots, 1) == harness.marks.read(slots, 1)).all()


@BOTH
def test_a_draft_of_another_dtype_and_the_same_size_reads_no_pages(backend, tmp_path):
    insert(harness := sidecars_on_files(backend, tmp_path, config := with_sidecars("draft")))
    settle(harness)
    other = replace(config, sidecars=(replace(config.sidecars[0], dtype="bfloat16"),))
    assert ids_from_storage(sidecars_on_files(backend, tmp_path, other)) == []


def test_the_scopes_of_side_pools_stay_as_they_are():
    """Pages that are stored under them must be found by later releases."""
    _, indexer, states = ControllerConfig(page_size=2, pools=(replace(KV, kind="dsa"), STATES)).pool_entries()
    assert [entry.scope(Scope("model", "KV")).layout for entry in (indexer, states)] == [
        "KV pool=indexer dsa page_size=2 dtype=float16 layer_num=1 start_layer=0 kv_lora_rank=8 qk_rope_head_dim=8 "
        "packed=False skip_topk_layers=() fp8_dtype=float8_e4m3fn layout=layer_first",
        "KV pool=mamba mamba mamba_layer_ids=(0,) start_layer=0 conv_shapes=((4,),) conv_dtype=bfloat16 "
        "temporal_shape=(2,) temporal_dtype=float32 layout=layer_first",
    ]


@BOTH
def test_a_host_pool_of_states_refuses_a_page_that_does_not_fit(backend):
    pool = backend.create(ControllerConfig(page_size=2, pools=(KV, STATES))).host_pool_group.get_pool("mamba")
    for index, page in ((2, pool.get_dummy_flat_data_page()), (0, torch.ones(1, dtype=torch.uint8))):
        with pytest.raises(IllegalCallError):
            pool.set_from_flat_data_page(index, page)
    assert not pool.get_data_page(0).any()


@pytest.mark.parametrize("page_size", [1, 4])
@pytest.mark.parametrize("stack", [name for name in STACKS if name != "nvfp4-native"])
def test_the_host_pools_have_room_for_every_byte_that_a_device_pool_counts(stack, page_size):
    """The cases find a pool's buffers as the group does, so they could not see one that both leave out."""
    config = with_sidecars(stack, page_size=page_size)
    group = TORCH.create(config).host_pool_group
    for name, pool in group.device_pools.items():
        mirrors = [group.get_pool(entry.name) for entry in config.pool_entries() if entry.device_name == name]
        per_slot = torch.tensor(pool.get_kv_size_bytes()).sum().item() / (config.size + page_size)
        spare = 132 * pool.layer_num / (config.size + page_size) if page_size == 1 else 0  # An index page.
        assert 0 <= per_slot - sum(each.size_per_token for each in mirrors) <= spare + 1e-9


@BOTH
def test_index_keys_and_scales_read_back_through_the_pools_own_calls(backend, tmp_path):
    config, random = with_sidecars("dsa"), torch.Generator().manual_seed(0)
    keys = torch.randint(0, 120, (40, 128), dtype=torch.uint8, generator=random)
    scales = torch.rand(40, generator=random)
    writer = SidecarHarness(backend, config)
    writer.work.hold(["writes"])
    insert(writer)
    writer.host_pool.device_pool.set_index_k_scale_buffer(
        1, torch.arange(4, 44), keys.view(torch.float8_e4m3fn), scales
    )
    settle(writer)

    reader = SidecarHarness(backend, config, store=writer.disk, background=None)
    reader.token_to_kv_pool_allocator.alloc(12)
    assert len(ids_from_storage(reader)) == 40
    pool, pages = reader.host_pool.device_pool, torch.arange(4, 14)
    assert torch.equal(pool.get_index_k_continuous(1, 40, pages), keys)
    assert torch.equal(pool.get_index_k_scale_continuous(1, 40, pages).view(torch.float32)[:, 0], scales)


@BOTH
def test_a_getter_raises_for_a_failed_load_though_a_later_one_has_worked(backend):
    harness, prompts = Harness(backend, CONFIG), [TOKENS[:12], TOKENS[12:24]]
    for tokens in prompts:
        insert(harness, tokens)
    settle(harness)
    harness.evict(EvictParams(64))
    harness.work.hold(["loads"])
    for tokens in prompts:
        load_back(harness, tokens)
    harness.work.waiting["loads"][0].fails = True
    with pytest.raises(CopyError):
        harness.await_layer(0)


@BOTH
def test_the_controller_moves_a_prefix_longer_than_one_batch_of_the_store(backend):
    pools = replace(KV, size=600, host_size=600), PoolSpec(name="draft", indices_from_pool="kv")
    controller = backend.create(ControllerConfig(page_size=1, pools=pools))
    rows, keys = controller.host_pool_group.device_pools["draft"].get_key_buffer(0), [f"{at:064x}" for at in range(300)]
    rows[(slots := controller.allocators["kv"].alloc(300))] = torch.arange(300.0, dtype=rows.dtype)[:, None, None]
    controller.write_storage(controller.write({"kv": slots}), keys)
    on_host = {"kv": controller.host_pool_group.get_pool("kv").alloc(300)}
    assert controller.read_storage(on_host, keys) == 300
    assert rows[controller.load(on_host)["kv"], 0, 0].tolist() == list(range(300))


@BOTH
def test_device_pools_that_do_not_fit_are_refused(backend):
    config = with_sidecars("dsa-with-draft")
    draft = config.pool_entries()[2].device
    pools = {
        "no pool named other": {"other": backend.create(draft)},
        "the pool draft has size 32, and the config 64": {"draft": backend.create(replace(draft, size=32))},
        "is no pool.dsa": {"draft": backend.create(config.pool_entries()[2].host.parts()[0])},
    }
    for words, given in pools.items():
        with pytest.raises(IllegalCallError, match=words):
            backend.create(config, device_pools=given)
    config = ControllerConfig(page_size=2, pools=(KV, STATES))
    table = backend.create(replace(config.pool_entries()[1].device, conv_shapes=((4,), (4,))))
    with pytest.raises(IllegalCallError, match="the table's states are"):
        backend.create(config, device_pools={"mamba": table})


@pytest.mark.parametrize(
    ("words", "pools"),
    [
        ("first pool must be the KV", (STATES, KV)),
        ("no earlier pool", (KV, PoolSpec(name="draft_swa", indices_from_pool="swa"))),
        ("names repeat", (replace(KV, kind="dsa"), PoolSpec(name="indexer", indices_from_pool="kv"))),
        ("only one of them holds states", (KV, STATES, PoolSpec(name="draft", indices_from_pool="mamba"))),
        ("trailing_pages of mamba must be 1", (KV, replace(STATES, trailing_pages=None))),
        ("host_size 3 of swa", (KV, replace(controllers.STACKS["window"][1], size=4, host_size=3))),
    ],
)
def test_pools_that_do_not_fit_together_are_refused(words, pools):
    with pytest.raises(ValueError, match=words):
        ControllerConfig(page_size=2, pools=pools)
