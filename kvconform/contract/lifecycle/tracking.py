"""The calls with which a scheduler tracks Mamba states, so that the tree gets states at depths that it can name."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from kvconform.contract.caches.requests import Req


class Tracked(NamedTuple):
    """The states that one forward pass must save. The three members have an entry for each of them."""

    batch_indices: list[int]
    """The place of its request in the batch."""
    seqlens: list[int]
    """Its depth: it is the state after so many tokens of the request."""
    slots: Tensor
    """The state slot to which the model writes it, as int64."""


class TrackingLifecycle(Protocol):
    """What a lifecycle adds for a config with `mamba_track_interval`. SGLang has these steps on its batch record.

    Its cache then has `mamba_track_grid`, the distance between the depths that a decode tracks. A stack that lacks
    that member or these calls is unsupported for such a config. The model must have written the states before the
    next call that allocates, shares or releases.
    """

    def track_extend(self, reqs: Sequence[Req], tree_cache: Any) -> Tracked:
        """Chooses at most one depth in each request's extend. It is called once, after `alloc_for_extend`."""

    def track_decode(self, reqs: Sequence[Req], num_new_tokens: Sequence[int], tree_cache: Any) -> Tracked:
        """Chooses the last point of the grid among each request's newly committed tokens, if there is one.

        It is called once after `alloc_for_decode`, or once a verify step has committed the tokens that it accepts.
        """
