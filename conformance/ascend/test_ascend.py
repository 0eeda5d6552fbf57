import pytest


@pytest.mark.component("pool.mla_indexed")
def test_mla_indexed(conforms, backend, case):
    conforms(backend, case)
