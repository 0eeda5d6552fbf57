"""SGLang's block-scaled pools: its mxfp8 class, its MHA pool with an fp4 recipe, and its fp4 MLA class."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor

from kvconform.adapters.sglang.installation import Installation
from kvconform.adapters.sglang.part import Part, Wrapper, accepted, not_on_ascend, takes
from kvconform.adapters.sglang.pools import arguments, declared_limits
from kvconform.contract.pools.scaled import ScaledConfig, ScaledMhaConfig, ScaledMlaConfig
from kvconform.engine.errors import UnsupportedError
from kvconform.reference.pools.scaled.quantize import quantize

_MHA, _MXFP8 = "mem_cache.memory_pool:MHATokenToKVPool", "mem_cache.memory_pool:MHATokenToKVPoolMXFP8"
_RECIPES = "layers.quantization.fp4_kv_cache_quant_method:KV_CACHE_QUANT_REGISTRY"
_FP4_MX = "layers.quantization.kvfp4_tensor:FP4MXBlock16KVQuantizeUtil"
_NVFP4 = "layers.quantization.kvfp4_tensor:NVFP4KVQuantizeUtil"
_FP4_E4M3_KERNELS = "sglang.kernels.ops.quantization.fp4_compressed_kv"
_REFUSALS = ("MXFP8 KV cache requires", "NVFP4 KV cache quantize requires")
"""SGLang's own errors for a write that it cannot make on this device, or in this layout."""


def _formats(sglang: Installation) -> list[str]:
    """Lists the formats that this SGLang has. Those of its fp4 recipes need a pool that takes a recipe."""
    takes_recipes = sglang.has(_RECIPES) and sglang.has(_MHA) and takes(sglang.find(_MHA), "quant_method")
    recipes = sglang.find(_RECIPES) if takes_recipes else {}
    formats = [name for name in ("fp4_mx_block16", "fp4_e4m3_block16", "nvfp4") if name in recipes]
    has_native = "nvfp4" in recipes and takes(recipes["nvfp4"], "native_scale_layout")
    return ["mxfp8"] * sglang.has(_MXFP8) + formats + ["nvfp4_native"] * has_native


class _Pool(Wrapper):
    """Makes SGLang's calls under `_stand_ins`, and makes those unsupported that it refuses."""

    def __init__(self, pool: Any, sglang: Installation, config: ScaledConfig) -> None:
        super().__init__(pool)
        self._sglang, self._config = sglang, config

    def __getattr__(self, name: str) -> Any:
        if name == "get_kv_scale_buf_infos" and not hasattr(self.wrapped, name):
            raise UnsupportedError(f"{type(self.wrapped).__name__} does not list its scale buffers for a transfer")
        member = getattr(self.wrapped, name)
        return partial(self._call, member) if callable(member) else member

    def _call(self, method: Callable[..., Any], *given: Any, **keywords: Any) -> Any:
        rows = [each for each in given if isinstance(each, Tensor) and each.dim() == 3 and each.itemsize == 2]
        if any(not each[0].is_contiguous() for each in rows if len(each)):
            raise UnsupportedError("SGLang's quantizers take only rows in which each token is contiguous")
        try:
            with _stand_ins(self._sglang, self._config):
                return method(*given, **keywords)
        except (NotImplementedError, AssertionError, ValueError) as error:
            if (isinstance(error, NotImplementedError) and "MXFP8" in str(error)) or str(error).startswith(_REFUSALS):
                raise UnsupportedError(f"SGLang refuses this call: {error}") from error
            raise


class _MhaPool(_Pool):
    def get_kv_scale_buffer(self, layer_id: int) -> Any:
        """Attention reads fp4 scales through `get_raw_kv_buffer`."""
        if self._config.kv_format == "mxfp8":
            return self.wrapped.get_kv_scale_buffer(layer_id)
        return self.wrapped.get_raw_kv_buffer(layer_id)[2:]

    def get_kv_size_bytes(self) -> tuple[int, ...]:
        """SGLang also counts the layer into which some attention kernels dequantize. The contract has none."""
        workspaces = (getattr(self.wrapped, f"dq_{part}_buffer", None) for part in "kv")
        sizes = zip(self.wrapped.get_kv_size_bytes(), workspaces, strict=True)
        return tuple(size - (0 if workspace is None else workspace.nbytes) for size, workspace in sizes)


class _FlatPoolOnCpu(_MhaPool):
    """The pool of mxfp8 with its scales in slot order. PyTorch cannot index e8m0fnu on a CPU, so those go as uint8."""

    def __init__(self, pool: Any, sglang: Installation, config: ScaledConfig) -> None:
        super().__init__(pool, sglang, config)
        for layers in (pool.k_scale_buffer, pool.v_scale_buffer):
            layers[:] = [layer.view(torch.uint8) for layer in layers]

    def set_kv_buffer(self, *given: Any, **keywords: Any) -> None:
        scales = (None if each is None else each.view(torch.uint8) for each in given[4:])
        self._call(self.wrapped.set_kv_buffer, *given[:4], *scales, **keywords)


class _NativePool(_MhaPool):
    """The pool of nvfp4 as a server on SM100 builds it for TRT-LLM's attention, with native scales and no others."""

    def __init__(self, pool: Any, sglang: Installation, config: ScaledConfig) -> None:
        super().__init__(pool, sglang, config)
        self.k_scale_buffer, self.v_scale_buffer = pool.native_k_scale_buffer, pool.native_v_scale_buffer

    def get_kv_scale_buffer(self, layer_id: int) -> Any:
        """That attention reads the two lists themselves."""
        return self.k_scale_buffer[layer_id - self.start_layer], self.v_scale_buffer[layer_id - self.start_layer]

    def get_kv_scale_buf_infos(self) -> Any:
        raise UnsupportedError("SGLang does not list native nvfp4 scales for a transfer")


class _MlaPool(_Pool):
    def get_mla_kv_buffer(self, layer: Any, loc: Tensor, dst_dtype: torch.dtype | None = None) -> Any:
        """SGLang's default is the packed fp4 dtype, to which nothing can be cast. A server always names another."""
        return self._call(self.wrapped.get_mla_kv_buffer, layer, loc, dst_dtype or torch.bfloat16)


@contextmanager
def _stand_ins(sglang: Installation, config: ScaledConfig) -> Iterator[None]:
    """Replaces what a quantizer gets from a GPU or a compiler, for the length of one call."""
    with ExitStack() as stack:

        def patch(owner: Any, name: str, new: Any) -> None:
            stack.enter_context(mock.patch.object(owner, name, new))

        if config.kv_format == "fp4_mx_block16" and sglang.has(_FP4_MX):
            # Compiled, this works in float32. After a few shapes `torch.compile` gives up, and it then rounds to the
            # rows' dtype at each step. So it always runs as written, on float32 rows.
            util = sglang.find(_FP4_MX)
            if written := getattr(util.batched_quantize, "_torchdynamo_orig_callable", None):
                patch(util, "batched_quantize", lambda rows: written(rows.float()))
            if inverse := getattr(util.batched_dequantize, "_torchdynamo_orig_callable", None):
                patch(util, "batched_dequantize", inverse)
        if config.kv_format.startswith("nvfp4") and sglang.device.type == "cpu":
            patch(sglang.find(_NVFP4), "quantize", partial(_or_the_references, sglang.find(_NVFP4).quantize))
        interpreter = sys.modules.get("triton.runtime.interpreter")
        if sglang.interpreted and hasattr(interpreter, "_convert_float"):
            patch(interpreter, "_convert_float", partial(_convert, vars(interpreter)["_convert_float"]))
            if config.kv_format == "fp4_e4m3_block16" and sglang.has(f"{_FP4_E4M3_KERNELS}:libdevice"):
                patch(sglang.find(_FP4_E4M3_KERNELS), "libdevice", SimpleNamespace(rint=_rint))
        yield


def _or_the_references(own: Callable[..., Any], rows: Tensor, global_scale: Any) -> Any:
    """The quantizer of nvfp4 is FlashInfer's, and SGLang refuses to call it without a GPU."""
    try:
        return own(rows, global_scale)
    except AssertionError:
        return (*quantize(rows.float() / global_scale, "nvfp4"), global_scale)


def _convert(own: Callable[..., Any], numbers: Any, source: Any, target: Any, rounding: Any) -> Any:
    """Casts as PyTorch does. The interpreter's own cast gets ties and subnormals wrong."""
    dtypes = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16, "fp8e4nv": torch.float8_e4m3fn}
    if not {str(source), str(target)} <= dtypes.keys():
        return own(numbers, source, target, rounding)
    given = torch.from_numpy(np.frombuffer(numbers.tobytes(), np.uint8).copy()).view(dtypes[str(source)])
    converted = given.to(dtypes[str(target)])
    return converted.view(torch.uint8).numpy().view(f"u{converted.itemsize}").reshape(numbers.shape)


def _rint(numbers: Any) -> Any:
    """Rounds float32 magnitudes below 2**23 to whole numbers, ties to even. The interpreter has no libdevice."""
    return numbers + 2.0**23 - 2.0**23


def _recipe(sglang: Installation, config: ScaledMhaConfig) -> Any:
    cls = sglang.find(_RECIPES)[config.kv_format.removesuffix("_native")]
    is_native = config.kv_format == "nvfp4_native"
    optional = accepted(cls, page_size=config.page_size, native_scale_layout=is_native)
    recipe = cls(num_layers=config.start_layer + config.layer_num + 1, device=sglang.device.type, **optional)
    if is_native:
        recipe.configure_attention_backends("trtllm_mha", "trtllm_mha")
    return recipe


def _fp4_dtype() -> dict[str, Any]:
    if not hasattr(torch, "float4_e2m1fn_x2"):
        raise UnsupportedError("SGLang's fp4 pools need torch.float4_e2m1fn_x2, which this PyTorch lacks")
    return {"dtype": torch.float4_e2m1fn_x2}


def mha(sglang: Installation, cls: Any, config: ScaledMhaConfig) -> Any:
    """A class from `--impl` serves mxfp8 if it derives from SGLang's class for that, and the fp4 formats if not."""
    is_mxfp8, v_head_dim = config.kv_format == "mxfp8", config.v_head_dim or config.head_dim
    if is_mxfp8 and cls is sglang.find(_MHA):
        cls = sglang.find(_MXFP8)
    if is_mxfp8 != (sglang.has(_MXFP8) and issubclass(cls, sglang.find(_MXFP8))):
        raise UnsupportedError(f"{cls.__name__} is not a pool of {config.kv_format}")
    if not is_mxfp8 and v_head_dim != config.head_dim:
        raise UnsupportedError("SGLang's fp4 recipes give V the width of K")
    own = {"dtype": torch.float8_e4m3fn} if is_mxfp8 else _fp4_dtype() | {"quant_method": _recipe(sglang, config)}
    own.update(accepted(cls, v_head_dim=v_head_dim, enable_kv_cache_copy=True, kv_cache_layout="nhd"))
    with declared_limits():
        pool = cls(config.size, head_num=config.head_num, head_dim=config.head_dim, **arguments(sglang, config) | own)
    if is_mxfp8 and config.page_size != 128 and sglang.device.type == "cpu":
        return _FlatPoolOnCpu(pool, sglang, config)
    return (_NativePool if config.kv_format == "nvfp4_native" else _MhaPool)(pool, sglang, config)


def mla(sglang: Installation, cls: Any, config: ScaledMlaConfig) -> Any:
    widths = {"kv_lora_rank": config.kv_lora_rank, "qk_rope_head_dim": config.qk_rope_head_dim}
    with declared_limits():
        return _MlaPool(cls(config.size, **widths, **arguments(sglang, config) | _fp4_dtype()), sglang, config)


def _left_out(sglang: Installation) -> list[str]:
    """Later releases store quantized mxfp8 rows with a CUDA kernel alone."""
    write = sglang.find(_MXFP8).set_kv_buffer if sglang.has(_MXFP8) else None
    needs_cuda = "_is_cuda" in getattr(getattr(write, "__code__", None), "co_names", ())
    return ["set_quantized_kv_buffer"] * (needs_cuda and (sglang.device.type != "cuda" or sglang.on_rocm))


def _caveat(sglang: Installation) -> str:
    stand_ins = ", with stand-ins for a GPU's rounding and for FlashInfer's nvfp4 quantizer" * sglang.interpreted
    return f"fp4_mx_block16 is quantized in float32 and not compiled{stand_ins}"


PARTS = {
    ScaledMhaConfig.component: Part(
        _MHA,
        mha,
        obstacle=lambda sglang: (
            not_on_ascend(sglang) or (None if _formats(sglang) else "it has no block-scaled format")
        ),
        left_out=_left_out,
        caveat=_caveat,
        declares=lambda sglang: {"kv_formats": _formats(sglang)},
    ),
    ScaledMlaConfig.component: Part(
        "mem_cache.memory_pool:MLATokenToKVPoolFP4",
        mla,
        obstacle=lambda sglang: (
            not_on_ascend(sglang)
            or (None if sglang.has(_FP4_MX) and "fp4_mx_block16" in _formats(sglang) else "it has no fp4_mx_block16")
        ),
        members=["get_kv_scale_buf_infos", "move_kv_cache"],
        caveat=lambda sglang: "fp4_mx_block16 is quantized in float32 and not compiled",
    ),
}
