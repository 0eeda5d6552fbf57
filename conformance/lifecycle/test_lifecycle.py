import pytest


@pytest.mark.component("lifecycle")
def test_lifecycle(conforms, backend, case):
    conforms(backend, case)
