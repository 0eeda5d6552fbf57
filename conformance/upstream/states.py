"""The known defects of SGLang in the depth of a Mamba state, and in the pool of a model with linear layers."""

from kvconform.conformance.upstream.defect import FIRST, LAST, Defect, Moment, turned_away, with_arguments


def _stripped_length(at: Moment) -> int | None:
    """The length of the key that this call cuts a Mamba request's row to, if it does that."""
    config, call = at.config, at.call
    if not (at.named("release_kv_cache") and config.strip_thinking_cache and call.reasoning and call.is_insert):
        return None
    if config.mamba_size is None or config.cache != "radix" or call.req not in at.state["requests"]:
        return None
    made = next(each.operation for each in at.earlier if each.name == call.req)
    return None if made.skip_radix_cache_insert else len(made.tokens)  # type: ignore[attr-defined]


def _strips_its_running_state(at: Moment) -> bool:
    if (length := _stripped_length(at)) is None or at.config.mamba_track_interval:
        return False
    lengths = at.state["requests"][at.call.req]
    return bool(lengths["protected"] < length < lengths["committed"])


def _strips_its_tracked_state(at: Moment) -> bool:
    if (length := _stripped_length(at)) is None or not at.config.mamba_track_interval:
        return False
    return bool((at.state["tracking"][at.call.req]["seqlen"] or 0) > length)


def _extends_from_inside_a_page(at: Moment) -> bool:
    if not (at.named("extend") and at.config.mamba_track_interval):
        return False
    rows = at.state["requests"]
    return any(rows[name]["committed"] % at.config.page_size for name in at.call.reqs if name in rows)


DEFECTS = [
    Defect(
        "running-state-under-a-stripped-key",
        "With `strip_thinking_cache`, a Mamba request's state after its whole output is stored under its prompt.",
        ("0.5.19", LAST),
        ["lifecycle"],
        ["states.depth"],
        "a request with reasoning and no tracking is released, and the tree has not got its prompt yet",
        _strips_its_running_state,
        with_arguments(reasoning=False),
    ),
    Defect(
        "tracked-state-under-a-stripped-key",
        "With `strip_thinking_cache`, a state that was tracked in the output is stored under the prompt.",
        ("0.5.19", "0.5.21"),
        ["lifecycle"],
        ["states.depth"],
        "a request with reasoning is released, and its latest tracked state lies past its prompt",
        _strips_its_tracked_state,
        with_arguments(reasoning=False),
    ),
    Defect(
        "state-tracked-inside-a-page",
        "An extend counts whole pages from its own start. If that lies inside a page, as decode context parallelism "
        "allows, the tree stores the tracked state at the page edge before it.",
        ("0.5.19", "0.5.20"),
        ["lifecycle"],
        ["states.track-extend"],
        "a request that tracks states is extended from inside a page",
        _extends_from_inside_a_page,
        turned_away,
    ),
    Defect(
        "hybrid-mla-read-does-not-wait",
        "The hybrid pool's `get_mla_kv_buffer` reads a layer without waiting for its load from the host.",
        (FIRST, "0.5.21"),
        ["pool.hybrid_linear"],
        ["linear-pool.layer-wait"],
        "MLA rows are read in parts while a transfer counter is set",
        lambda at: at.named("layer_waits_of_parts"),
    ),
    Defect(
        "empty-state-is-a-buffer",
        "A model with no temporal state has buffers of no bytes listed for a transfer.",
        (FIRST, "0.5.18"),
        ["pool.hybrid_linear"],
        ["linear-pool.state-infos"],
        "the state buffers are listed, and the temporal state has no elements",
        lambda at: at.named("get_state_buf_infos") and 0 in at.config.temporal_shape,
    ),
]
