"""What the SGLang adapter does on each device, with fakes for SGLang. No CUDA or ROCm device has run these paths."""

import importlib
import sys
from types import SimpleNamespace

import pytest
import torch
from packaging.version import Version

from kvconform.adapters.sglang import ascend_kernels, ascend_stand_ins
from kvconform.adapters.sglang import pools as kv_pools
from kvconform.adapters.sglang.pools import dsa as dsa_pools
from kvconform.adapters.sglang.pools import dsv4 as dsv4_pools
from kvconform.adapters.sglang.pools import host as host_pools
from kvconform.contract import MhaConfig
from kvconform.contract.pools.dsa import DsaConfig
from kvconform.contract.pools.dsv4 import Dsv4KvConfig
from kvconform.contract.pools.host import HostMhaConfig, HostMlaConfig
from kvconform.devices import close_simulation, open_device
from kvconform.devices.ascend_operators import UnpromisedCallError
from kvconform.engine.errors import UnsupportedError

SIZES = {"size": 8, "page_size": 2, "layer_num": 2}


def installation(device, version="0.5.19", on_rocm=False, **answers):
    """`answers` gives the result of each of SGLang's functions that the adapter asks, by name."""
    return SimpleNamespace(
        device=torch.device(device),
        version=Version(version),
        on_rocm=on_rocm,
        has=lambda name: "ascendc_io" not in name or "ascendc_io_enabled" in answers,
        find=lambda name: lambda: answers[name.rpartition(":")[2]],
    )


def pool_class(*methods, module="sglang.srt.fake", **members):
    """A class whose methods give their arguments back, and seem to be defined in `module`."""
    method = eval("lambda self, *arguments: arguments", {"__name__": module})
    return type("Pool", (), {"__init__": lambda self, *_, **__: None, **dict.fromkeys(methods, method), **members})


def host_mha(layout, head_num=2, head_dim=4, **fields):
    return HostMhaConfig(**SIZES, dtype="float16", layout=layout, head_num=head_num, head_dim=head_dim, **fields)


def host_mla(layout, kv_lora_rank=6):
    return HostMlaConfig(**SIZES, dtype="float16", layout=layout, kv_lora_rank=kv_lora_rank, qk_rope_head_dim=2)


@pytest.mark.parametrize(
    ("device", "config", "reason"),
    [
        ("cuda", host_mha("page_first", head_dim=2), None),
        ("cuda", host_mha("page_first", head_dim=3), "multiple of 8 bytes"),
        ("cuda", host_mha("page_first", v_head_dim=1), "multiple of 8 bytes"),
        ("cuda", host_mha("page_head", head_dim=2), "multiple of 8 bytes"),
        ("cuda", host_mha("page_first_direct", head_dim=3), None),
        ("cuda", host_mla("layer_first"), None),
        ("cuda", host_mla("layer_first", kv_lora_rank=5), "multiple of 8 bytes"),
        ("sim-npu", host_mha("page_first_direct", head_dim=3), None),
        ("sim-npu", host_mha("page_first_direct", v_head_dim=2), "differ in width"),
        ("sim-npu", host_mha("layer_first"), "page_first_direct only"),
        ("sim-npu", host_mla("page_first_kv_split"), None),
        ("sim-npu", host_mla("page_first_direct"), "page_first_kv_split only"),
    ],
)
def test_which_transfers_a_device_has(device, config, reason):
    found = host_pools.transfer_obstacle(installation(device if device == "cuda" else open_device(device)), config)
    assert found is None if reason is None else reason in found


def transfers(device, config, answers=None, **members):
    """The adapter's host pool, and the list of the arguments that reach SGLang's."""
    pool, calls = pool_class(host_pools.BACKUP, host_pools.LOAD, layout=config.layout, **SIZES, **members)(), []
    pool.backup_from_device_all_layer = pool.load_to_device_per_layer = lambda *arguments: calls.append(arguments)
    return host_pools.HostPool(installation(device, "1.0.1", **(answers or {})), pool, config), calls


@pytest.mark.parametrize(
    ("name", "layout", "staged", "backup", "load"),
    [
        ("sim-cuda", "page_first", False, ["cuda", "cuda", "kernel"], ["cuda", "cuda", "kernel"]),
        ("sim-cuda", "page_first", True, ["cpu", "cuda", "kernel"], ["cuda", "cuda", "kernel"]),
        ("sim-cuda", "page_first_direct", False, ["cpu", "cpu", "direct"], ["cpu", "cpu", "direct"]),
        ("sim-npu", "page_first_direct", False, ["cpu", "cpu", "kernel_ascend"], ["cpu", "cpu", "kernel_ascend"]),
    ],
)
def test_indices_lie_where_the_controller_puts_them(name, layout, staged, backup, load):
    device = open_device(name)
    pool, calls = transfers(device, host_mha(layout), can_use_write_back_jit=staged)
    slots = torch.tensor([2, 0, 3, 0], dtype=torch.int32, device=device)[::2]
    pool.backup_from_device_all_layer(None, slots, slots, "any")
    pool.load_to_device_per_layer(None, slots, slots, 1, "any")
    assert [[call[1].device.type, call[2].device.type, call[-1]] for call in calls] == [backup, load]
    assert all(each.dtype == torch.int64 and each.is_contiguous() for call in calls for each in call[1:3])


def test_ascends_transfer_kernel_reads_its_indices_on_the_device():
    device = open_device("sim-npu")
    pool, calls = transfers(device, host_mha("page_first_direct"), {"ascendc_io_enabled": True})
    pool.backup_from_device_all_layer(None, *[torch.tensor([2, 3], device=device)] * 2, "any")
    assert [each.device.type for each in calls[0][1:3]] == ["npu", "npu"]


@pytest.mark.parametrize(("slots", "reason"), [([], "no empty batch"), ([3, 4], "whole pages"), ([2], "whole pages")])
def test_a_staged_backup_takes_one_or_more_whole_pages(slots, reason):
    pool, _ = transfers("cuda", host_mha("page_first"), can_use_write_back_jit=True)
    with pytest.raises(UnsupportedError, match=reason):
        pool.backup_from_device_all_layer(None, *[torch.tensor(slots, dtype=torch.int64)] * 2, "kernel")


def test_a_host_pool_starts_with_zeros():
    cls = pool_class("free", kv_buffer=torch.ones(4), v_buffer=torch.ones(4))
    device_pool = SimpleNamespace(start_layer=0, end_layer=1)
    pool = host_pools.host_pool(installation("cuda"), cls, host_mla("layer_first"), None, device_pool)
    assert not pool.kv_buffer.any()
    assert not pool.v_buffer.any()


@pytest.mark.parametrize(
    ("fnuz", "module", "dtype", "rows", "refused"),
    [
        (True, "sglang.srt.fake", torch.float8_e4m3fn, torch.float16, True),
        (True, "sglang.srt.fake", torch.float16, torch.float8_e5m2, True),
        (True, "sglang.srt.fake", torch.float16, torch.float32, False),
        (True, "a_port", torch.float8_e4m3fn, torch.float16, False),
        (False, "sglang.srt.fake", torch.float8_e4m3fn, torch.float16, False),
    ],
)
def test_sglangs_own_fp8_writes_are_unsupported_on_gfx942(fnuz, module, dtype, rows, refused):
    pool, given = pool_class("set_kv_buffer", module=module, dtype=dtype)(), torch.empty(1, dtype=rows)
    config = MhaConfig(**SIZES, dtype="float16", head_num=1, head_dim=1)
    kv_pools.limit_mha(installation("cuda", on_rocm=True, is_fp8_fnuz=fnuz), pool, config)
    if refused:
        with pytest.raises(UnsupportedError, match="float8_e4m3fnuz"):
            pool.set_kv_buffer(given)
    else:
        assert pool.set_kv_buffer(given)[0] is given


def test_deepseek_v4_writes_are_unsupported_on_gfx942():
    sglang = installation("cuda", on_rocm=True, is_fp8_fnuz=True)
    pool = dsv4_pools.keys(sglang, pool_class("set_key_buffer_fused"), Dsv4KvConfig(**SIZES))
    with pytest.raises(UnsupportedError, match="float8_e4m3fnuz"):
        pool.set_key_buffer_fused()


@pytest.mark.parametrize(
    ("on_rocm", "preshuffle", "page_size", "reason"),
    [
        (False, False, 64, None),
        (False, False, 1, "page size 64"),
        (True, False, 1, None),
        (True, False, 64, "page size 1"),
        (True, True, 64, "shuffled tiles"),
    ],
)
def test_the_page_size_of_the_dsa_pool(on_rocm, preshuffle, page_size, reason):
    sglang = installation("cuda", on_rocm=on_rocm, is_fp8_fnuz=False, aiter_can_use_preshuffle_paged_mqa=preshuffle)
    config = DsaConfig(size=64, page_size=page_size, dtype="bfloat16", layer_num=1, kv_lora_rank=4, qk_rope_head_dim=4)
    cls = pool_class()
    if reason:
        with pytest.raises(UnsupportedError, match=reason):
            dsa_pools.dsa(sglang, cls, config)
    else:
        assert isinstance(dsa_pools.dsa(sglang, cls, config), cls)


def test_the_stand_ins_last_as_long_as_the_simulation(monkeypatch):
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    open_device("sim-npu")
    ascend_stand_ins.install()
    with pytest.raises(UnsupportedError, match=r"no stand-in for sgl_kernel_npu\.norm\.rms"):
        importlib.import_module("sgl_kernel_npu.norm").rms()
    close_simulation()
    for name in ("sgl_kernel_npu", "sgl_kernel_npu.norm"):
        del sys.modules[name]
    assert importlib.util.find_spec("sgl_kernel_npu") is None


def test_the_extend_kernel_fills_pages_and_stays_inside_the_free_list():
    device = open_device("sim-npu")
    lens = [torch.tensor(each, device=device) for each in ([1, 0], [6, 2], [4, -1])]
    free, out = torch.tensor([9, 3], device=device), torch.zeros(7, dtype=torch.int32, device=device)
    ascend_kernels.AllocExtendKernel()[(2,)](*lens, free, out, 2, 4, 8)
    assert out.tolist() == [5, 6, 7, 36, 37, 12, 13]
    with pytest.raises(UnpromisedCallError, match="past the free pages"):
        ascend_kernels.alloc_extend_indices(*lens, free[:1], 4, out, 8)


def test_the_transfer_copies_whole_pages_to_pinned_memory_only():
    rows = torch.arange(12.0, device=open_device("sim-npu")).view(2, 3, 2, 1, 1)

    def back_up(host, slots):
        ascend_kernels.transfer_kv(
            device_k=rows,
            device_v=rows,
            host_k=host,
            host_v=host,
            device_indices=torch.tensor(slots),
            host_indices=torch.tensor([2, 3]),
            page_size=2,
            direction=ascend_kernels.TransferDirection.D2H,
        )

    back_up(pinned := torch.zeros(2, 2, 2, 1, 1, pin_memory=True), [4, 5])
    assert pinned.flatten().tolist() == [0, 0, 0, 0, 4, 5, 10, 11]
    with pytest.raises(UnpromisedCallError, match="not whole pages"):
        back_up(pinned, [3, 4])
    with pytest.raises(ValueError, match="pageable host memory"):
        back_up(torch.zeros(2, 2, 2, 1, 1), [4, 5])
