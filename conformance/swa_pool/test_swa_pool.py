import pytest


@pytest.mark.component("pool.swa")
def test_swa_pool(conforms, backend, case):
    conforms(backend, case)
