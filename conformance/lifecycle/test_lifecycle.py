import pytest


@pytest.mark.folder("lifecycle")
def test_cases(conforms, backend, case):
    conforms(backend, case)
