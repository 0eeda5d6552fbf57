import pytest


@pytest.mark.component("pool.req_to_token")
def test_req_to_token(conforms, backend, case):
    conforms(backend, case)
