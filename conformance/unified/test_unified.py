import pytest


@pytest.mark.component("allocator.unified_swa")
def test_unified_swa(conforms, backend, case):
    conforms(backend, case)
