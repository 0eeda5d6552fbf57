"""The builders, used as a port's own tests would use them."""

from functools import partial
from random import Random

import pytest
import torch

from kvconform.conformance.compressor.plans import DECODE, WRITE
from kvconform.fixtures import make_legacy_context, make_paged_context, make_state_pool, to_seq_extend
from kvconform.reference.compressor import compress_forward

CONTEXTS = {
    "legacy": make_legacy_context,
    **{kind: partial(make_paged_context, tables=kind) for kind in ("identity", "shuffled", "allocator")},
    "0.5.14": partial(make_paged_context, tables="shuffled", c128_slot_rule="tables"),
}


def test_the_defaults_are_those_of_a_server():
    four, many = (make_paged_context(2, ratio, device="cpu") for ratio in (4, 128))
    assert (four.head_dim, four.swa_page_size, four.ring_size, many.ring_size) == (512, 256, 8, 128)
    assert four.req_to_token.shape == (16, 8192)
    assert (four.state_loc(1, 259), four.num_pages) == (75, 97)
    assert (many.state_loc(1, 259), many.num_pages) == (131, 19)
    assert make_paged_context(2, 128, device="cpu", c128_slot_rule="tables").state_loc(1, 259) == 9 * 128 + 3
    assert [make_legacy_context(3, ratio).pages_per_req for ratio in (4, 128)] == [2, 1]
    pool = make_state_pool(3, 4, 5, "cpu")
    assert (pool.shape, pool.dtype, pool.any()) == ((3, 4, 20), torch.float32, False)
    assert make_state_pool(3, 128, 5).shape == (3, 128, 10)
    seq_lens, extend_lens, num_q_tokens = to_seq_extend([(9, 4), (2, 1)])
    assert (seq_lens.tolist(), extend_lens.tolist(), num_q_tokens, seq_lens.dtype) == ([9, 2], [4, 1], 5, torch.int64)


@pytest.mark.parametrize("ratio", [4, 128])
@pytest.mark.parametrize("kind", CONTEXTS)
@pytest.mark.parametrize("backend", ["reference", "torch"])
def test_state_loc_is_where_the_plans_write(backend, kind, ratio):
    context, seq_lens = CONTEXTS[kind](3, ratio, device="cpu", backend=backend), [1, 258, 2047]
    due = [context.state_loc(b, seq_len - 1) for b, seq_len in enumerate(seq_lens)]
    assert len(set(due)) == 3
    assert max(due) < context.num_pages * ratio
    assert DECODE.read(context.make_decode_plan(torch.tensor(seq_lens)).plan_d)["write_loc"].tolist() == due
    plan = context.make_prefill_plan(*to_seq_extend((seq_len, 1) for seq_len in seq_lens))
    assert WRITE.read(plan.plan_w)["write_loc"].tolist() == due


@pytest.mark.parametrize("kind", ["legacy", "identity"])
def test_a_decode_plan_takes_its_lengths_once_under_either_name(kind):
    context, lengths = CONTEXTS[kind](2, 4, device="cpu"), torch.tensor([3, 258])
    due = [context.state_loc(0, 2), context.state_loc(1, 257)]
    for name in ("seq_lens", "seq_lens_gpu"):
        assert DECODE.read(context.make_decode_plan(**{name: lengths}).plan_d)["write_loc"].tolist() == due
    for named in ({}, {"seq_lens": lengths, "seq_lens_gpu": lengths}):
        with pytest.raises(TypeError, match="takes the lengths once"):
            context.make_decode_plan(**named)


@pytest.mark.parametrize("kind", ["shuffled", "allocator"])
def test_other_tables_follow_the_seed_and_give_each_token_a_slot_of_its_own(kind):
    first, again, other = (make_paged_context(2, 4, device="cpu", tables=kind, seed=seed) for seed in (1, 1, 2))
    assert torch.equal(first.req_to_token, again.req_to_token)
    assert not torch.equal(first.req_to_token, other.req_to_token)
    full_slots = first.req_to_token[:2, :2048].long()
    assert not torch.equal(first.full_to_swa[full_slots], full_slots)
    assert len(first.full_to_swa[full_slots].unique()) == 4096


@pytest.mark.parametrize(("kind", "ratio"), [("legacy", 4), ("allocator", 4), ("identity", 128), ("0.5.14", 128)])
def test_random_cuts_give_the_rows_of_one_whole_prefill(kind, ratio):
    context, length, random = CONTEXTS[kind](1, ratio, 2, device="cpu", backend="reference"), 530, Random(0)
    generator, unused = torch.Generator().manual_seed(0), make_state_pool(context.num_pages, ratio, 2, "cpu")
    tokens = torch.randn(length, unused.shape[-1], generator=generator)
    ape = torch.randn(8 if ratio == 4 else 128, 2, generator=generator)

    def rows(cuts):
        pool, outputs = torch.full_like(unused, torch.nan), []
        for start, stop in zip([0, *cuts], [*cuts, length], strict=True):
            if stop == start + 1:
                plan = context.make_decode_plan(torch.tensor([stop]))
            else:
                plan = context.make_prefill_plan(*to_seq_extend([(stop, stop - start)]))
            out = compress_forward(pool, tokens[start:stop], ape, plan, head_dim=2, compress_ratio=ratio)
            outputs.append(out[: stop // ratio - start // ratio])
        return torch.cat(outputs)

    whole = rows([])
    assert whole.shape == (length // ratio, 2)
    for count in (3, 40, 300):
        assert torch.equal(rows(sorted(random.sample(range(1, length), count))), whole)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: make_legacy_context(0, 4), "at least 1"),
        (lambda: make_legacy_context(1, 8), "compress_ratio"),
        (lambda: make_legacy_context(1, 4).state_loc(1, 0), "no request 1"),
        (lambda: make_state_pool(1, 8, 1), "compress_ratio"),
        (lambda: make_paged_context(17, 4), "num_reqs_capacity"),
        (lambda: make_paged_context(1, 4, num_swa_pages_per_req=33), "max_tokens_per_req"),
        (lambda: make_paged_context(1, 4, ring_size=6), "ring_size 6"),
        (lambda: make_paged_context(1, 4, tables="random"), "tables must be one of"),
        (lambda: make_paged_context(1, 4).make_decode_plan(torch.tensor([2049])), "owns 2048 tokens"),
    ],
)
def test_bad_arguments_get_their_cause(call, cause):
    with pytest.raises((ValueError, IndexError), match=cause):
        call()
