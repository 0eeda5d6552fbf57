import pytest


@pytest.mark.folder("tiers")
def test_cases(conforms, backend, case):
    conforms(backend, case)
