import pytest


@pytest.mark.component("allocator.hisparse")
def test_hisparse(conforms, backend, case):
    conforms(backend, case)


@pytest.mark.component("allocator.hisparse_dsv4")
def test_hisparse_dsv4(conforms, backend, case):
    conforms(backend, case)
