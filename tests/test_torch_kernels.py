"""The paths of the backend torch that a conformance run on the CPU leaves out."""

from dataclasses import replace

import pytest
import torch

from kvconform.backends import load_backend
from kvconform.conformance.catalog import all_cases
from kvconform.engine.runner import run
from kvconform.optimized.backend import assemble
from kvconform.optimized.kernels import portable
from kvconform.optimized.kernels.cpu import rows
from kvconform.optimized.kernels.portable import fp8
from kvconform.reference.backend import REFERENCE
from kvconform.reference.pools.cast import cast

FP8 = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]


def assert_smoke_passes(backend, *prefixes):
    cases = [case for case in all_cases() if case.level == "smoke" and case.id.startswith(prefixes)]
    failures = {case.id: run(case.scenario(0), REFERENCE, backend).failure for case in cases}
    assert len(failures) > 20
    assert {case: failure for case, failure in failures.items() if failure} == {}


def test_the_kernels_of_other_devices():
    backend = assemble("portable", portable.KERNELS, torch.device("cpu"), "emulated")
    declared = replace(backend, dtypes=REFERENCE.dtypes, padding_slots=REFERENCE.padding_slots)
    assert_smoke_passes(declared, "allocator.", "pool.", "compressor.")


def test_rows_that_pass_through_the_cache_in_pieces(monkeypatch):
    monkeypatch.setattr(rows, "_CHUNK_BYTES", 128)
    assert_smoke_passes(load_backend("torch", "cpu"), "pool.mha", "pool.mla/", "pool.host", "pool.ds")


@pytest.mark.parametrize("dtype", FP8)
def test_every_fp8_value_widens_with_no_fp8_cast(dtype):
    values = torch.arange(256).to(torch.uint8).view(dtype)
    assert torch.equal(fp8.widen(values).view(torch.int32), cast(values, torch.float32).view(torch.int32))


@pytest.mark.parametrize("dtype", FP8)
def test_float32_narrows_to_fp8_with_no_fp8_cast(dtype):
    """Each tie lies at a multiple of 2**16 in the bits, so these are all ties and their neighbours on both sides."""
    bits = (torch.arange(-(2**15), 2**15)[:, None] << 16) + torch.tensor([0, 1, 0x8000, 0xFFFF])
    wide = bits.int().view(torch.float32)
    assert torch.equal(fp8.narrow(wide, dtype).view(torch.uint8), cast(wide, dtype).view(torch.uint8))
