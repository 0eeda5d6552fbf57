import pytest


@pytest.mark.folder("allocators")
def test_cases(conforms, backend, case):
    conforms(backend, case)
