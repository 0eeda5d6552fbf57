import pytest


@pytest.mark.component("compressor.decode_plan")
def test_decode_plan(conforms, backend, case):
    conforms(backend, case)


@pytest.mark.component("compressor.prefill_plan")
def test_prefill_plan(conforms, backend, case):
    conforms(backend, case)


@pytest.mark.component("compressor.step")
def test_step(conforms, backend, case):
    conforms(backend, case)


@pytest.mark.component("compressor.windows")
def test_windows(conforms, backend, case):
    conforms(backend, case)
