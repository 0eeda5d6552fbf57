import pytest


@pytest.mark.folder("caches")
def test_cases(conforms, backend, case):
    conforms(backend, case)
