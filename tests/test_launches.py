"""The row kernels as a GPU gets them: Triton specializes and compiles them for the pools' own arguments."""

import re
from types import SimpleNamespace

import pytest
import torch

from kvconform.benchmarks.absent_gpu import META, absent_gpu
from kvconform.benchmarks.host_time import STORES
from kvconform.contract import MhaConfig, MlaConfig
from kvconform.contract.pools.dsa import DsaConfig
from kvconform.contract.pools.host import HostMhaConfig, HostMlaConfig
from kvconform.optimized.kernels.triton import jit, layer_store

POOL = {"size": 1 << 20, "page_size": 64, "layer_num": 32}
LLAMA, ONE_HEAD = {"head_num": 8, "head_dim": 128}, {"head_num": 1, "head_dim": 128}
DEEPSEEK = {"kv_lora_rank": 512, "qk_rope_head_dim": 64}
BF16, FP8 = "bfloat16", "float8_e4m3fn"
LAYER = SimpleNamespace(layer_id=3)


@pytest.fixture(scope="module", autouse=True)
def _own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.mktemp("triton")))
        yield


@pytest.fixture
def gpu():
    launches = []
    with absent_gpu(launches) as backend:
        yield SimpleNamespace(create=backend.create, backend=backend, launches=launches)


def slots(count, dtype=torch.int64):
    """A slice of an index tensor need not be aligned."""
    return torch.empty(count + 1, dtype=dtype, device=META)[1:]


def rows(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device=META)


def access_bytes(launch):
    """The sizes of the kernel's loads from global memory, and those of its stores."""
    sizes = {"ld": set(), "st": set()}
    for kind, lanes, bits in re.findall(r"\b(ld|st)\.global\S*?(?:\.v(\d))?\.[bsuf](\d+)\s", launch.kernel.asm["ptx"]):
        sizes[kind].add(int(lanes or 1) * int(bits) // 8)
    return sizes["ld"], sizes["st"]


def assert_wide(launches, count):
    """Only a slot, which has 8 bytes here, is loaded by itself."""
    assert [access_bytes(launch) for launch in launches] == [({8, 16}, {16})] * count


@pytest.mark.parametrize(("dtype", "heads"), [(BF16, 8), (BF16, 1), (FP8, 8)])
def test_an_mha_store_from_a_fused_projection_is_16_bytes_wide(gpu, dtype, heads):
    pool = gpu.create(MhaConfig(**POOL, dtype=dtype, head_num=heads, head_dim=128))
    _, k, v = rows(37, 6 * heads, 128).split([4 * heads, heads, heads], dim=1)
    pool.set_kv_buffer(LAYER, slots(37), k, v, 0.5, 0.25)
    assert_wide(gpu.launches, 1)
    inexact = set(re.findall(r"\b(?:div|rcp)\.\S*f32|\S*\.ftz\S*", gpu.launches[0].kernel.asm["ptx"]))
    assert inexact == ({"div.rn.f32"} if dtype == FP8 else set())


@pytest.mark.parametrize("dtype", [BF16, FP8])
def test_mla_stores_and_gathers_are_16_bytes_wide(gpu, dtype):
    pool = gpu.create(MlaConfig(**POOL, dtype=dtype, **DEEPSEEK))
    pool.set_mla_kv_buffer(LAYER, slots(37), *rows(37, 1, 576).split([512, 64], dim=-1))
    pool.get_mla_kv_buffer(LAYER, slots(37), torch.bfloat16)
    assert_wide(gpu.launches, 3)


@pytest.mark.parametrize(
    ("config", "count", "launches"),
    [
        (MhaConfig(**POOL, dtype=BF16, **LLAMA), 256, 1),
        (MhaConfig(**POOL, dtype=FP8, **ONE_HEAD), 1, 1),
        (MlaConfig(**POOL, dtype=BF16, **DEEPSEEK), 17, 1),
        (MhaConfig(**POOL, dtype=BF16, **LLAMA), 257, 4),  # A gather and a store of all layers, for K and for V.
    ],
)
def test_moves_are_16_bytes_wide(gpu, config, count, launches):
    gpu.create(config).move_kv_cache(slots(count), slots(count))
    assert_wide(gpu.launches, launches)


def test_all_threads_of_a_move_have_read_before_any_writes(gpu):
    """The interpreter runs an instance as one thread, so no case could miss this barrier."""
    gpu.create(DsaConfig(**POOL, dtype=BF16, **DEEPSEEK)).move_kv_cache(slots(256), slots(256))
    (launch,) = gpu.launches
    steps = re.findall(r"\b(tt\.load|tt\.store)\b.*x!tt\.ptr<i8>|(\w+\.barrier)\b", launch.kernel.asm["ttir"])
    assert [access or "barrier" for access, _ in steps] == ["tt.load", "barrier", "tt.store"] * 3


@pytest.mark.parametrize(
    ("config", "fields", "layout", "launches"),
    [
        (HostMhaConfig, LLAMA, "layer_first", 4),
        (HostMhaConfig, LLAMA, "page_first", 4),
        (HostMhaConfig, LLAMA, "page_head", 4),
        (HostMlaConfig, DEEPSEEK, "page_first_direct", 2),
    ],
)
def test_transfers_are_16_bytes_wide(gpu, monkeypatch, config, fields, layout, launches):
    """The host's memory is not pinned here, and there is no stream to wait for."""
    zeros = torch.zeros
    monkeypatch.setattr(torch, "zeros", lambda *shape, pin_memory=False, **options: zeros(*shape, **options))
    host = gpu.create(config(size=128, page_size=64, layer_num=4, dtype=BF16, layout=layout, **fields))
    monkeypatch.setattr(host, "_note_transfer", lambda: None)
    host.backup_from_device_all_layer(host.device_pool, slots(64), slots(64))
    host.load_to_device_per_layer(host.device_pool, slots(64), slots(64), 1)
    assert_wide(gpu.launches, launches)


def test_rows_that_are_not_aligned_get_narrow_loads(gpu):
    pool = gpu.create(MhaConfig(**POOL, dtype=BF16, **ONE_HEAD))
    aligned, shifted = rows(5, 1, 128), rows(5 * 128 + 1)[1:].view(5, 1, 128)
    for k in (aligned, shifted):
        pool.set_kv_buffer(LAYER, slots(5), k, k)
    assert [access_bytes(launch)[0] for launch in gpu.launches] == [{8, 16}, {8, 2}]


def plainly(launch):
    """All that the launcher takes from a tensor is its address."""
    places = [(each.untyped_storage(), each.data_ptr()) if torch.is_tensor(each) else each for each in launch.arguments]
    return launch.kernel, launch.grid, places


def test_a_kept_kernel_is_launched_just_as_triton_would_launch_it(gpu, monkeypatch):
    """Each call differs from the first in one thing. It is made twice, and then once more with nothing kept."""
    pool = gpu.create(MhaConfig(size=64, page_size=1, layer_num=4, dtype=BF16, head_num=2, head_dim=16))
    plain, half = rows(3, 2, 16), rows(3, 2, 16, dtype=torch.float16)
    shifted, gaps = rows(97)[1:].view(3, 2, 16), rows(3, 2, 17)[..., :16]
    on_device = rows(2, dtype=torch.float32)
    calls = [
        (slots(3), plain, plain),
        (slots(1), plain[:1], plain[:1]),
        (slots(160), rows(160, 2, 16), rows(160, 2, 16)),
        (slots(6)[::2], plain, plain),
        (slots(3, torch.int32), plain, plain),
        *((slots(3), *pair) for other in (shifted, gaps) for pair in ((other, plain), (plain, other))),
        *((slots(3), half, half, *scales) for scales in [(), (0.5, None), (2.0, None), (None, 0.5)]),
        *((slots(3), half, half, None, scale) for scale in (torch.tensor(3.0), *on_device)),
    ]
    searches, launch = [], jit.Function.launch
    monkeypatch.setattr(jit.Function, "launch", lambda *given, **named: searches.append(1) or launch(*given, **named))
    for call in calls:
        pool.set_kv_buffer(LAYER, *call)
        searches.clear()
        pool.set_kv_buffer(LAYER, *call)
        assert not searches
        with monkeypatch.context() as patch:
            patch.delattr(pool, "_stores")
            pool.set_kv_buffer(LAYER, *call)
        first, second, due = map(plainly, gpu.launches[-3:])
        assert searches
        assert first == second == due


def test_a_kept_kernel_is_not_launched_from_another_device(gpu, monkeypatch):
    call, devices = STORES["an MHA store"](gpu.backend), [-1]
    monkeypatch.setattr(jit.driver.active, "get_current_device", lambda: devices[-1])
    call()
    devices.append(1)
    monkeypatch.setattr(jit.Function, "launch", lambda *given, **named: devices.append("through Triton"))
    call()
    assert (len(gpu.launches), devices[-1]) == (1, "through Triton")


def test_a_layer_keeps_only_so_many_forms(gpu):
    """Rows that lie head by head have other strides for each number of tokens."""
    store = layer_store.LayerStore(rows(1, 64, 2, 16))
    for count in range(2, 100):
        by_head = rows(2, count, 16).transpose(0, 1)
        store(slots(count), by_head, by_head, None, None)
    assert len(store._forms) <= 32
    assert len({launch.kernel for launch in gpu.launches}) == 1
