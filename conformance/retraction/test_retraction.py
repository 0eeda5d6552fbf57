import pytest


@pytest.mark.component("lifecycle.host_pool")
def test_host_lifecycle(conforms, backend, case):
    conforms(backend, case)


@pytest.mark.component("cache.swa_host")
def test_swa_host(conforms, backend, case):
    conforms(backend, case)
