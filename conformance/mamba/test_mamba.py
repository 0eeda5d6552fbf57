import pytest


@pytest.mark.component("allocator.mamba")
def test_mamba(conforms, backend, case):
    conforms(backend, case)


@pytest.mark.component("pool.hybrid_req_to_token")
def test_hybrid_req_to_token(conforms, backend, case):
    conforms(backend, case)
