import pytest


@pytest.mark.component("cache.radix")
def test_radix(conforms, backend, case):
    conforms(backend, case)


@pytest.mark.component("cache.swa_radix")
def test_swa_radix(conforms, backend, case):
    conforms(backend, case)


@pytest.mark.component("cache.mamba_radix")
def test_mamba_radix(conforms, backend, case):
    conforms(backend, case)


@pytest.mark.component("cache.chunk")
def test_chunk(conforms, backend, case):
    conforms(backend, case)


@pytest.mark.component("storage.page_hash")
def test_page_hash(conforms, backend, case):
    conforms(backend, case)
