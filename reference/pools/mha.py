"""pool.mha: a K buffer and a V buffer per layer."""

from torch import Tensor

from kvconform.contract import MhaConfig
from kvconform.contract.pools import Layer, Scale
from kvconform.reference.indices import as_list, as_tensor
from kvconform.reference.pools import preconditions
from kvconform.reference.pools.base import KvPool
from kvconform.reference.pools.cast import cast


class MhaPool(KvPool):
    """The pool of multi-head attention, where a slot has a row of keys and a row of values in each layer."""

    def __init__(self, config: MhaConfig) -> None:
        super().__init__(config)
        self._k = self._add_buffers(config.head_num, config.head_dim)
        self._v = self._add_buffers(config.head_num, config.v_head_dim or config.head_dim)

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
        """Stores K and V rows in one layer, cast to the pool's dtype. Rules: pool.store, pool.cast."""
        index = self._layer_index(layer.layer_id if layer_id_override is None else layer_id_override)
        preconditions.k_and_v(cache_k, cache_v)
        self._write(
            loc,
            (self._k[index], cast(cache_k, self.dtype, k_scale)),
            (self._v[index], cast(cache_v, self.dtype, v_scale)),
        )

    def set_kv_buffer_prefix_valid(
        self,
        layer: Layer,
        loc_2d: Tensor,
        commit_lens: Tensor,
        cache_k: Tensor,
        cache_v: Tensor,
        k_scale: Scale = None,
        v_scale: Scale = None,
        layer_id_override: int | None = None,
    ) -> None:
        """Stores only the first `commit_lens[b]` rows of each request `b`. Rules: pool.store, pool.stray-write."""
        lengths = as_list(commit_lens)
        preconditions.prefix_valid(loc_2d, lengths)
        slots = []
        for row, length in zip(loc_2d, lengths, strict=True):
            slots += as_list(row[:length]) + [0] * (len(row) - length)  # The others become padding.
        self.set_kv_buffer(layer, as_tensor(slots), cache_k, cache_v, k_scale, v_scale, layer_id_override)

    def get_key_buffer(self, layer_id: int) -> Tensor:
        """Gives a view of one layer's keys. Rules: pool.read, pool.layer-wait."""
        return self._k[self._wait_for_layer(layer_id)]

    def get_value_buffer(self, layer_id: int) -> Tensor:
        """Gives a view of one layer's values. Rules: pool.read, pool.layer-wait."""
        return self._v[self._wait_for_layer(layer_id)]

    def get_kv_size_bytes(self) -> tuple[int, int]:
        """Counts the bytes of all keys, and those of all values. Rules: pool.sizes."""
        return sum(k.nbytes for k in self._k), sum(v.nbytes for v in self._v)


CLASSES = {"pool.mha": MhaPool}
