"""The known defects of SGLang's request lifecycle and tiers."""

from typing import Any

import msgspec

from kvconform.conformance.upstream.defect import LAST, Defect, Moment, with_arguments


def _request(at: Moment) -> Any:
    """The call that made this call's request."""
    return next((call.operation for call in at.earlier if call.name == at.call.req), None)


def _lengths(at: Moment) -> Any:
    return at.state["requests"].get(at.call.req)


def _strips_into_its_match(at: Moment) -> bool:
    if not (at.named("release_kv_cache") and at.config.strip_thinking_cache and at.call.reasoning and _lengths(at)):
        return False
    return bool(_lengths(at)["protected"] > max(len(_request(at).tokens) - at.config.is_eagle, 0))


def _misses_its_own_match(at: Moment) -> bool:
    """The key ends at a page edge. Too few units before that keep their window slots if the window fits no page."""
    config = at.config
    if not (at.named("cache_unfinished_req") and config.size_swa and config.cache == "radix" and _lengths(at)):
        return False
    page, window = config.page_size, config.sliding_window_size
    units = _lengths(at)["committed"] - config.is_eagle
    kept_from = (units - 1 - max(window, page)) // page * page
    return bool(kept_from > max(units // page * page - window, 0))


DEFECTS = [
    Defect(
        "window-does-not-fit-the-page",
        "If the window does not fit the page size, a running request keeps too few live tokens and misses its own "
        "match. The request and the tree then both own the slots.",
        ("0.5.19", "0.5.22"),
        ["lifecycle"],
        ["lifecycle.share", "call.completes"],
        "a running request shares its row, and its slide leaves less than a window before the last page edge",
        _misses_its_own_match,
    ),
    Defect(
        "stripped-reasoning",
        "With `strip_thinking_cache`, the release of a resumed request frees slots that the tree owns, or asserts.",
        ("0.5.19", LAST),
        ["lifecycle"],
        ["lifecycle.release", "call.completes"],
        "a request with reasoning is released, and the tree owns more of its row than the prompt",
        _strips_into_its_match,
        with_arguments(reasoning=False),
    ),
    Defect(
        "chunks-that-skip-the-tree",
        "With `skip_radix_cache_insert`, a chunked request's prefix does not advance, and its first chunk leaks.",
        ("0.5.19", "0.5.21"),
        ["lifecycle"],
        ["lifecycle.grow"],
        "a request that skips the tree ends a chunk",
        lambda at: at.named("cache_unfinished_req") and _request(at) and _request(at).skip_radix_cache_insert,
        with_arguments(sets_prefix=True),
        shows_later=True,
    ),
    Defect(
        "failed-extend",
        "An extend that finds no room keeps its request rows.",
        ("0.5.19", LAST),
        ["lifecycle"],
        ["lifecycle.grow"],
        "an extend of a request that has no row yet is refused",
        lambda at: at.named("extend") and any(name not in at.state["requests"] for name in at.call.reqs),
        with_arguments(gives_back=True),
    ),
    Defect(
        "storage-ignores-namespaces",
        "Pages are stored without their namespace, so those of one `extra_key` are prefetched for another.",
        ("0.5.19", "0.5.19"),
        ["cache.tiered"],
        ["tiers.stored-pages"],
        "a cache that is to keep namespaces apart has a store",
        lambda at: at.config.storage and at.config.separate_namespaces,
        config_instead=lambda config: msgspec.structs.replace(config, separate_namespaces=False),
    ),
]
