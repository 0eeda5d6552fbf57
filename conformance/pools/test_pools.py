import pytest


@pytest.mark.folder("pools")
def test_cases(conforms, backend, case):
    conforms(backend, case)
