"""The block-scaled pools, where their conformance cases leave a result open or take only a sample."""

import re
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from triton import compiler

from kvconform.backends import load_backend, with_kernels
from kvconform.conformance.catalog import all_cases
from kvconform.conformance.pools.scaled.sweeps import every_value, non_finite
from kvconform.contract.pools.scaled import ScaledMhaConfig, ScaledMlaConfig
from kvconform.engine.plan import plan
from kvconform.engine.runner import run
from kvconform.optimized.backend import assemble
from kvconform.optimized.kernels import cpu, portable, triton
from kvconform.reference.backend import REFERENCE
from kvconform.reference.pools.scaled.quantize import block_size, quantize
from kvconform.worker.facts import facts_of
from tests.test_kernels import TARGETS, record_launches, signature

CPU = torch.device("cpu")
CASES = {case.id: case for case in all_cases()}
DTYPES = [torch.bfloat16, torch.float16]
MHA = {"size": 128, "page_size": 4, "layer_num": 1, "head_num": 1, "head_dim": 64}


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_sweeps_have_every_16_bit_input(dtype):
    numbers = torch.cat([every_value(dtype, 16), non_finite(dtype, 16)]).view(torch.int16)
    assert len(numbers.unique()) == 1 << 16


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kv_format", ["mxfp8", "fp4_mx_block16", "fp4_e4m3_block16"])
@pytest.mark.parametrize("kernels", [cpu.KERNELS, triton.KERNELS], ids=["cpu", "triton"])
def test_the_kernels_give_the_references_bytes_for_every_input_with_nans_too(kernels, kv_format, dtype):
    rows = torch.cat([make(dtype, block_size(kv_format)) for make in (every_value, non_finite)])[:, None]
    for seen, due in zip(kernels.quantize_blocks(rows, kv_format), quantize(rows, kv_format), strict=True):
        assert torch.equal(seen, due)


@pytest.mark.parametrize("kv_format", ["fp4_mx_block16", "fp4_e4m3_block16"])
def test_every_value_byte_is_read_under_every_scale_byte(kv_format):
    config = ScaledMhaConfig(**MHA | {"size": 252, "head_dim": 512}, kv_format=kv_format)
    keys = []
    for pool in (REFERENCE.create(config), load_backend("torch", "cpu").create(config)):
        pool.k_buffer[0][:] = torch.arange(256)
        pool.k_scale_buffer[0][:] = torch.arange(256)[:, None, None]
        read = pool.get_key_buffer(0)
        keys.append(read.masked_fill(read.isnan(), torch.nan).view(torch.int16))
    assert torch.equal(*keys)


def test_a_spoiled_block_reads_as_nan_and_its_neighbours_do_not():
    pool = REFERENCE.create(ScaledMhaConfig(**MHA, kv_format="fp4_mx_block16"))
    rows = torch.ones(1, 1, 64, dtype=torch.bfloat16)
    rows[0, 0, 20] = torch.inf
    pool.set_kv_buffer(SimpleNamespace(layer_id=0), torch.tensor([5]), rows, rows)
    assert pool.get_key_buffer(0)[5, 0].nan_to_num(-1).tolist() == [1] * 16 + [-1] * 16 + [1] * 32


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"kv_format": "mxfp4"}, "kv_format must be one of mxfp8, "),
        ({"kv_format": "nvfp4", "dtype": "float32"}, "dtype must be one of bfloat16, float16, not 'float32'"),
        ({"kv_format": "mxfp8", "v_head_dim": 48}, "v_head_dim 48 is not a multiple of 32"),
        ({"kv_format": "mxfp8", "page_size": 128}, "needs heads of 128 values"),
        ({"kv_format": "nvfp4_native", "page_size": 2}, "needs a page_size that is a multiple of 4"),
        ({"kv_format": "nvfp4_native", "head_dim": 32}, "heads of a multiple of 64"),
    ],
)
def test_a_config_that_has_no_layout_is_refused(fields, message):
    with pytest.raises(ValueError, match=message):
        ScaledMhaConfig(**MHA | fields)


def test_no_block_may_lie_in_both_parts_of_an_mla_row():
    with pytest.raises(ValueError, match="kv_lora_rank 24 is not a multiple of 16"):
        ScaledMlaConfig(size=4, page_size=4, layer_num=1, kv_lora_rank=24, qk_rope_head_dim=8)


def test_a_port_with_one_format_gets_its_traffic_in_that_format():
    def doubled(rows, kv_format):
        values, scales = portable.KERNELS.quantize_blocks(rows, kv_format)
        return values, scales + 1

    port = replace(with_kernels("chip", CPU, quantize_blocks=doubled), kv_formats=["fp4_mx_block16"])
    (scenario,) = plan(CASES["pool.scaled_mha/traffic/mxfp8-page128"], 0, facts_of(port).target()).scenarios
    assert scenario.config.kv_format == "fp4_mx_block16"
    assert run(scenario, REFERENCE, port).failure.rule.id.startswith("scaled.")
    assert port.unsupported(ScaledMhaConfig(**MHA, kv_format="nvfp4")).endswith("does not support kv_format nvfp4")


def test_kernels_that_have_no_block_quantizer_use_the_portable_one():
    backend = assemble("earlier", replace(portable.KERNELS, quantize_blocks=None), CPU, "hardware")
    assert run(CASES["pool.scaled_mla/traffic/page4"].scenario(0), REFERENCE, backend).failure is None


@pytest.mark.parametrize("story", ["mxfp8-interleaves", "fp4-mx-rounds", "nvfp4-divides"])
def test_each_recipe_compiles_with_no_approximate_division_and_no_flush(story, monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    launches = record_launches(case for name, case in CASES.items() if f"scaled_mha/story/{story}" in name)
    function, args, constants = launches[0]
    source = compiler.ASTSource(function, signature(args) | dict.fromkeys(constants, "constexpr"), constants)
    code = {kind: compiler.compile(source, target=target).asm[kind] for kind, target in TARGETS.items()}
    assert function.__name__ == "quantize_blocks_kernel"
    assert all(code.values())
    assert set(re.findall(r"\b(?:div|rcp)\.\S*f32|\S*\.ftz\S*", code["ptx"])) <= {"div.rn.f32"}
