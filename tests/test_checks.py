"""The comparison and the invariants, given wrong answers."""

from dataclasses import replace

import pytest
import torch

from kvconform.backends import load_backend
from kvconform.conformance.catalog import all_cases
from kvconform.engine.runner import run
from kvconform.engine.values import Data, Indices, difference
from kvconform.reference.allocators.free_list import FreeList
from kvconform.reference.allocators.paged import PagedAllocator
from kvconform.reference.allocators.swa import SwaAllocator
from kvconform.reference.backend import REFERENCE
from kvconform.reference.pools import mha
from kvconform.reference.pools.base import KvPool
from kvconform.reference.pools.req_to_token import ReqToTokenPool

CASES = {case.id: case for case in all_cases()}


@pytest.mark.parametrize(
    ("due", "seen"),
    [
        (Data(torch.tensor([0.0])), Data(torch.tensor([-0.0]))),
        (Data(torch.zeros(2)), Data(torch.zeros(2, dtype=torch.int32))),
        (Data(torch.zeros(2)), Data(torch.zeros(1, 2))),
        (Indices(torch.tensor([1])), Indices(torch.tensor([1], dtype=torch.int32))),
        (Indices(torch.tensor([1])), Indices([1])),
        (Indices(torch.tensor([1])), None),
        (None, Indices(torch.tensor([1]))),
        ([1], [True]),
        ([1], [1.0]),
        ({"k": 1}, {"k": 1, "v": 1}),
    ],
)
def test_values_that_only_look_equal_differ(due, seen):
    assert difference(due, seen) is not None


def test_equal_nans_and_a_declared_index_width_match():
    assert difference(Data(torch.tensor([torch.nan])), Data(torch.tensor([torch.nan]))) is None
    due, narrow = Indices(torch.tensor([1]), declared_width=True), Indices(torch.tensor([1], dtype=torch.int32))
    assert difference(due, narrow, torch.int32) is None
    assert difference(due, due, torch.int32) is not None


@pytest.mark.parametrize(
    ("owner", "name", "wrap", "case", "rule"),
    [
        (FreeList, "put_back", lambda put: lambda self, pages: put(self, pages[1:]), "token", "allocator.conserved"),
        (
            FreeList,
            "put_back",
            lambda put: lambda self, pages: put(self, [0] * len(pages)),
            "token",
            "allocator.one-owner",
        ),
        (
            FreeList,
            "take",
            lambda take: lambda self, n, estimate: take(self, n, estimate) if n < 9 else None,
            "token",
            "allocator.refusal",
        ),
        (PagedAllocator, "extend", lambda extend: lambda *call: extend(*call).flip(0), "paged", "allocator.contiguous"),
        (SwaAllocator, "_unmap", lambda _: SwaAllocator.peers_of, "swa", "allocator.mapping"),
        (ReqToTokenPool, "free_rows", lambda free: lambda self, rows: free(self, rows[1:]), "table", "table.one-owner"),
        (
            ReqToTokenPool,
            "write",
            lambda write: lambda self, at, values: write(self, at, values // 2),
            "table",
            "table.cells",
        ),
        (ReqToTokenPool, "get_last_loc", lambda get: lambda *call: get(*call).clamp(min=0), "table", "table.last-loc"),
        (KvPool, "move_kv_cache", lambda move: lambda self, to, of: move(self, to[1:], of[1:]), "pool", "pool.move"),
        (KvPool, "get_cpu_copy", lambda get: lambda self, at: get(self, at.flip(0)), "pool", "pool.move"),
        (mha, "cast", lambda cast: lambda rows, dtype, scale: cast(rows.float(), dtype, scale), "cast", "pool.store"),
    ],
)
def test_an_invariant_catches_a_mistake_that_both_sides_share(monkeypatch, owner, name, wrap, case, rule):
    case_id = {
        "token": "allocator.token/traffic/page1",
        "paged": "allocator.paged/sweep/extend-page4",
        "swa": "allocator.swa/sweep/slide-page4",
        "table": "pool.req_to_token/traffic/mixed",
        "pool": "pool.mha/sweep/wide-rows",
        "cast": "pool.mha/cast/bfloat16-to-float8_e4m3fn-in-range-scale0.3",
    }[case]
    monkeypatch.setattr(owner, name, wrap(getattr(owner, name)))
    assert run(CASES[case_id].scenario(0), REFERENCE, REFERENCE).failure.rule.id == rule


def test_a_backend_is_not_held_to_what_it_does_not_declare():
    modest = replace(load_backend("torch"), strided_indices=False, checks_calls=False, follows_options=False)
    for case in ("traffic/strided-indices", "illegal/free-page", "story/merge-by-exact-count"):
        assert CASES[f"allocator.paged/{case}"].scenario(0).unsupported(modest)
    assert CASES["allocator.paged/story/merge-by-tokens"].scenario(0).unsupported(modest) is None
