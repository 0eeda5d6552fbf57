"""The values of `stop_rule` and `timeout_rule`: how the ranks of each release decide that a prefetch is over."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kvconform.reference.tiers.prefetch import Prefetch, Prefetching

# SGLang 0.5.19


class AnyRank:
    """The ranks agree on each read, and one rank's timeout stops them all. Rules: tiers.prefetch-end."""

    def after_read(self, cache: Prefetching, prefetch: Prefetch, length_read: int) -> None:
        prefetch.completed = cache.agree("completed", length_read)

    def after_last_read(self, cache: Prefetching, prefetch: Prefetch) -> None:
        cache.commit(prefetch)

    def decide_to_stop(self, cache: Prefetching, prefetch: Prefetch, timed_out: bool) -> bool:
        policy = cache.config.prefetch_policy
        return policy == "best_effort" or (policy == "timeout" and not cache.agree("may_wait", not timed_out))

    def before_abort(self, prefetch: Prefetch) -> None:
        """Does nothing, as the ranks agree on the completed length already."""


def scaled_timeout(prefetch: Prefetch) -> float:
    """Allows 1 second, and 0.25 more for each 1,024 tokens found so far. Rules: tiers.prefetch-end."""
    found_here = prefetch.lookup.result() if prefetch.lookup.done() else 0
    return 1 + 0.25 * (found_here if prefetch.found is None else prefetch.found) / 1024


# SGLang 0.5.0rc1


class AllRanks:
    """Each rank reads at its own pace, and a prefetch goes on until all would stop. Rules: tiers.prefetch-end."""

    def after_read(self, cache: Prefetching, prefetch: Prefetch, length_read: int) -> None:
        prefetch.completed = length_read

    def after_last_read(self, cache: Prefetching, prefetch: Prefetch) -> None:
        """Does nothing, as only `check_prefetch_progress` commits."""

    def decide_to_stop(self, cache: Prefetching, prefetch: Prefetch, timed_out: bool) -> bool:
        """Says whether all ranks would stop. If so, they also keep the least completed length."""
        policy = cache.config.prefetch_policy
        if not cache.agree("may_stop", policy == "best_effort" or prefetch.jobs_over or timed_out):
            return False
        # Ranks that all waited for every page have the same length, unless one of them lost a page.
        if not (policy == "wait_complete" and cache.agree("read_all", prefetch.completed == prefetch.found)):
            prefetch.completed = cache.agree("completed", prefetch.completed)
        return True

    def before_abort(self, prefetch: Prefetch) -> None:
        """Drops the completed length. The ranks have not agreed on it, and their queues must stay alike."""
        prefetch.completed = 0


def flat_timeout(prefetch: Prefetch) -> float:
    """Allows 3 seconds, whatever the length. Rules: tiers.prefetch-end."""
    return 3


STOP_RULES: dict[str, AnyRank | AllRanks] = {"any_rank": AnyRank(), "all_ranks": AllRanks()}
TIMEOUT_RULES = {"scaled": scaled_timeout, "flat": flat_timeout}
