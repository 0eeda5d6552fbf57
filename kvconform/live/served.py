"""A backend's allocator, request table and pools as subclasses of SGLang's base classes.

The contract's calls go to the backend's object, which is the attribute `served`. SGLang's base class supplies the
members that are constants, or that follow from those calls. This module needs SGLang to be imported.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from kvconform.live.hooks import find

_BaseAllocator: Any = find("mem_cache.allocator:BaseTokenToKVPoolAllocator")
_BaseTable: Any = find("mem_cache.memory_pool:ReqToTokenPool")
_BasePool: Any = find("mem_cache.memory_pool:KVCache")


def passed_on(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: getattr(self.served, name)(*args, **kwargs)


def plain_attributes(stock: Any) -> dict[str, Any]:
    """Gives the sizes, flags and names of SGLang's object, which attention backends read, and no buffer."""
    members = {name: value for each in (*type(stock).__mro__[::-1], stock) for name, value in vars(each).items()}
    plain = (bool, int, float, str, torch.dtype, type(None))
    return {name: value for name, value in members.items() if isinstance(value, plain) and not name.startswith("__")}


class Allocator(_BaseAllocator):  # type: ignore[misc]
    def __init__(self, served: Any, stock: Any) -> None:
        super().__init__(stock.size, stock.page_size, stock.dtype, stock.device, stock.get_kvcache(), stock.need_sort)
        self.served = served
        if hasattr(served, "free_lists"):
            self.free_lists = served.free_lists

    available_size, clear, debug_print = map(passed_on, ["available_size", "clear", "debug_print"])
    alloc, alloc_extend, alloc_decode = map(passed_on, ["alloc", "alloc_extend", "alloc_decode"])
    free, free_segment, free_segments = map(passed_on, ["free", "free_segment", "free_segments"])
    free_group_begin, free_group_end = map(passed_on, ["free_group_begin", "free_group_end"])


class Table(_BaseTable):  # type: ignore[misc]
    def __init__(self, served: Any, stock: Any) -> None:
        """SGLang's constructor would only add a second table."""
        self.__dict__.update({name: value for name, value in plain_attributes(stock).items() if name in vars(stock)})
        self.served, self.req_to_token, self.req_generation = served, served.req_to_token, served.req_generation

    available_size, clear, write = map(passed_on, ["available_size", "clear", "write"])
    alloc, alloc_rows, free, free_rows = map(passed_on, ["alloc", "alloc_rows", "free", "free_rows"])

    @property
    def free_slots(self) -> Sequence[int]:
        return self.served.free_slots  # type: ignore[no-any-return]


class _Pool(_BasePool):  # type: ignore[misc]
    def __init__(self, served: Any, facts: dict[str, Any]) -> None:
        sizes = [facts[name] for name in ("size", "page_size", "dtype", "layer_num", "device")]
        super().__init__(*sizes, False, facts["start_layer"], facts["end_layer"])
        self.__dict__.update(facts)
        self.served = served

    get_key_buffer, get_value_buffer = map(passed_on, ["get_key_buffer", "get_value_buffer"])
    get_kv_buffer, get_kv_size_bytes = map(passed_on, ["get_kv_buffer", "get_kv_size_bytes"])
    get_contiguous_buf_infos = passed_on("get_contiguous_buf_infos")

    def move_kv_cache(self, tgt_loc: Tensor, src_loc: Tensor) -> None:
        self.served.move_kv_cache(tgt_loc.reshape(-1), src_loc.reshape(-1))


class MhaPool(_Pool):
    def set_kv_buffer(self, layer: Any, loc: Any, cache_k: Tensor, cache_v: Tensor, *args: Any, **kwargs: Any) -> None:
        """Attention gives the slots in a record, and may give a token's heads as one flat row."""
        keys, values = (
            torch.unflatten(rows, 1, (self.head_num, -1)) if rows.dim() == 2 else rows for rows in (cache_k, cache_v)
        )
        self.served.set_kv_buffer(layer, _slots(loc), keys, values, *args, **kwargs)

    set_kv_buffer_prefix_valid = passed_on("set_kv_buffer_prefix_valid")


class MlaPool(_Pool):
    supports_external_mla_kv_write = False

    def set_kv_buffer(self, layer: Any, loc: Any, cache_k: Tensor, cache_v: Tensor, **kwargs: Any) -> None:
        self.served.set_kv_buffer(layer, _slots(loc), _one_head(cache_k), cache_v, **kwargs)

    def set_mla_kv_buffer(self, layer: Any, loc: Any, cache_k_nope: Tensor, cache_k_rope: Tensor) -> None:
        self.served.set_mla_kv_buffer(layer, _slots(loc), _one_head(cache_k_nope), _one_head(cache_k_rope))

    get_mla_kv_buffer = passed_on("get_mla_kv_buffer")


def _slots(loc: Any) -> Any:
    return getattr(loc, "loc", loc)


def _one_head(rows: Tensor) -> Tensor:
    return rows[:, None] if rows.dim() == 2 else rows
