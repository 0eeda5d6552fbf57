import pytest


@pytest.mark.component("pool.host_mha")
def test_host_mha(conforms, backend, case):
    conforms(backend, case)


@pytest.mark.component("pool.host_mla")
def test_host_mla(conforms, backend, case):
    conforms(backend, case)
