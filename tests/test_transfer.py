"""What the transfer's cases cannot show: that a wrong address is never followed, and how older ports fare."""

from dataclasses import replace

import pytest

from kvconform.backends import load_backend
from kvconform.conformance.catalog import all_cases
from kvconform.conformance.lifecycle.transfer.components import TRANSFER
from kvconform.conformance.lifecycle.transfer.servers import Progress
from kvconform.contract import IllegalCallError
from kvconform.contract.lifecycle.transfer import TransferConfig, TransferReq
from kvconform.devices import counting
from kvconform.engine.errors import BrokenRuleError, UnsupportedError
from kvconform.engine.runner import run
from kvconform.faults.fault import gives, kind
from kvconform.reference.backend import REFERENCE

SIZES = {"size": 32, "page_size": 4, "max_requests": 2, "max_context_len": 32}
WINDOW = {"size_swa": 32, "sliding_window_size": 4}
BACKENDS = ["reference", "torch", "triton", "npu"]


def story(name):
    return next(case for case in all_cases() if case.id == f"lifecycle.transfer/story/{name}").scenario(0)


@pytest.mark.parametrize("name", BACKENDS)
def test_a_unified_row_translates_to_its_physical_page(name):
    config = TransferConfig(**SIZES, **WINDOW, kv="unified").allocator()
    allocator = load_backend(name, "cpu").create(config)
    first, second = allocator.alloc(4), allocator.alloc(4)
    allocator.free(first)
    assert second.tolist() == [8, 9, 10, 11]
    assert allocator.translate_kv_indices_for_transfer(second).tolist() == [44, 45, 46, 47]
    assert allocator.translate_swa_indices_for_transfer(second).tolist() == [8, 9, 10, 11]
    with pytest.raises(IllegalCallError, match="lazy_compaction"):
        allocator.set_disagg_move_gate(lambda: False)


def _last_block(change):
    return {"transfer_blocks": gives(lambda blocks: [*blocks[:-1], change(*blocks[-1])])}


WILD = {
    "a null target": _last_block(lambda source, _, size: (source, 0, size)),
    "a target in the prefill end": _last_block(lambda source, _, size: (source, source, size)),
    "a source in the decode end": _last_block(lambda _, target, size: (target, target, size)),
    "one byte past the end": _last_block(lambda source, target, size: (source, target + 1, size)),
    "a negative length": _last_block(lambda source, target, size: (source, target, -size)),
    "a buffer that is too long": {
        "get_contiguous_buf_infos": gives(lambda infos: (infos[0], [size + 1 for size in infos[1]], infos[2]))
    },
}


@pytest.mark.parametrize("device", ["cpu", "sim-cuda"])
@pytest.mark.parametrize("hooks", WILD.values(), ids=WILD)
def test_a_wrong_address_fails_before_any_byte_is_written(hooks, device):
    backend = kind("wild", "lifecycle.transfer", "", **hooks)(load_backend("torch", device).device)
    servers = TRANSFER.build(backend, TransferConfig(**SIZES))
    servers.new_request("a", Progress(0, 32, 0))
    servers.pre_alloc("a", None, 0), servers.name_destination("a"), servers.prefill("a", 32), servers.send("a")
    with pytest.raises(BrokenRuleError, match=r"transfer\.in-bounds"):
        servers.copy("a")
    assert not servers.memory["decode"].load().any()


@pytest.mark.parametrize("name", ["torch", "triton"])
@pytest.mark.parametrize("fields", [{"page_size": 1}, {}, {"kv": "swa", **WINDOW}, {"kv": "unified", **WINDOW}])
def test_allocating_ahead_never_waits_and_naming_waits_once(name, fields):
    backend = load_backend(name, "sim-cuda")
    end, first, second = backend.create(TransferConfig(**SIZES | fields)), TransferReq([0] * 9), TransferReq([0] * 13)
    with counting(backend.device) as allocating:
        assert len(end.pre_alloc(second, end.pre_alloc(first)[:4])) == 9
    with counting(backend.device) as naming:
        end.destination_pages(second)
    assert (len(allocating.waits), len(naming.waits)) == (0, 1)


class Older:
    """An allocator that was written before there were transfers."""

    def __init__(self, config, **parts):
        self._wrapped = REFERENCE.create(config, **parts)

    def __getattr__(self, name):
        if name.endswith(("for_transfer", "buf_infos", "move_gate")):
            raise AttributeError(name)
        return getattr(self._wrapped, name)


def test_an_older_port_passes_or_is_unsupported():
    port = load_backend("torch", "cpu").with_class("allocator.swa", Older).with_class("allocator.unified_swa", Older)
    assert run(story("only-the-last-window-travels"), REFERENCE, port).failure is None
    with pytest.raises(UnsupportedError, match="the unified allocator has no"):
        run(story("virtual-slots-are-not-places"), REFERENCE, port)
    without_infos = replace(port, left_out=[("pool.mha", "get_contiguous_buf_infos")])
    with pytest.raises(UnsupportedError, match=r"leaves out get_contiguous_buf_infos of pool\.mha"):
        run(story("only-the-last-window-travels"), REFERENCE, without_infos)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"kv": "swa", "size_swa": 32}, "need sliding_window_size"),
        ({"size_swa": 32}, "need size_swa, and no other kind takes it"),
        ({"kv": "mamba"}, "kv must be one of"),
        ({"lazy_compaction": True}, "needs kv unified"),
        ({"pre_alloc_size": -1}, "pre_alloc_size must be at least 0"),
    ],
)
def test_a_wrong_config_names_its_cause(fields, cause):
    with pytest.raises(ValueError, match=cause):
        TransferConfig(**SIZES | fields)
