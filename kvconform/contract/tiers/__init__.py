"""The hierarchical cache, and the parts through which it meets threads, time and the other ranks."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol, TypeVar, get_args

from torch import Tensor

from kvconform.contract.caches import PrefixCache
from kvconform.contract.lifecycle import HostRetraction
from kvconform.contract.pools.host import HostPool
from kvconform.contract.tiers.group import HostPoolGroup

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

Lane = Literal["writes", "loads", "hits", "reads", "backups"]
"""A kind of background work, named after the queue that reports it."""
LANES: tuple[Lane, ...] = get_args(Lane)

GROUP_TIMEOUT = 60.0
"""The seconds that a rank waits in a collective. Gloo's own limit is half an hour."""


class RankError(RuntimeError):
    """The ranks did not make the same collective call. The cache cannot be used any more."""


class Job(Protocol[T_co]):
    """A piece of background work that has been submitted."""

    def done(self) -> bool: ...

    def result(self) -> T_co:
        """Waits until the work has run and its bytes have landed."""


class Background(Protocol):
    """What runs a cache's background work: threads in a server, and a script in a scenario."""

    def submit(self, lane: Lane, work: Callable[[], T]) -> Job[T]:
        """Starts a job. A lane runs its jobs in order. Lanes are independent, and a job never waits for another.

        One job is a node's copy to the host, one layer of a load, a lookup, a read of up to 128 pages, or a node's
        backup to storage.
        """


class Ranks(Protocol):
    """The tensor-parallel group. Only the thread that calls the cache uses it."""

    rank: int
    size: int

    def minimum(self, values: Mapping[str, int]) -> dict[str, int]:
        """Gives the least of each value over the ranks, in one collective.

        Every rank must give the same names in the same order, or it raises RankError.
        """


class InitLoadBackParams(NamedTuple):
    """The arguments of `init_load_back`, both from the result of a match."""

    best_match_node: Any
    host_hit_length: int = 0


class TieredNodeInfo(NamedTuple):
    """A copy of what one node holds. It has slots on one tier or on both."""

    start: int
    slots: list[int] | None
    locks: int
    host_slots: list[int] | None
    host_locks: int
    stored: bool
    """Whether the node is marked as stored. Only the `store_rule` "later_hit" marks nodes."""


class TieredCache(PrefixCache, HostRetraction, Protocol):
    """A tree whose nodes may also live in a host pool, over an optional store. Only one thread may call it.

    Its factory also takes these, all optional: `store=` (a PageStore) together with `model=` (a name for the
    weights); `group=` (a torch.distributed group for CPU tensors) with `group_timeout=`, or `ranks=` (Ranks);
    `background=`; and `clock=` (a function that gives seconds). All ranks must make the same calls.
    """

    host_pool: HostPool
    """The host pool. Its `device_pool` has the KV of the tree's slots, and getters that wait for a layer's load."""
    prefetch_tokens_occupied: int

    def reset(self) -> None:
        """Waits for background work, then forgets the tree and the queues, and clears the host pool."""

    def init_load_back(self, params: InitLoadBackParams) -> tuple[Tensor, Any]:
        """Starts to load the host part of a match. Gives its slots (none if refused) and the deepest device node."""

    def evict_host(self, num_tokens: int) -> int:
        """Frees at least so many host slots, as far as locks allow, and gives their number."""

    def check_hicache_events(self) -> None:
        """Handles the background work that has finished on every rank."""

    def prefetch_from_storage(
        self,
        req_id: str,
        last_host_node: Any,
        new_input_tokens: Sequence[int],
        *,
        extra_key: str | None = None,
        cache_salt: str | None = None,
    ) -> bool:
        """Starts to fetch the tokens after a match from the store, and says whether a prefetch started."""

    def check_prefetch_progress(self, req_id: str) -> bool:
        """Stops the prefetch if the policy says so, and says whether it has ended."""

    def pop_prefetch_loaded_tokens(self, req_id: str) -> int:
        """Counts the tokens that an ended prefetch added to the tree. A second call gives 0."""

    def release_aborted_request(self, rid: str) -> None:
        """Ends the request's prefetch, if it has one, and adds nothing to the tree."""

    def queue_lengths(self) -> dict[str, int]:
        """Counts, for each queue, the leading entries whose work has finished on this rank."""

    def wait_for_transfers(self) -> None:
        """Returns once all background work has finished. The tree learns of it only in the next poll."""

    def describe_tiers(self) -> list[TieredNodeInfo]:
        """Describes every node but the root, in any order. `describe_nodes` gives only those on the device."""


class SidecarTieredCache(TieredCache, Protocol):
    """A tiered cache in which every copy and every stored page covers the sidecars too.

    The getters of each device pool wait for their layer's load. A stored page counts only if every pool has it.
    """

    host_pool_group: HostPoolGroup
