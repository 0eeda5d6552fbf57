"""Short stories with literal numbers, and the illegal calls. They bind the reference too."""

from collections.abc import Iterator
from typing import Any

from kvconform.conformance.kit import Examples, step
from kvconform.conformance.lifecycle.transfer import operations as op
from kvconform.conformance.lifecycle.transfer.components import TRANSFER
from kvconform.engine.component import Operation
from kvconform.engine.scenario import Call, Case

EXAMPLES = Examples(TRANSFER, {"size": 32, "page_size": 4, "max_requests": 3, "max_context_len": 24}, fill=0)
"""A slot takes 32 bytes of the MHA pool, so a page takes 128."""
_WINDOW: dict[str, Any] = {"kv": "swa", "size_swa": 32, "sliding_window_size": 3}
_UNIFIED: dict[str, Any] = {"kv": "unified", "size_swa": 32, "sliding_window_size": 4}
"""The buffer has full pages 1 to 11, of 64 bytes. Window pages take 32 bytes, and start at page 2."""


def _new(name: str, prompt_len: int, output_len: int = 0) -> Call:
    return step(op.NewRequest(prompt_len, ord(name), output_len), name=name)


def _pages(pages: list[int], state_pages: list[int] | None = None) -> dict[str, Any]:
    return {"pages": pages, "state_pages": state_pages}


def _copied(name: str, runs: int, num_bytes: int) -> Call:
    return step(op.Copy(name), {"runs": runs, "bytes": num_bytes})


def stories() -> Iterator[Case]:
    yield from _plain_stories()
    yield from _window_stories()
    yield from _unified_stories()


def _plain_stories() -> Iterator[Case]:
    yield EXAMPLES.story(
        "a-prompt-arrives-in-other-pages",
        *(step(op.Occupy("decode", 8), 11), step(op.Idle("decode"), 0), _new("a", 10)),
        step(op.PreAlloc("a"), list(range(12, 22)), decode_available=[12]),
        step(op.Destination("a"), _pages([3, 4, 5])),
        step(op.Prefill("a", 6), list(range(4, 10))),
        step(op.Send("a"), _pages([1]), start_send_idx={"a": 4}),
        step(op.Prefill("a", 10), list(range(10, 14))),
        step(op.Send("a"), _pages([2, 3]), start_send_idx={"a": 10}),
        _copied("a", 2, 384),
        step(op.Release("prefill", "a"), prefill_available=[32]),
    )
    yield EXAMPLES.story(
        "a-run-is-contiguous-on-both-sides",
        step(
            op.Join([1, 2, 3, 7, 8, 7], [4, 5, 9, 10, 11, 12]),
            [[[1, 2], [3], [7, 8], [7]], [[4, 5], [9], [10, 11], [12]]],
        ),
        step(op.Join([3, 2], [6, 5]), [[[3], [2]], [[6], [5]]]),
        step(op.Join([], []), [[], []]),
        step(
            op.Blocks([1, 2, 5], [7, 8, 9], [1000, 2000], [5000, 6000], [10, 4]),
            [[1010, 5070, 20], [1050, 5090, 10], [2004, 6028, 8], [2020, 6036, 4]],
        ),
    )
    standard: dict[str, Any] = {"level": "standard"}
    yield EXAMPLES.story(
        "addresses-pass-32-bits",
        step(
            op.Blocks([70_000, 70_001], [2**24 + 1, 2**24 + 2], [2**47 + 1], [2**56 + 1], [2**30]),
            [[2**47 + 1 + 70_000 * 2**30, 2**56 + 2**54 + 2**30 + 1, 2**31]],
        ),
        **standard,
    )
    yield EXAMPLES.story(
        "a-partly-filled-page-waits",
        *(_new("a", 8), step(op.PreAlloc("a")), step(op.Destination("a"), _pages([1, 2]))),
        *(step(op.Prefill("a", 3)), step(op.Send("a"), None, start_send_idx={"a": 0})),
        *(step(op.Prefill("a", 7)), step(op.Send("a"), _pages([1])), step(op.Send("a"), None), _copied("a", 1, 160)),
        step(op.Prefill("a", 9), [11, 12]),  # The slot of the sampled token opens a page that does not travel.
        *(step(op.Send("a"), _pages([2]), start_send_idx={"a": 8}), _copied("a", 1, 160)),
        v_head_dim=3,
        **standard,
    )
    yield EXAMPLES.story(
        "a-shared-prefix-does-not-travel",
        *(_new("a", 9), _new("b", 11), _new("c", 8), step(op.PreAlloc("a"), list(range(4, 13)))),
        step(op.PreAlloc("b", "a", 8), [16, 17, 18]),
        step(op.Destination("b"), _pages([4])),
        *(step(op.Prefill("b", 5)), step(op.Send("b"), None, start_send_idx={"a": 0, "b": 8, "c": 0})),
        *(step(op.Prefill("b", 11)), step(op.Send("b"), _pages([3])), _copied("b", 1, 96)),
        *(step(op.PreAlloc("c", "b", 8), []), step(op.Destination("c"), _pages([]))),
        *(step(op.Prefill("c", 8)), step(op.Send("c"), _pages([])), _copied("c", 0, 0)),
        kv="mla",
        **standard,
    )
    yield EXAMPLES.story(
        "waiting-requests-have-extra-rows",
        *(_new("a", 2, output_len=3), _new("b", 5), _new("c", 2, output_len=1), _new("d", 1)),
        step(op.PreAlloc("a"), [1, 2, 3, 4], decode_requests={"a": _held(1, 4)}),
        step(op.PreAlloc("b"), None, decode_free_rows=1, decode_available=[4]),
        step(op.PreAlloc("c"), [5, 6], decode_requests={"a": _held(1, 4), "c": _held(2, 2)}),
        step(op.PreAlloc("d"), None, decode_available=[2]),
        step(op.Release("decode", "a")),
        step(op.PreAlloc("b"), [7, 8, 1, 2, 3], decode_requests={"b": _held(1, 5), "c": _held(2, 2)}),
        size=8,
        page_size=1,
        max_requests=1,
        pre_alloc_size=1,
        **standard,
    )
    yield EXAMPLES.story(
        "the-last-free-page-is-taken",
        *(_new("a", 5), _new("b", 9), _new("c", 8), step(op.PreAlloc("a"), decode_available=[4])),
        step(op.PreAlloc("b", "a", 4), None, decode_available=[4]),
        step(op.PreAlloc("c", "a", 4), [12, 13, 14, 15], decode_available=[0]),
        size=12,
        **standard,
    )
    index: dict[str, Any] = standard | {"kv": "dsa", "page_size": 64, "size": 256, "max_context_len": 130}
    yield EXAMPLES.story(
        "index-pages-go-with-the-last-send",
        *(step(op.Occupy("prefill", 64)), _new("a", 70), step(op.PreAlloc("a"))),
        step(op.Destination("a"), _pages([1, 2], [1, 2])),
        *(step(op.Prefill("a", 65)), step(op.Send("a"), _pages([2]))),
        *(step(op.Prefill("a", 70)), step(op.Send("a"), _pages([3], [2, 3])), _copied("a", 3, 128 * (24 + 264))),
        **index,
    )
    yield EXAMPLES.story(
        "a-shared-prefix-keeps-its-index-pages",
        *(_new("a", 64), _new("b", 65), step(op.PreAlloc("a")), step(op.PreAlloc("b", "a", 64), [128])),
        *(step(op.Destination("b"), _pages([2], [2])), step(op.Prefill("b", 65))),
        *(step(op.Send("b"), _pages([2], [2])), _copied("b", 2, 64 * (24 + 264))),
        **index,
    )


def _held(row: int, length: int, swa_evicted: int = 0) -> dict[str, int]:
    return {"row": row, "committed": length, "allocated": length, "swa_evicted": swa_evicted}


def _window_stories() -> Iterator[Case]:
    examples = EXAMPLES.but(config={**EXAMPLES.config, **_WINDOW})  # type: ignore[dict-item]
    yield examples.story(
        "only-the-last-window-travels",
        _new("a", 14),
        step(op.PreAlloc("a"), decode_available=[16, 24], decode_requests={"a": _held(1, 14, swa_evicted=8)}),
        step(op.Destination("a"), _pages([1, 2, 3, 4], [1, 2])),
        *(step(op.Prefill("a", 9)), step(op.Send("a"), _pages([1, 2]))),
        *(step(op.Prefill("a", 14)), step(op.Send("a"), _pages([3, 4], [3, 1]))),  # The slide has freed window page 1.
        _copied("a", 4, 4 * 128 + 2 * 64),
        level="standard",
    )
    yield examples.story(
        "a-sampled-token-does-not-move-the-window",
        *(_new("a", 6), step(op.PreAlloc("a")), step(op.Destination("a"), _pages([1, 2], [1, 2]))),
        *(step(op.Prefill("a", 9)), step(op.Send("a"), _pages([1, 2], [1, 2])), _copied("a", 2, 384)),
        level="standard",
    )
    yield examples.story(
        "only-the-tail-needs-window-slots",
        *(_new("a", 19), _new("b", 1)),
        step(op.PreAlloc("a"), decode_available=[12, 0]),
        step(op.PreAlloc("b"), None, decode_available=[12, 0], decode_free_rows=2),
        level="standard",
        size_swa=4,
    )
    yield examples.story(
        "a-tree-gets-a-window-before-its-last-page-edge",
        *(_new("a", 12), step(op.PreAlloc("a"), decode_requests={"a": _held(1, 12, swa_evicted=4)})),
        step(op.Destination("a"), _pages([1, 2, 3], [2])),
        level="standard",
        keep_insert_boundary=True,
    )
    yield examples.story(
        "a-window-stops-at-the-prefix",
        *(_new("a", 4), _new("b", 5), step(op.PreAlloc("a")), step(op.PreAlloc("b", "a", 4), [5])),
        *(step(op.Destination("b"), _pages([5], [5])), step(op.Prefill("b", 5))),
        *(step(op.Send("b"), _pages([5], [5])), _copied("b", 2, 48)),
        level="standard",
        page_size=1,
    )


def _unified_stories() -> Iterator[Case]:
    both = [
        _new("a", 4),
        _new("b", 4),
        *(step(call) for name in "ab" for call in (op.Prefill(name, 4), op.PreAlloc(name))),
    ]
    yield EXAMPLES.story(
        "virtual-slots-are-not-places",
        *both,
        step(op.Release("prefill", "a"), prefill_rows={"b": [8, 9, 10, 11]}),
        step(op.Destination("b"), _pages([10], [3])),
        step(op.Send("b"), _pages([11], [2])),
        _copied("b", 2, 96),
        step(op.Release("decode", "a"), decode_places={"b": [[44, 45, 46, 47], [8, 9, 10, 11]]}),
        **_UNIFIED,
    )
    yield EXAMPLES.story(
        "named-pages-stay-where-they-are",
        *both,
        *(step(op.Destination("b"), _pages([10], [3])), step(op.Send("b"), _pages([10], [3]))),
        *(step(op.Release("prefill", "a")), step(op.Release("decode", "a"))),
        *(step(op.Idle("prefill"), 0), step(op.Idle("decode"), 0), _copied("b", 2, 96)),
        step(op.Idle("decode"), 2, decode_places={"b": [[44, 45, 46, 47], [8, 9, 10, 11]]}),
        level="standard",
        lazy_compaction=True,
        **_UNIFIED,
    )
    yield EXAMPLES.story(
        "a-short-allocation-moves-no-named-page",
        *(_new("a", 24), _new("b", 8), step(op.Prefill("a", 24)), step(op.PreAlloc("a")), step(op.Destination("a"))),
        *(step(op.Send("a")), step(op.Prefill("a", 25)), step(op.Prefill("b", 8), None), step(op.Copy("a"))),
        step(op.Prefill("b", 8), list(range(32, 40))),
        level="standard",
        lazy_compaction=True,
        max_context_len=25,
        **_UNIFIED,
    )


def illegal() -> Iterator[Case]:
    held = [_new("a", 12), step(op.PreAlloc("a"))]
    wrong: dict[str, list[Operation | Call]] = {
        "wrong-allocation": [
            *(*held, _new("b", 6), _new("c", 25), _new("d", 0), _new("e", 24, output_len=2)),
            *(op.PreAlloc(name) for name in "acde"),
            *(op.PreAlloc("b", "a", length) for length in (3, 8)),
        ],
        "no-row": [*held, _new("b", 4), op.Destination("b"), step(op.Destination("a")), op.Send("a")],
        "lists-that-do-not-pair-up": [
            *(op.Join(*pair) for pair in (([1, 2], [3]), ([1], []), ([], [1]), ([-1], [1]), ([1, 2], [0, -1]))),
            *(op.Blocks([1, 2], [3], [0], [0], [8]), op.Blocks([1], [3], [0, 64], [0], [8, 8])),
            op.Blocks([1], [3], [0], [0], [8, 8]),
        ],
    }
    yield from EXAMPLES.each_illegal(wrong)
    yield EXAMPLES.illegal("prefix-in-the-tail", *held, _new("b", 10), op.PreAlloc("b", "a", 8), **_WINDOW)
