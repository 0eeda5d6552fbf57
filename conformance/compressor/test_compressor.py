import pytest


@pytest.mark.folder("compressor")
def test_cases(conforms, backend, case):
    conforms(backend, case)
