import pytest


@pytest.mark.component("pool.dsa")
def test_dsa(conforms, backend, case):
    conforms(backend, case)


@pytest.mark.component("pool.hisparse_dsa")
def test_hisparse_dsa(conforms, backend, case):
    conforms(backend, case)


@pytest.mark.component("pool.dsv4_index")
def test_dsv4_index(conforms, backend, case):
    conforms(backend, case)


@pytest.mark.component("pool.dsv4_kv")
def test_dsv4_kv(conforms, backend, case):
    conforms(backend, case)


@pytest.mark.component("pool.hisparse_c4")
def test_hisparse_c4(conforms, backend, case):
    conforms(backend, case)


@pytest.mark.component("pool.dsv4")
def test_dsv4(conforms, backend, case):
    conforms(backend, case)
