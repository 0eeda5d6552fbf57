import pytest


@pytest.mark.component("allocator.token")
def test_token(conforms, backend, case):
    conforms(backend, case)


@pytest.mark.component("allocator.paged")
def test_paged(conforms, backend, case):
    conforms(backend, case)


@pytest.mark.component("allocator.swa")
def test_swa(conforms, backend, case):
    conforms(backend, case)
