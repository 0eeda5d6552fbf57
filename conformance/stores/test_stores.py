import pytest


@pytest.mark.component("storage.store")
def test_store(conforms, backend, case):
    conforms(backend, case)


@pytest.mark.component("storage.files")
def test_files(conforms, backend, case):
    conforms(backend, case)
