"""pool.scaled_mha and pool.scaled_mla: a buffer of value bytes and a buffer of scale bytes for each kind of row."""

from typing import NamedTuple

import torch
from torch import Tensor

from kvconform.contract.pools import BufferInfos, Layer, Scale
from kvconform.contract.pools.scaled import KvFormat, ScaledConfig, ScaledMhaConfig, ScaledMlaConfig
from kvconform.reference.indices import as_list
from kvconform.reference.pools import preconditions as of_any_pool
from kvconform.reference.pools.base import KvPool
from kvconform.reference.pools.cast import cast
from kvconform.reference.pools.scaled import preconditions
from kvconform.reference.pools.scaled.buffer import Buffer, Order
from kvconform.reference.pools.scaled.quantize import block_size, dequantize, quantize
from kvconform.reference.pools.slots import buffer_infos


class Part(NamedTuple):
    """The keys, the values or the latent rows of one layer. Each head has `dim` numbers."""

    dim: int
    values: Buffer
    scales: Buffer


class ScaledPool(KvPool):
    """A pool that quantizes what it stores, and keeps each block's scale with the block's slot."""

    def __init__(self, config: ScaledConfig) -> None:
        super().__init__(config)
        self._format: KvFormat = config.kv_format
        self._parts: list[Part] = []

    def _add_parts(self, heads: int, dim: int, order_of_scales: Order) -> list[Part]:
        """Adds a part of zeros for each layer, and gives the new parts."""
        shape = self._num_slots, self.page_size, heads
        value_bytes, scale_bytes = dim if self._format == "mxfp8" else dim // 2, dim // block_size(self._format)
        parts = [
            Part(dim, Buffer(*shape, value_bytes), Buffer(*shape, scale_bytes, order_of_scales))
            for _ in range(self.layer_num)
        ]
        self._parts += parts
        return parts

    def get_cpu_copy(self, indices: Tensor) -> list[Tensor]:
        """Copies these slots out of every buffer. A move does that too. Rules: scaled.backup, scaled.move."""
        of_any_pool.sources(indices, self._num_slots)
        return [buffer.read(as_list(indices)) for buffer in self._all_buffers()]

    def load_cpu_copy(self, kv_cache_cpu: list[Tensor], indices: Tensor) -> None:
        """Writes row `i` of a snapshot to slot `indices[i]` of every buffer. Rules: scaled.backup, scaled.move."""
        of_any_pool.targets(indices, self._num_slots)
        buffers = self._all_buffers()
        preconditions.load_cpu_copy(kv_cache_cpu, [[len(indices), each.heads, each.width] for each in buffers])
        for buffer, rows in zip(buffers, kv_cache_cpu, strict=True):
            buffer.write(as_list(indices), rows)

    def get_contiguous_buf_infos(self) -> BufferInfos:
        """Describes the buffers of value bytes. Rules: scaled.buffer-infos."""
        return buffer_infos([part.values.memory for part in self._parts], self.page_size)

    def get_kv_scale_buf_infos(self) -> BufferInfos:
        """Describes the buffers of scale bytes. Rules: scaled.buffer-infos."""
        return buffer_infos([part.scales.memory for part in self._parts], self.page_size)

    def _all_buffers(self) -> list[Buffer]:
        return [buffer for part in self._parts for buffer in (part.values, part.scales)]

    def _quantized(self, part: Part, loc: Tensor, rows: Tensor, scale: Scale = None) -> tuple[Tensor, Tensor]:
        """Gives the value bytes and the scale bytes of a write. Rules: scaled.as-given, scaled.nvfp4."""
        shape = [len(as_list(loc)), part.values.heads]
        if self._format == "mxfp8" and scale is not None:
            preconditions.tensor("quantized rows", rows, torch.float8_e4m3fn, [*shape, part.dim])
            preconditions.tensor("their scales", scale, torch.float8_e8m0fnu, [*shape, part.scales.width])
            return rows.view(torch.uint8), torch.as_tensor(scale).view(torch.uint8)
        preconditions.tensor("rows", rows, self.dtype, [*shape, part.dim])
        if self._format.startswith("nvfp4") and scale is not None:
            divisor = torch.tensor(float(scale), dtype=torch.float64).float()
            of_any_pool.scale(float(scale), float(divisor))
            rows = rows.float() / divisor
        return quantize(rows, self._format)

    def _store(self, part: Part, loc: Tensor, values: Tensor, scales: Tensor) -> None:
        of_any_pool.targets(loc, self._num_slots)
        part.values.write(as_list(loc), values)
        part.scales.write(as_list(loc), scales)

    def _for_attention(self, part: Part) -> Tensor:
        """Gives a part in the form that attention takes. Rules: scaled.read."""
        if self._format == "mxfp8":
            return part.values.memory.view(torch.float8_e4m3fn)
        if self._format.startswith("nvfp4"):
            return part.values.memory
        return dequantize(part.values.memory, part.scales.memory, self._format)


def _num_bytes(parts: list[Part]) -> int:
    return sum(part.values.memory.nbytes + part.scales.memory.nbytes for part in parts)


class ScaledMhaPool(ScaledPool):
    """The block-scaled pool of multi-head attention, with a part for K and a part for V in each layer."""

    def __init__(self, config: ScaledMhaConfig) -> None:
        super().__init__(config)
        orders: tuple[Order, Order] = ("slots", "slots")
        if config.kv_format == "mxfp8" and config.page_size == 128:
            orders = ("interleaved", "interleaved")
        if config.kv_format == "nvfp4_native":
            orders = ("heads", "swizzled")
        self._k = self._add_parts(config.head_num, config.head_dim, orders[0])
        self._v = self._add_parts(config.head_num, config.v_head_dim or config.head_dim, orders[1])
        self.k_buffer = [part.values.memory for part in self._k]
        self.v_buffer = [part.values.memory for part in self._v]
        self.k_scale_buffer = [part.scales.memory for part in self._k]
        self.v_scale_buffer = [part.scales.memory for part in self._v]

    def set_kv_buffer(
        self,
        layer: Layer,
        loc: Tensor,
        cache_k: Tensor,
        cache_v: Tensor,
        k_scale: Scale = None,
        v_scale: Scale = None,
        layer_id_override: int | None = None,
    ) -> None:
        """Stores K and V rows in one layer, once both have been found legal. Rules: scaled.layout."""
        index = self._layer_index(layer.layer_id if layer_id_override is None else layer_id_override)
        of_any_pool.k_and_v(cache_k, cache_v)
        k = self._quantized(self._k[index], loc, cache_k, k_scale)
        v = self._quantized(self._v[index], loc, cache_v, v_scale)
        self._store(self._k[index], loc, *k)
        self._store(self._v[index], loc, *v)

    def get_key_buffer(self, layer_id: int) -> Tensor:
        """Gives one layer's keys. Rules: scaled.read, pool.layer-wait."""
        return self._for_attention(self._k[self._wait_for_layer(layer_id)])

    def get_value_buffer(self, layer_id: int) -> Tensor:
        """Gives one layer's values. Rules: scaled.read, pool.layer-wait."""
        return self._for_attention(self._v[self._wait_for_layer(layer_id)])

    def get_kv_scale_buffer(self, layer_id: int) -> tuple[Tensor, Tensor]:
        """Gives views of one layer's K scales and V scales. Rules: scaled.read."""
        index = self._layer_index(layer_id)
        return self.k_scale_buffer[index], self.v_scale_buffer[index]

    def get_kv_size_bytes(self) -> tuple[int, int]:
        """Counts the bytes of all keys and those of all values, each with their scales. Rules: scaled.sizes."""
        return _num_bytes(self._k), _num_bytes(self._v)


class ScaledMlaPool(ScaledPool):
    """The block-scaled pool of latent attention. A slot's key is its whole row, and its value is the latent part."""

    def __init__(self, config: ScaledMlaConfig) -> None:
        super().__init__(config)
        self._widths = [config.kv_lora_rank, config.qk_rope_head_dim]
        self._kv = self._add_parts(1, sum(self._widths), "slots")
        self.kv_buffer = [part.values.memory for part in self._kv]
        self.kv_scale_buffer = [part.scales.memory for part in self._kv]

    def set_kv_buffer(
        self, layer: Layer, loc: Tensor, cache_k: Tensor, cache_v: Tensor | None, layer_id_override: int | None = None
    ) -> None:
        """Stores `cache_k` as whole rows, and ignores `cache_v`. Rules: scaled.fp4-mx."""
        part = self._kv[self._layer_index(layer.layer_id if layer_id_override is None else layer_id_override)]
        self._store(part, loc, *self._quantized(part, loc, cache_k))

    def set_mla_kv_buffer(self, layer: Layer, loc: Tensor, cache_k_nope: Tensor, cache_k_rope: Tensor) -> None:
        """Stores rows from their two parts. No block lies in both. Rules: scaled.fp4-mx."""
        preconditions.tensor("the latent part", cache_k_nope, self.dtype, [loc.numel(), 1, self._widths[0]])
        preconditions.tensor("the rope part", cache_k_rope, self.dtype, [loc.numel(), 1, self._widths[1]])
        self.set_kv_buffer(layer, loc, torch.cat([cache_k_nope, cache_k_rope], dim=-1), None)

    def get_mla_kv_buffer(
        self, layer: Layer, loc: Tensor, dst_dtype: torch.dtype | None = None
    ) -> tuple[Tensor, Tensor]:
        """Gives both parts of these rows, cast to `dst_dtype` if it is given. Rules: scaled.read, pool.layer-wait."""
        part = self._kv[self._wait_for_layer(layer.layer_id)]
        of_any_pool.sources(loc, self._num_slots)
        rows = dequantize(part.values.read(as_list(loc)), part.scales.read(as_list(loc)), self._format)
        latent, rope = torch.split(cast(rows, dst_dtype or torch.bfloat16), self._widths, dim=-1)
        return latent, rope

    def get_key_buffer(self, layer_id: int) -> Tensor:
        """Gives one layer's whole rows. Rules: scaled.read, pool.layer-wait."""
        return self._for_attention(self._kv[self._wait_for_layer(layer_id)])

    def get_value_buffer(self, layer_id: int) -> Tensor:
        """Gives one layer's latent parts. Rules: scaled.read, pool.layer-wait."""
        return self.get_key_buffer(layer_id)[..., : self._widths[0]]

    def get_kv_size_bytes(self) -> int:
        """Counts the bytes of all rows, with their scales. Rules: scaled.sizes."""
        return _num_bytes(self._kv)


CLASSES = {"pool.scaled_mha": ScaledMhaPool, "pool.scaled_mla": ScaledMlaPool}
