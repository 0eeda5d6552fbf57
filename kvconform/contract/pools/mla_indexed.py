"""The MLA pool as Ascend has it: latent, rope and index-K buffers, all in the pool's dtype."""

from typing import Protocol

from torch import Tensor

from kvconform.contract.configs import MlaConfig
from kvconform.contract.pools import MlaPool


class MlaIndexedConfig(MlaConfig, frozen=True, kw_only=True):
    component = "pool.mla_indexed"
    index_head_dim: int

    def __post_init__(self) -> None:
        super().__post_init__()
        self._at_least(1, "index_head_dim")


class MlaIndexedPool(MlaPool, Protocol):
    """Here the key is the latent part and the value is the rope part. With `cache_v=None`, `cache_k` holds both.

    Getters give `[pages, page_size, 1, width]`. Moves and CPU copies carry all three buffers. Buffer infos list
    every latent layer, then every rope layer, then every index layer.
    """

    def set_index_k_buffer(self, layer_id: int, loc: Tensor, index_k: Tensor) -> None:
        """Stores `[tokens, 1, index_head_dim]` or `[tokens, index_head_dim]`, cast to the pool's dtype."""

    def get_index_k_buffer(self, layer_id: int) -> Tensor: ...

    def get_state_buf_infos(self) -> tuple[list[int], list[int], list[int]]:
        """The buffer infos of the index layers alone."""
