"""The paths of the backend torch that a conformance run on the CPU leaves out."""

import torch

from kvconform.backends import load_backend
from kvconform.conformance.catalog import all_cases
from kvconform.engine.runner import run
from kvconform.optimized.backend import assemble
from kvconform.optimized.kernels import portable
from kvconform.optimized.kernels.cpu import rows
from kvconform.reference.backend import REFERENCE


def assert_smoke_passes(backend, *prefixes):
    cases = [case for case in all_cases() if case.level == "smoke" and case.id.startswith(prefixes)]
    failures = {case.id: run(case.scenario(0), REFERENCE, backend).failure for case in cases}
    assert len(failures) > 20
    assert {case: failure for case, failure in failures.items() if failure} == {}


def test_the_kernels_of_other_devices():
    assert_smoke_passes(
        assemble("portable", portable.KERNELS, torch.device("cpu"), "emulated"), "allocator.", "pool.", "compressor."
    )


def test_rows_that_pass_through_the_cache_in_pieces(monkeypatch):
    monkeypatch.setattr(rows, "_CHUNK_BYTES", 128)
    assert_smoke_passes(load_backend("torch", "cpu"), "pool.mha", "pool.mla/", "pool.host", "pool.ds")
