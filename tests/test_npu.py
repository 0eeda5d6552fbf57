"""The Ascend backends: how they are chosen, their layouts, and that their cases catch planted faults."""

import re
import sys
from array import array
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import msgspec
import pytest
import torch

from kvconform import backends
from kvconform.backends import load_backend
from kvconform.conformance.catalog import all_cases
from kvconform.conformance.pools import operations as pool_op
from kvconform.conformance.pools.mla_indexed import operations as op
from kvconform.conformance.pools.mla_indexed.components import INDEXED
from kvconform.conformance.pools.mla_indexed.stories import MLA_SHAPE
from kvconform.conformance.pools.stories import rows
from kvconform.contract import (
    BackendUnavailableError,
    DsaConfig,
    Dsv4KvConfig,
    HiSparseConfig,
    HostMhaConfig,
    LifecycleConfig,
    MhaConfig,
    MlaConfig,
    PagedConfig,
    TokenConfig,
    UnifiedSwaConfig,
)
from kvconform.contract.configs import DTYPE_NAMES
from kvconform.contract.pools.mla_indexed import MlaIndexedConfig
from kvconform.devices import counting
from kvconform.devices.ascend_operators import StandIns
from kvconform.engine.errors import BrokenRuleError
from kvconform.engine.runner import run
from kvconform.engine.shrink import shrink
from kvconform.fixtures import TRACES
from kvconform.optimized.ascend_backend import npu_backend
from kvconform.optimized.kernels import npu
from kvconform.optimized.pools.ascend import AscendMhaPool, AscendMlaPool
from kvconform.optimized.pools.mla_indexed import MlaIndexedPool
from kvconform.reference.backend import REFERENCE

CPU = torch.device("cpu")
CASES = {case.id: case for case in all_cases()}
MHA = {"size": 8, "page_size": 4, "dtype": "float16", "layer_num": 3, "head_num": 2, "head_dim": 5}
MHA_TRACE = TRACES / "pool.mha" / "0000.jsonl.gz"


@pytest.fixture
def no_torch_npu(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_npu", None)


def install_torch_npu(monkeypatch, available):
    module = SimpleNamespace(npu=SimpleNamespace(is_available=lambda: available))
    monkeypatch.setitem(sys.modules, "torch_npu", module)
    return module


@pytest.mark.usefixtures("no_torch_npu")
def test_a_default_run_has_both_forms_and_every_output_says_emulated(kvconform, tmp_path):
    code, output = kvconform("run", "-k", "pool.mha/story/an-item-is-one-page", "--report", "out")
    assert code == 0
    assert re.search(r"npu \(emulated, cpu\): 1 passed.*\n.* _npu_reshape_and_cache \(emulated\) 1\n", output)
    assert re.search(r"npu-fia \(emulated, cpu\): 1 passed.*\n.* npu_scatter_nd_update_ \(emulated\) 2\n", output)
    reports = [path for path in (tmp_path / "out").iterdir() if path.is_file()]
    assert {path.suffix for path in reports if "emulated" in path.read_text()} == {".json", ".xml", ".html"}
    assert re.search(r"npu +can run here: emulated, cpu", kvconform("backends")[1])
    assert "match on npu (emulated, cpu)" in kvconform("replay", MHA_TRACE, "--backend", "npu")[1]


@pytest.mark.usefixtures("no_torch_npu")
@pytest.mark.parametrize(
    ("command", "code"),
    [(["run"], 4), (["run", "--backend", "npu"], 4), (["replay", MHA_TRACE, "--backend", "npu-fia"], 2)],
)
def test_asking_for_a_missing_npu_is_an_error(kvconform, command, code):
    seen, output = kvconform(*command, "--device", "npu:0")
    assert seen == code
    assert "there is no NPU here: torch_npu does not load" in output
    assert "emulated" not in output


def test_a_torch_npu_that_fails_or_finds_no_device_is_no_npu(monkeypatch, tmp_path):
    (tmp_path / "torch_npu.py").write_text("raise RuntimeError('no libhccl.so')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "torch_npu", raising=False)
    with pytest.raises(BackendUnavailableError, match=r"no libhccl\.so"):
        load_backend("npu", "npu")
    assert load_backend("npu").mode == "emulated"
    install_torch_npu(monkeypatch, available=False)
    with pytest.raises(BackendUnavailableError, match="finds no device"):
        load_backend("npu", "npu")


def test_on_an_npu_the_operators_are_those_of_torch_npu(monkeypatch):
    """The module and the device are mocks: this checks the wiring, and nothing of Ascend."""
    module = install_torch_npu(monkeypatch, available=True)
    backend = backends._BUILT_IN["npu"](SimpleNamespace(type="npu"))
    assert backend.mode == "hardware"
    assert backend.factories["pool.mha"].keywords["operators"] is module
    assert backend.factories["pool.mla"].keywords["kernels"].store.args == (module,)
    with pytest.raises(BackendUnavailableError, match="not on cuda"):
        load_backend("npu", "sim-cuda")


def test_npu_has_every_component_and_npu_fia_its_one():
    assert load_backend("npu", "cpu").factories.keys() == load_backend("torch", "cpu").factories.keys()
    assert list(load_backend("npu-fia", "cpu").factories) == ["pool.mha"]


@pytest.mark.parametrize(("name", "shape"), [("npu", (3, 4, 2, 5)), ("npu-fia", (12, 1, 2, 5))])
def test_k_and_v_of_one_size_lie_in_one_block(name, shape):
    pool = load_backend(name, "cpu").create(MhaConfig(**MHA))
    assert [view.shape for view in pool.get_kv_buffer(1)] == [shape, shape]
    storage = pool.get_key_buffer(0).untyped_storage()
    assert storage.nbytes() == 6 * 240
    assert pool.get_contiguous_buf_infos() == ([storage.data_ptr() + 240 * at for at in range(6)], [240] * 6, [80] * 6)


def test_k_and_v_of_two_sizes_have_a_block_each():
    pool = load_backend("npu", "cpu").create(MhaConfig(**MHA, v_head_dim=1))
    assert [view.untyped_storage().nbytes() for view in pool.get_kv_buffer(2)] == [3 * 240, 3 * 48]
    assert (pool.kv_buffer, pool.v_head_dim, pool.v_buffer.shape) == (None, 1, (3, 3, 4, 2, 1))


@pytest.mark.parametrize(
    ("name", "shape", "kind"), [("npu", (3, 4, 2, 5), torch.Tensor), ("npu-fia", (12, 1, 2, 5), list)]
)
def test_the_mha_pool_has_sglangs_attributes_over_its_own_memory(name, shape, kind):
    pool = load_backend(name, "cpu").create(MhaConfig(**MHA | {"dtype": "float8_e4m3fn"}))
    assert (pool.use_fia, pool.head_num, pool.head_dim, pool.v_head_dim) == (name == "npu-fia", 2, 5, 5)
    assert (pool.kv_buffer.shape, pool.kv_buffer.dtype) == ((2, 3, 3, 4, 2, 5), torch.uint8)
    pool.set_kv_buffer(SimpleNamespace(layer_id=2), torch.tensor([6]), torch.ones(1, 2, 5), -torch.ones(1, 2, 5))
    for layers, block, byte in zip((pool.k_buffer, pool.v_buffer), pool.kv_buffer, (0x38, 0xB8), strict=True):
        assert (type(layers), len(layers), layers[2].shape, layers[2].dtype) == (kind, 3, shape, torch.uint8)
        assert layers[2].view(12, 10)[6].tolist() == block[2, 1, 2].flatten().tolist() == [byte] * 10


def test_the_mla_pools_have_sglangs_attributes_over_their_own_memory():
    backend, fields = load_backend("npu", "cpu"), MLA_SHAPE | {"dtype": "float8_e4m3fn"}
    plain, indexed = backend.create(MlaConfig(**fields)), backend.create(MlaIndexedConfig(**fields, index_head_dim=5))
    assert (plain.index_head_dim, plain.index_k_buffer, plain.get_state_buf_infos()) == (None, None, ([], [], []))
    assert (indexed.kv_lora_rank, indexed.qk_rope_head_dim, indexed.index_head_dim) == (2, 1, 5)
    indexed.set_index_k_buffer(4, torch.tensor([6]), torch.full((1, 5), 2.0))
    assert (indexed.index_k_buffer.shape, indexed.index_k_buffer[1, 1, 2].tolist()) == ((2, 3, 4, 1, 5), [[0x40] * 5])
    for pool in (plain, indexed):
        pool.set_kv_buffer(SimpleNamespace(layer_id=4), torch.tensor([6]), torch.tensor([[[1.0, 2.0, -1.0]]]), None)
        assert (pool.k_buffer.shape, pool.k_buffer[1, 1, 2].tolist()) == ((2, 3, 4, 1, 2), [[0x38, 0x40]])
        assert (pool.v_buffer.shape, pool.v_buffer[1, 1, 2].tolist()) == ((2, 3, 4, 1, 1), [[0xB8]])


def test_packed_rows_go_through_the_scatter_operator_to_a_contiguous_target():
    class Recording(StandIns):
        def npu_scatter_nd_update_(self, target, indices, updates):
            targets.append((target.is_contiguous(), target.shape[-1]))
            return super().npu_scatter_nd_update_(target, indices, updates)

    targets, slots = [], torch.tensor([0, 65, 0, 64])
    backend = npu_backend(CPU, Recording())
    keys = backend.create(Dsv4KvConfig(size=128, page_size=64, layer_num=2))
    keys.set_key_buffer_fused(1, slots, torch.ones(4, 512))
    assert targets == [(True, 64), (True, 32), (True, 1)]
    targets.clear()
    dsa = backend.create(DsaConfig(size=128, dtype="bfloat16", layer_num=2, kv_lora_rank=512, qk_rope_head_dim=64))
    dsa.set_mla_kv_buffer(SimpleNamespace(layer_id=1), slots, torch.ones(4, 1, 512), torch.ones(4, 1, 64))
    assert targets == [(True, 64), (True, 64)]
    assert dsa.get_key_buffer(1)[1:].sum(dim=(1, 2)).nonzero().flatten().tolist() == [63, 64]


@pytest.mark.parametrize(
    ("case", "layout"), [("write-through", "page_first_direct"), ("write-back", "page_first_kv_split")]
)
def test_the_tiers_run_on_a_simulated_npu_with_ascends_host_layouts(case, layout):
    scenario, backend = CASES[f"cache.tiered/traffic/{case}"].scenario(0), load_backend("npu", "sim-npu")
    config = msgspec.structs.replace(scenario.config, layout=layout)
    assert backend.create(config).host_pool.k_buffer.is_pinned()
    assert run(replace(scenario, config=config), REFERENCE, backend).failure is None


def test_a_page_of_the_host_pool_waits_for_the_last_transfer_on_an_npu():
    backend = load_backend("npu", "sim-npu")
    pool = backend.create(HostMhaConfig(**MHA, layout="page_first_direct"))
    pool.backup_from_device_all_layer(pool.device_pool, pool.alloc(4), torch.arange(4, 8, device=backend.device))
    with counting(backend.device) as counts:
        pool.get_data_page(0)
    assert [wait.what for wait in counts.waits] == ["`synchronize` of an event"]


@pytest.mark.parametrize("page_size", [1, 4])
@pytest.mark.parametrize("more", [{}, {"size_swa": 32, "sliding_window_size": 8}])
def test_a_batch_grows_with_no_wait_on_an_npu(page_size, more):
    backend = load_backend("npu", "sim-npu")
    stack = backend.create(LifecycleConfig(size=32, page_size=page_size, max_requests=2, max_context_len=16, **more))
    requests = [stack.new_request(array("q", range(length))) for length in (5, 4)]
    with counting(backend.device) as counts:
        for request in requests:
            stack.admit(request, stack.tree_cache)
        extended = stack.alloc_for_extend(requests, [5, 4], stack.tree_cache)
        decoded = stack.alloc_for_decode(requests, stack.tree_cache)
    assert (counts.waits, extended.dtype, decoded.dtype) == ([], torch.int32, torch.int32)
    assert decoded.tolist() == ([10, 11] if page_size == 1 else [9, 16])


@pytest.mark.parametrize("name", ["torch", "npu"])
def test_a_scale_in_a_host_tensor_costs_no_wait_on_an_npu(name):
    backend = load_backend(name, "sim-npu")
    pool, scale = backend.create(MhaConfig(**MHA | {"dtype": "float8_e4m3fn"})), torch.tensor([0.5])
    slots, values = torch.tensor([6], device=backend.device), torch.ones(1, 2, 5, device=backend.device)
    with counting(backend.device) as counts:
        pool.set_kv_buffer(SimpleNamespace(layer_id=0), slots, values, values, scale, scale)
    assert counts.waits == []
    assert pool.get_key_buffer(0).cpu().float().view(12, 10)[6].tolist() == [2] * 10


@pytest.mark.parametrize("name", ["npu", "npu-fia"])
def test_a_strided_float32_row_of_one_element_is_stored(name):
    config = MhaConfig(size=1, page_size=1, dtype="float32", layer_num=1, head_num=1, head_dim=1)
    pool, row = load_backend(name, "cpu").create(config), torch.tensor([[[7.0, 8.0]]])[..., ::2]
    pool.set_kv_buffer(SimpleNamespace(layer_id=0), torch.tensor([1]), row, row)
    assert pool.get_value_buffer(0).flatten().tolist() == [0, 7]


@pytest.mark.parametrize("dtype", DTYPE_NAMES)
def test_the_mla_pool_takes_parts_as_key_and_value_and_whole_rows_too(dtype):
    pool, layer = load_backend("npu", "cpu").create(MlaConfig(**MLA_SHAPE, dtype=dtype)), SimpleNamespace(layer_id=4)
    row = torch.tensor([[[1.0, 2.0, 3.0]]])
    pool.set_kv_buffer(layer, torch.tensor([4]), row[..., :2], row[..., 2:])
    pool.set_kv_buffer(layer, torch.tensor([5]), 2 * row, 2 * row[..., :2])
    latent, rope = (view[1, :2, 0].float().tolist() for view in pool.get_kv_buffer(4))
    assert (latent, rope) == ([[1, 2], [2, 4]], [[3], [6]])


def test_the_last_slot_that_fits_int32():
    backend = load_backend("npu", "cpu")
    largest = backend.create(PagedConfig(size=2**31 - 2**16, page_size=2**16))
    lengths = torch.tensor([2**16])
    assert largest.alloc_decode(lengths, lengths, torch.tensor([2**31 - 2])).tolist() == [2**31 - 1]


@pytest.mark.parametrize(
    "config",
    [
        PagedConfig(size=2**31, page_size=2**16),
        TokenConfig(size=2**31),
        HiSparseConfig(size=2**30, page_size=2**16, host_to_device_ratio=2),
        UnifiedSwaConfig(size=2**30, size_swa=2**29, page_size=2**16, full_layers=1, swa_layers=2, layer_bytes=2),
    ],
)
def test_a_pool_whose_slots_do_not_fit_int32_is_refused(config):
    with pytest.raises(ValueError, match="do not fit int32"):
        load_backend("npu", "cpu").create(config)


class TokenItems(AscendMhaPool):
    def get_contiguous_buf_infos(self):
        addresses, lens, item_lens = super().get_contiguous_buf_infos()
        return addresses, lens, [length // self.page_size for length in item_lens]


class ScalesInPlace(AscendMhaPool):
    def set_kv_buffer(self, layer, loc, cache_k, cache_v, k_scale=None, v_scale=None, layer_id_override=None):
        super().set_kv_buffer(layer, loc, cache_k.div_(k_scale), cache_v.div_(v_scale))


class BacksUpVAsK(AscendMhaPool):
    def get_cpu_copy(self, indices):
        k, v = super().get_cpu_copy(indices)
        return [k, self._v.view(*self._k.shape[:1], -1, *self._k.shape[2:])[:, indices].expand_as(v)]


class CastsBeforeItSplits(AscendMlaPool):
    def set_kv_buffer(self, layer, loc, cache_k, cache_v, layer_id_override=None):
        if cache_k.dtype != self.dtype:
            cache_k, cache_v = cache_k.to(self.dtype), cache_v.to(self.dtype)
        super().set_kv_buffer(layer, loc, cache_k, cache_v)


class GivesBytes(AscendMlaPool):
    def get_kv_buffer(self, layer_id):
        return [view.view(self.store_dtype) for view in super().get_kv_buffer(layer_id)]


class MovesNoIndex(MlaIndexedPool):
    def move_kv_cache(self, tgt_loc, src_loc):
        for block in self._blocks[:2]:
            self._kernels.move(block, tgt_loc, src_loc)


class IndexesLayerZero(MlaIndexedPool):
    def set_index_k_buffer(self, layer_id, loc, index_k):
        super().set_index_k_buffer(layer_id, loc, index_k)
        super().set_index_k_buffer(self.start_layer, loc, index_k)


class DropsLastIndexRow(MlaIndexedPool):
    def set_index_k_buffer(self, layer_id, loc, index_k):
        super().set_index_k_buffer(layer_id, loc[:-1], index_k[:-1])


class StateIsRope(MlaIndexedPool):
    def get_state_buf_infos(self):
        _, lens, item_lens = super().get_state_buf_infos()
        return [layer.data_ptr() for layer in self._rope], lens, item_lens


@pytest.mark.parametrize(
    ("faulty", "case", "rule"),
    [
        (TokenItems, "pool.mha/story/an-item-is-one-page", "pool.buffer-infos"),
        (ScalesInPlace, "pool.mha/story/k-and-v-are-one-tensor", "call.inputs-unchanged"),
        (BacksUpVAsK, "pool.mha/story/a-backup-keeps-a-wider-v", "pool.backup"),
        (CastsBeforeItSplits, "pool.mla/story/whole-rows-without-cache-v-float16", "call.completes"),
        (GivesBytes, "pool.mla/story/views-of-fp8-are-not-bytes", "pool.read"),
        (MovesNoIndex, "pool.mla_indexed/story/moves-and-backups-carry-index-k", "pool.move"),
        (IndexesLayerZero, "pool.mla_indexed/trace/0000", "pool.stray-write"),
        (DropsLastIndexRow, "pool.mla_indexed/trace/0000", "pool.index-k"),
        (StateIsRope, "pool.mla_indexed/traffic/float8_e4m3fn-page64", "pool.buffer-infos"),
    ],
)
def test_a_planted_fault_is_caught_and_shrinks(faulty, case, rule):
    is_mha = issubclass(faulty, AscendMhaPool)
    parts = {"operators": StandIns(), "fia": True} if is_mha else {"kernels": npu.kernels(StandIns())}
    factories = {case.partition("/")[0]: partial(faulty, device=CPU, **parts)}
    candidate = replace(load_backend("npu", "cpu"), factories=factories)
    failed = run(CASES[case].scenario(0), REFERENCE, candidate)
    assert failed.failure.rule.id == rule
    assert len(shrink(failed, REFERENCE, candidate, seconds=60).calls) <= 3


@pytest.mark.parametrize(
    ("claimed", "rule"),
    [
        (op.SetIndexK(3, [5], rows("float16", [1, 2, 3])), "pool.index-k"),
        (op.SetIndexK(3, [4], rows("float16", [1, 2, 4])), "pool.index-k"),
        (pool_op.MoveSlots([4], [5]), "pool.move"),
        (op.SetKv(3, [4], rows("float16", [0, 0, 0])), "pool.store"),
    ],
)
def test_the_invariants_reject_an_index_buffer_that_does_not_follow_from_the_call(claimed, rule):
    config = MlaIndexedConfig(**MLA_SHAPE, dtype="float16", index_head_dim=3)
    pool, made = REFERENCE.create(config), op.SetIndexK(3, [4], rows("float16", [1, 2, 3]))
    before = INDEXED.observe(pool, config, REFERENCE)
    pool.set_index_k_buffer(3, torch.tensor(made.loc), made.index_k.tensor())
    after = INDEXED.observe(pool, config, REFERENCE)
    INDEXED.invariants(config).check(made, None, None, before, after)
    with pytest.raises(BrokenRuleError, match=f"{rule}: .*index_k, layer 3, slot 4"):
        INDEXED.invariants(config).check(claimed, None, None, before, after)
