"""The MLA pool as Ascend has it: latent, rope and index-K buffers, all in the pool's dtype."""

from typing import Protocol

from torch import Tensor

from kvconform.contract.configs import MlaConfig
from kvconform.contract.pools import MlaPool


class MlaIndexedConfig(MlaConfig, frozen=True, kw_only=True):
    """The config of an MLA pool that also has an index-K row of `index_head_dim` values for each token."""

    component = "pool.mla_indexed"
    index_head_dim: int

    def __post_init__(self) -> None:
        super().__post_init__()
        self._at_least(1, "index_head_dim")


class MlaIndexedPool(MlaPool, Protocol):
    """An MLA pool whose key is the latent part and whose value is the rope part.

    With `cache_v=None`, a write's `cache_k` holds both. Getters give `[pages, page_size, 1, width]`. Moves and CPU
    copies carry all three buffers. Buffer infos list every latent layer, then every rope layer, then every index layer.
    """

    def set_index_k_buffer(self, layer_id: int, loc: Tensor, index_k: Tensor) -> None:
        """Stores `[tokens, 1, index_head_dim]` or `[tokens, index_head_dim]`, cast to the pool's dtype."""

    def get_index_k_buffer(self, layer_id: int) -> Tensor:
        """Gives a view of one layer's index-K rows."""

    def get_state_buf_infos(self) -> tuple[list[int], list[int], list[int]]:
        """Describes the index layers alone."""
