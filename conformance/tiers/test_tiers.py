import pytest


@pytest.mark.component("cache.tiered")
def test_tiered(conforms, backend, case):
    conforms(backend, case)
