"""The simulated devices, on calls whose outcome on a real one is known."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from kvconform.contract import BackendUnavailableError
from kvconform.devices import close_simulation, counting, default_device, device_label, open_device
from kvconform.devices.simulated import vendor_kernel


@pytest.fixture(params=["sim-cuda", "sim-npu"])
def device(request):
    return open_device(request.param)


def numbers(device="cpu"):
    return torch.arange(1, 4, device=device)


REFUSED = {
    "sum": lambda x: x + numbers(),
    "cat": lambda x: torch.cat([x, numbers()]),
    "stack of scalars": lambda x: torch.stack([x[0], numbers()[0]]),
    "where": lambda x: torch.where(numbers() > 1, x, 0),
    "equal": lambda x: torch.equal(x, numbers()),
    "out": lambda x: torch.add(x, x, out=numbers()),
    "into a host scalar": lambda x: torch.tensor(0).add_(x[0]),
    "device indices of a host tensor": lambda x: numbers()[x - 1],
    "index_select": lambda x: x.index_select(0, numbers() - 1),
    "host values": lambda x: x.__setitem__(x - 1, numbers()),
    "from numpy": lambda x: x * torch.from_numpy(np.arange(3)),
    "pinned operand": lambda x: x + numbers().pin_memory(),
    "a view": lambda x: x.view(torch.int32)[::2] + numbers(),
    "numpy": lambda x: x.numpy(),
    "asarray": lambda x: np.asarray(x),
    "pin": lambda x: x.pin_memory(),
    "second device": lambda x: x.to(f"{x.device.type}:1"),
    "kernel": lambda x: vendor_kernel(torch.add)(x, other=numbers()),
}


@pytest.mark.parametrize("call", REFUSED.values(), ids=REFUSED)
def test_it_refuses_what_a_device_refuses(device, call):
    with pytest.raises((RuntimeError, TypeError, ValueError), match=r"same device|numpy|pinned|ordinal|pageable"):
        call(numbers(device))


ON_DEVICE = {
    "host scalar": lambda x: x * torch.tensor(1),
    "host indices": lambda x: x[numbers() - 1],
    "list of indices": lambda x: x[[0, 1, 2]],
    "tensor": lambda x: torch.tensor([1, 2, 3], device=x.device),
    "as_tensor": lambda x: torch.as_tensor(np.arange(1, 4), device=x.device.type),
    "as_tensor of a device tensor": lambda x: torch.as_tensor(x, dtype=torch.int32),
    "new_tensor": lambda x: x.new_tensor([1, 2, 3]),
    "like": lambda x: torch.ones_like(numbers(), device=x.device).cumsum(0),
    "to a tensor": lambda x: numbers().int().to(x),
    "type_as": lambda x: numbers().type_as(x),
    "by index": lambda x: numbers().to(0),
    "method": lambda x: getattr(numbers(), x.device.type)(),
    "copy_": lambda x: x.new_zeros(3).copy_(numbers()),
    "composite": lambda x: torch.nn.functional.pad(x, (1, 0))[1:].repeat_interleave(2)[::2],
    "several results": lambda x: x.flip(0).sort().values,
    "kernel": lambda x: vendor_kernel(torch.maximum)(x, numbers().pin_memory()),
    "thread": lambda x: ThreadPoolExecutor(1).submit(lambda: numbers(x.device).minimum(x)).result(),
}


@pytest.mark.parametrize("call", ON_DEVICE.values(), ids=ON_DEVICE)
def test_results_lie_on_the_device(device, call):
    result = call(numbers(device))
    assert (result.device, result.is_cpu, result.tolist()) == (torch.device(device.type, 0), False, [1, 2, 3])
    assert result.is_cuda == (device.type == "cuda")


def test_a_copy_shares_no_memory_and_a_default_device_is_followed(device):
    host = numbers()
    there = host.to(device)
    back = there.cpu()
    there.zero_()
    assert (host.tolist(), back.numpy().tolist(), there.to(device) is there) == ([1, 2, 3], [1, 2, 3], True)
    assert torch.zeros_like(there, device="cpu").is_cpu
    with device:
        assert not torch.zeros(1).is_cpu
    assert repr(there) == f"tensor([0, 0, 0], device='{device.type}:0')"


def test_pinned_memory_is_tracked(device):
    pinned = torch.zeros(4, pin_memory=True)
    found = [pinned, pinned[1:], torch.tensor([1], pin_memory=True), numbers(device).to("cpu", non_blocking=True)]
    assert all(each.is_pinned() and each.is_cpu for each in found)
    assert not any(each.is_pinned() for each in (pinned.clone(), pinned + 1, numbers(device).cpu()))


WAITS = {
    "item": lambda x: x[0].item(),
    "tolist": lambda x: (x + 1).tolist(),
    "bool": lambda x: bool(x.any()),
    "to": lambda x: x.to("cpu"),
    "mask": lambda x: x[x > 1],
    "slice": lambda x: x[: x.max()],
    "unique": lambda x: torch.unique(x // 2),
    "where": lambda x: torch.where(x > 1),
    "arange": lambda x: torch.arange(x.sum()),
    "repeat_interleave": lambda x: torch.repeat_interleave(x, x),
    "list of scalars": lambda x: torch.tensor([x[0], x[1]]),
    "blocking upload": lambda x: torch.tensor([1], device=x.device),
    "host indices": lambda x: x[[0, 1]],
    "number by indices": lambda x: x.__setitem__(x - 1, 0),
    "download with gaps": lambda x: torch.zeros(6, pin_memory=True)[::2].copy_(x, non_blocking=True),
    "download to pageable memory": lambda x: numbers().copy_(x, non_blocking=True),
}
NO_WAITS = {
    "shape": lambda x: (len(x), x.shape, x.stride(0)),
    "indices": lambda x: x[x - 1].cumsum(0),
    "where": lambda x: torch.where(x > 1, x, 0),
    "repeat_interleave": lambda x: torch.repeat_interleave(x, x, output_size=6),
    "number by mask": lambda x: x.__setitem__(x > 1, 0),
    "number by slice": lambda x: x.__setitem__(slice(1, None), 0),
    "shortcut": lambda x: x.is_cpu and x.tolist(),
    "pinned upload": lambda x: numbers().pin_memory().to(x.device, non_blocking=True),
}


@pytest.mark.parametrize(
    ("call", "count"), [*((call, 1) for call in WAITS.values()), *((call, 0) for call in NO_WAITS.values())]
)
def test_a_wait_is_counted_on_the_device_and_never_on_the_host(call, count):
    device = open_device("sim-cuda")
    with counting(device) as counts:
        call(numbers())
        assert counts.waits == counts.launches == counts.uploads == []
        call(numbers(device))
    assert [wait.module for wait in counts.waits] == [__name__] * count


def test_an_unpinned_upload_waits_on_an_npu_only(device):
    with counting(device) as counts:
        numbers().to(device, non_blocking=True)[1:].add(1).view(2, 1)
    assert [len(counts.waits), len(counts.uploads)] == [device.type == "npu", 1]
    assert [launch.what for launch in counts.launches] == ["add"]


def test_streams_and_events(device):
    module = torch.get_device_module(device)
    side = module.Stream(device)
    with counting(device) as counts:
        with module.stream(side):
            assert module.current_stream() is side
            side.wait_event(event := module.default_stream().record_event())
        assert (module.current_stream() is side, counts.waits) == (False, [])
        for waiter in (event, side, module, torch.accelerator):
            waiter.synchronize()
    assert len(counts.waits) == 4


def test_only_the_npu_lacks_a_cast_to_fp8():
    assert numbers(open_device("sim-cuda")).to(torch.float8_e4m3fn).float().tolist() == [1, 2, 3]
    on_host = numbers().to(torch.float8_e4m3fn)  # torch_npu casts a transfer on the host.
    assert on_host.to(open_device("sim-npu"), torch.float32).tolist() == [1, 2, 3]
    with pytest.raises(RuntimeError, match=r"sim-npu refuses `_to_copy`"):
        numbers(open_device("sim-npu")).float().to(torch.float8_e4m3fn)


def test_a_simulation_is_the_default_device_until_it_is_closed():
    before, start = default_device(), threading.Thread.start
    for name in ("sim-npu", " SIM-CUDA", "sim-npu:0"):
        open_device(name)
        assert device_label(default_device()) == name.strip().lower().removesuffix(":0")
    close_simulation()
    assert (default_device(), threading.Thread.start, hasattr(torch.Tensor, "is_npu")) == (before, start, False)


@pytest.mark.parametrize(
    ("name", "cause"), [("sim-xpu", "are sim-cuda and sim-npu"), ("sim-cuda:1", "invalid device ordinal")]
)
def test_a_bad_name_is_refused(name, cause):
    with pytest.raises(BackendUnavailableError, match=cause):
        open_device(name)
