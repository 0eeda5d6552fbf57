import pytest


@pytest.mark.component("pool.mha")
def test_mha(conforms, backend, case):
    conforms(backend, case)


@pytest.mark.component("pool.mla")
def test_mla(conforms, backend, case):
    conforms(backend, case)
