"""The SGLang adapter, on fake modules. scripts/sglang runs it on the real ones."""

import importlib.util
import json
import logging
import os
import sys
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import pytest
import torch
from packaging.version import Version

from kvconform.adapters.sglang.part import accepted
from kvconform.adapters.sglang.releases import nearest_profile
from kvconform.backends import OPTIMIZED, load_backend
from kvconform.commands.check_release import SIGNATURES, changed_signatures
from kvconform.conformance.catalog import all_cases
from kvconform.contract import BackendUnavailableError, MhaConfig, PagedConfig
from kvconform.engine.errors import UnsupportedError
from kvconform.engine.runner import run
from kvconform.fixtures import TRACES
from kvconform.reference.allocators.paged import PagedAllocator
from kvconform.reference.backend import REFERENCE
from kvconform.reference.pools.mha import MhaPool
from kvconform.verdict.waivers import read_waivers

CASES = {case.id: case for case in all_cases()}
STORY = "allocator.paged/story/two-requests-cross-page-edges"
DEFECTS = sorted((TRACES.parent / "defects").glob("*.jsonl"))


class Stock(PagedAllocator):
    __module__ = "sglang.srt.mem_cache.allocator.paged"

    def __init__(self, size, page_size, dtype, device, kvcache, need_sort):
        super().__init__(PagedConfig(size=size, page_size=page_size, need_sort=need_sort, merge_rule="tokens"))


class Narrow(Stock):
    def extend(self, batch):
        return super().extend(batch).int()


class OffByOne(Stock):
    def decode(self, batch):
        return super().decode(batch) + 1


class OtherConstructor(Stock):
    def __init__(self, size, block_size):
        super().__init__(size, block_size, None, None, None, False)


class OtherDecode(Stock):
    def alloc_decode(self, seq_lens, last_loc):
        return super().alloc_decode(seq_lens, seq_lens, last_loc)


class NPUPagedTokenToKVPoolAllocator(Stock):
    pass


class HeadMajorPool:
    def __init__(self, size, head_num, head_dim, page_size, **rest):
        self.keys = torch.rand(size // page_size + 1, head_num, page_size, head_dim)

    def get_key_buffer(self, layer_id):
        return self.keys


def platform(out_of_tree=True, **hooks):
    def unset():
        raise NotImplementedError

    members = dict.fromkeys(["get_default_attention_backend", "get_paged_allocator_cls", "get_mha_kv_pool_cls"], unset)
    members |= {"is_out_of_tree": lambda: out_of_tree, "init_backend": lambda: None, **hooks}
    return type("Toy", (SimpleNamespace,), {})(device_type="cpu", **members)


@pytest.fixture
def install(monkeypatch):
    """Puts a small SGLang in place, and gives the backend."""
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))

    def put(version="0.5.19", current=None, load_plugins=lambda: None, patched=(), device="cpu", more=None):
        modules = {
            "": {"__version__": version},
            ".srt": {},
            ".srt.plugins": {"load_plugins": load_plugins, "HookRegistry": SimpleNamespace(_patched=set(patched))},
            ".srt.platforms": {"current_platform": current or platform(out_of_tree=False)},
            ".srt.mem_cache": {},
            ".srt.mem_cache.allocator": {"PagedTokenToKVPoolAllocator": Stock},
            ".srt.mem_cache.memory_pool": {"MHATokenToKVPool": MhaPool},
            **(more or {}),
        }
        for name, members in modules.items():
            module = importlib.util.module_from_spec(ModuleSpec(f"sglang{name}", None, origin="fake", is_package=True))
            vars(module).update(members)
            monkeypatch.setitem(sys.modules, module.__name__, module)
            if name:
                parent, _, child = module.__name__.rpartition(".")
                setattr(sys.modules[parent], child, module)
        return load_backend("sglang", device)

    return put


def failure_of(backend):
    return run(CASES[STORY].scenario(0), REFERENCE, backend).failure


def test_it_is_no_default_and_says_when_it_is_absent(monkeypatch):
    assert "sglang" not in OPTIMIZED
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: ModuleSpec(name, None, is_package=True))
    with pytest.raises(BackendUnavailableError, match="SGLang is not installed"):
        load_backend("sglang", "cpu")


def test_the_stock_class_is_named_as_such(install):
    backend = install()
    assert backend.implementations["allocator.paged"] == "sglang.srt.mem_cache.allocator.paged.Stock (stock)"
    assert backend.implementations["allocator.swa"].startswith("none: ")
    assert (backend.profile, backend.mode, list(backend.warnings)) == ("sglang-0.5.19", "interpreted", [])
    assert failure_of(backend) is None


def test_a_platform_hands_over_its_class(install):
    backend = install(current=platform(get_paged_allocator_cls=lambda: OffByOne))
    assert backend.implementations["allocator.paged"].endswith("OffByOne (from the platform Toy)")
    assert failure_of(backend).rule.id == "allocator.decode"


@pytest.mark.parametrize(
    "hook", [{"get_mha_kv_pool_cls": lambda: HeadMajorPool}, {"get_kv_pool_cls": lambda kind: HeadMajorPool}]
)
def test_a_head_major_pool_comes_through_either_hook(install, hook):
    config = MhaConfig(size=8, page_size=4, dtype="float32", layer_num=1, head_num=4, head_dim=2)
    pool = install(current=platform(**hook)).create(config)
    assert torch.equal(pool.get_key_buffer(0), pool.keys.transpose(1, 2))


def test_an_in_tree_platform_chooses_the_attention_backend_and_so_its_pool(install):
    """SGLang's MLU platform hands over its MHA pool only under its own attention backend."""
    settings = {}

    class RuntimeContext:
        def override_server_args(self, **fields):
            return SimpleNamespace(install=lambda: settings.update(fields))

    current = platform(
        out_of_tree=False,
        get_default_attention_backend=lambda: "own",
        get_kv_pool_cls=lambda kind: HeadMajorPool if settings["attention_backend"] == "own" else None,
    )
    more = {".srt.runtime_context": {"RuntimeContext": RuntimeContext, "get_context": RuntimeContext}}
    assert "HeadMajorPool" in install("1.0.1", current, more=more).implementations["pool.mha"]
    current.device_type = "another"
    assert "MhaPool" in install("1.0.1", current, more=more).implementations["pool.mha"]


def test_a_dtype_that_a_pool_declares_missing_is_unsupported(install):
    def pool(*_, **__):
        raise NotImplementedError("only float16")

    backend = install().with_class("pool.mha", pool)
    with pytest.raises(UnsupportedError, match="only float16"):
        backend.create(MhaConfig(size=8, page_size=4, dtype="float32", layer_num=1, head_num=4, head_dim=2))


def test_on_a_simulated_npu_it_starts_as_a_server_does_and_names_the_stand_ins(install):
    seen = []

    class Ascend(NPUPagedTokenToKVPoolAllocator):
        def __init__(self, size, device, **rest):
            seen.append(device)
            super().__init__(size, device=device, **rest)

    more = {
        ".srt.hardware_backend": {},
        ".srt.hardware_backend.npu": {},
        ".srt.hardware_backend.npu.utils": {"init_npu_backend": lambda: seen.append("init")},
        ".srt.hardware_backend.npu.allocator_npu": {"NPUPagedTokenToKVPoolAllocator": Ascend},
        ".srt.hardware_backend.npu.memory_pool_npu": {"NPUMHATokenToKVPool": MhaPool},
    }
    backend = install(device="sim-npu:0", more=more)
    backend.create(PagedConfig(size=8, page_size=4))
    assert seen == ["init", "npu"]  # SGLang looks the name up in tables that have no "npu:0".
    assert (backend.mode, backend.profile) == ("emulated", "sglang-0.5.19-ascend")
    assert any("stand-ins ran" in warning for warning in backend.warnings)
    assert backend.implementations["pool.dsv4"] == "none: a server does not build this class on Ascend"


def test_a_simulated_gpu_gets_one_clear_message(install):
    with pytest.raises(BackendUnavailableError, match="no stand-ins; use --device cpu or sim-npu"):
        install(device="sim-cuda")


def test_a_patched_method_is_not_called_stock(install):
    backend = install(patched=["sglang.srt.mem_cache.allocator.PagedTokenToKVPoolAllocator.free"])
    assert backend.implementations["allocator.paged"].endswith("(stock, but a plug-in patches free)")


def test_a_plug_in_that_fails_stops_the_run(install):
    with pytest.raises(BackendUnavailableError, match="Failed to apply hooks to x"):
        install(load_plugins=lambda: logging.getLogger("sglang.srt.plugins.hooks").error("Failed to apply hooks to x"))


def test_a_port_may_give_int32(install):
    assert failure_of(install().with_class("allocator.paged", Narrow)) is None


@pytest.mark.parametrize(("cls", "name"), [(OtherConstructor, "__init__"), (OtherDecode, "alloc_decode")])
def test_a_signature_that_does_not_fit_is_named(install, cls, name):
    failure = failure_of(install().with_class("allocator.paged", cls))
    assert (failure.rule.id, failure.difference.where) == ("call.signature", f"{cls.__name__}.{name}")


def test_a_misfit_is_a_warning_before_any_case_calls_it(install):
    [warning] = install().with_class("allocator.paged", OtherDecode).warnings
    assert warning.startswith("OtherDecode.alloc_decode does not have the signature of Stock.alloc_decode")


def test_the_profile_follows_the_version_and_the_class(install):
    backend = install("1.0.1")
    assert backend.profile == "sglang-1.0.1"
    assert backend.with_class("allocator.paged", NPUPagedTokenToKVPoolAllocator).profile == "sglang-1.0.1-ascend"


def test_an_unknown_version_gets_a_warning(install):
    backend = install("0.5.24+fork")
    assert backend.profile == "sglang-0.5.23"
    assert "SGLang 0.5.24+fork is unknown" in backend.warnings[0]


def test_an_older_release_gets_one_message(install):
    with pytest.raises(BackendUnavailableError, match=r"0\.5\.13 is older than 0\.5\.14"):
        install("0.5.13")


def paged_module(cls):
    return {".srt.mem_cache.allocator": {"PagedTokenToKVPoolAllocator": cls}}


def test_a_probe_finds_the_option_of_a_fork_and_warns(install):
    class Fork(Stock):
        __module__ = Stock.__module__

        def __init__(self, size, page_size, dtype, device, kvcache, need_sort):
            config = PagedConfig(size=size, page_size=page_size, need_sort=need_sort, merge_rule="exact")
            PagedAllocator.__init__(self, config)

    backend = install(more=paged_module(Fork))
    assert backend.profile == "sglang-0.5.19,merge_rule=exact"
    assert backend.warnings == ["SGLang's merge_rule is exact, where sglang-0.5.19 has tokens"]


def test_a_probe_cannot_excuse_a_bug(install):
    class Shifted(Stock):
        def extend(self, batch):
            return super().extend(batch) + 1

    backend = install(more=paged_module(Shifted))
    assert backend.profile == "sglang-0.5.19"
    assert "follows no known value of merge_rule" in backend.warnings[0]
    assert failure_of(backend).rule.id == "allocator.extend"


def test_changed_signatures_are_held_against_the_release():
    known = json.loads(SIGNATURES.read_text())
    same = {name: form for name, forms in known.items() for form, releases in forms.items() if "1.0.1" in releases}
    assert list(changed_signatures(same, "sglang-1.0.1")) == []
    del same["ReqToTokenPool.clear"]
    assert list(changed_signatures(same | {"ReqToTokenPool.free": "req, now?", "A.b": "c"}, "sglang-1.0.1")) == [
        "A.b(c) is new",
        "ReqToTokenPool.clear is gone",
        "ReqToTokenPool.free(req) is now (req, now?)",
    ]


@pytest.mark.parametrize(
    ("version", "nearest"),
    [("0.5.15.post1", "0.5.15"), ("0.5.21", "0.5.21"), ("0.6.0", "0.5.23"), ("1.0.0", "1.0.1"), ("2.3", "1.0.1")],
)
def test_the_nearest_profile(version, nearest):
    assert nearest_profile(Version(version)) == f"sglang-{nearest}"


def test_optional_keywords_follow_a_constructor_that_hands_them_on():
    class Forwarding(Stock):
        def __init__(self, *args, extra=None, **kwargs):
            super().__init__(*args, **kwargs)

    assert accepted(Forwarding, extra=1, need_sort=2, other=3) == {"extra": 1, "need_sort": 2}
    assert accepted(OtherConstructor, block_size=1, need_sort=2) == {"block_size": 1}


@pytest.mark.parametrize("version", ["0.5.19", "1.0.1", "0.5.19-ascend", "1.0.1-ascend"])
def test_the_shipped_waivers_are_narrow_and_name_what_exists(version):
    waivers = read_waivers(TRACES.parent / "waivers" / f"sglang-{version}.toml")
    assert waivers
    for waiver in waivers:
        assert waiver.problem(list(CASES)) is None
        assert waiver.case in CASES or waiver.shows, waiver
        assert not waiver.waives(STORY, "allocator.extend", "alloc_extend(")


def test_a_waiver_needs_all_that_it_shows(tmp_path):
    path = tmp_path / "waivers.toml"
    path.write_text('[[waiver]]\nrule = "call.completes"\nshows = ["free(", "IndexError"]\nreason = "known"\n')
    [waiver] = read_waivers(path)
    assert waiver.waives(STORY, "call.completes", "step 3: free([4])\nseen IndexError")
    assert not waiver.waives(STORY, "call.completes", "step 3: free([4])\nseen TypeError")
    assert not waiver.waives(STORY, "call.completes", "step 3: unfree([4])\nseen IndexError")


def test_each_defect_has_a_trace_that_the_optimized_code_passes(kvconform):
    page = (TRACES.resolve().parents[1] / "docs" / "sglang-defects.md").read_text()
    assert DEFECTS
    assert [path.name for path in DEFECTS if path.name not in page] == []
    code, output = kvconform("replay", *DEFECTS, "--backend", "torch", "--device", "cpu", "--in-process")
    assert code == 0, output
