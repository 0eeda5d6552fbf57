"""Speculative decoding's index functions, beyond what their cases show: with real pools, and as a port's kernels."""

from collections import defaultdict
from dataclasses import replace
from random import Random
from types import SimpleNamespace

import pytest
import torch

from kvconform.backends import load_backend, with_kernels
from kvconform.conformance.lifecycle.speculative import operations as op
from kvconform.conformance.lifecycle.speculative.family import FAMILY
from kvconform.contract import IllegalCallError, MhaConfig, PagedConfig, ReqToTokenConfig
from kvconform.contract.lifecycle.speculative import SpeculativeConfig
from kvconform.engine.errors import BadInputError
from kvconform.engine.plan import plan
from kvconform.engine.runner import run
from kvconform.engine.scenario import Call
from kvconform.optimized.kernels.portable.speculative import KERNELS
from kvconform.reference.backend import REFERENCE
from tests.test_kernels import record_launches, specialization

CPU = torch.device("cpu")
NAME = SpeculativeConfig.component
CASES = {case.id.partition("/")[2]: case for case in FAMILY.cases()}
CONFIG = SpeculativeConfig(size=256, page_size=4, max_requests=3, max_context_len=40)
STORY = CASES["story/accepted-tokens-move-to-the-front"].scenario(0)


@pytest.mark.parametrize("name", ["reference", "torch", "triton", "npu"])
def test_accepted_tokens_read_back_from_a_real_pool(name):
    """Three rounds of reserve, draft, verify and move, on the backend's own allocator, table and pool."""
    backend, random, layer, width = load_backend(name, "cpu"), Random(0), SimpleNamespace(layer_id=0), 5
    pool = backend.create(MhaConfig(size=256, page_size=4, dtype="float16", layer_num=1, head_num=1, head_dim=1))
    allocator = backend.create(PagedConfig(size=256, page_size=4), kvcache=pool)
    table = backend.create(ReqToTokenConfig(size=3, max_context_len=40))
    functions, cells, rows = backend.create(CONFIG), table.req_to_token, torch.tensor([3, 1, 2])
    numbers, tokens, reserved = iter(range(1, 2000)), [[], [], []], torch.zeros(3, dtype=torch.int64)

    def write(slots):
        values = torch.tensor([next(numbers) for _ in slots], dtype=torch.float16).view(-1, 1, 1)
        pool.set_kv_buffer(layer, slots, values, -values)
        return values.flatten().tolist()

    for _ in range(3):
        seq_lens = torch.tensor([*map(len, tokens)])
        ends, last = (seq_lens + 19) // 4 * 4, table.get_last_loc(rows, reserved)
        slots = allocator.alloc_extend(reserved, reserved, ends, ends, last, int((ends - reserved).sum()))
        functions.assign_req_to_token_pool_func(rows, cells, reserved, ends, slots, 3)
        reserved = ends
        write(functions.prepare_draft_cache_locs(pool, rows, cells, seq_lens, 2, 2, 4))
        written = write(
            windows := functions.assign_extend_cache_locs_uniform_func(rows, cells, seq_lens, 3, width, CPU)
        )
        paths = [[0, *sorted(random.sample(range(1, width), count))] for count in random.sample([0, 2, 4], 3)]
        paths = [[request * width + token for token in path] for request, path in enumerate(paths)]
        functions.move_accept_tokens_to_target_kvcache(
            SimpleNamespace(req_to_token_pool=table, req_pool_indices=rows, seq_lens=seq_lens, out_cache_loc=windows),
            torch.tensor([path + [-1] * (width - len(path)) for path in paths]),
            torch.tensor([len(path) - 1 for path in paths]),
            allocator,
        )
        for row, own, path in zip(rows, tokens, paths, strict=True):
            own += [written[index] for index in path]
            keys, values = (each.flatten()[cells[row, : len(own)].long()] for each in pool.get_kv_buffer(0))
            assert keys.tolist() == (-values).tolist() == own


@pytest.mark.parametrize("kernel", vars(KERNELS))
def test_a_port_can_replace_each_kernel(kernel):
    scenario = CASES["sweep/the-end-of-the-table"].scenario(0)
    right = with_kernels("port", CPU, **{f"speculative_{kernel}": lambda *given: getattr(KERNELS, kernel)(*given)})
    assert run(scenario, REFERENCE, right).failure is None
    assert right.own_kernels[f"speculative_{kernel}"]
    idle = with_kernels("port", CPU, **{f"speculative_{kernel}": lambda *_: (torch.tensor([0]),) * 2})
    assert run(scenario, REFERENCE, idle).failure.rule.id.startswith("speculative.")


def test_a_port_that_reads_targets_from_the_table_passes_if_it_leaves_out_reused_rows():
    port = load_backend("kvconform.faults:move_targets_from_a_reused_row", "cpu")
    case, left_out = CASES["traffic/page16"], [(NAME, op.MoveAfterReuse.op)]
    assert run(case.scenario(0), REFERENCE, port).failure.rule.id == "speculative.move"
    (scenario,) = plan(case, 0, replace(REFERENCE, left_out=left_out)).scenarios
    made = run(scenario, REFERENCE, replace(port, left_out=left_out))
    assert made.failure is None
    assert made.operations[op.MoveAccepted.op]


def test_a_move_in_rows_that_were_never_reserved_is_bad_input():
    with pytest.raises(BadInputError, match="is not in a reserved page"):
        run(replace(STORY, steps=STORY.steps[1:]), REFERENCE, None)
    elsewhere = op.MoveAccepted([[0, 1]], [50, 51], [1], [3], [0])
    with pytest.raises(BadInputError, match="is not the slots that follow"):
        run(replace(STORY, steps=[STORY.steps[0], Call(elsewhere)]), REFERENCE, None)


def test_no_batch_tree_or_page_size_causes_a_recompile():
    variants = defaultdict(set)
    for launch in record_launches(CASES[f"sweep/{name}"] for name in ("every-partial-page", "the-end-of-the-table")):
        variants[launch[0].__name__].add(specialization(*launch))
    counts = {name: len(each) for name, each in variants.items()}
    assert counts.pop("copy_runs_kernel") <= 8  # Its callers differ in their dtypes.
    assert counts == {"read_branches_kernel": 1, "tail_copies_kernel": 1, "pack_accepted_kernel": 1}


@pytest.mark.parametrize("name", ["torch", "triton"])
def test_cells_past_32_bits_are_reached_with_int32_rows(name):
    """The table's memory is never touched, other than the cells that are written."""
    try:
        table = torch.empty((2**15 + 2, 2**16), dtype=torch.int32)
    except RuntimeError:
        pytest.skip("this machine cannot map 8 GiB")
    functions = load_backend(name, "cpu").create(CONFIG)
    rows, starts, slots = (torch.tensor(each, dtype=torch.int32) for each in ([2**15 + 1], [7], [40, 41]))
    functions.assign_req_to_token_pool_func(rows, table, starts, starts + 2, slots, 1)
    assert table[-1, 7:9].tolist() == [40, 41]
    assert functions.assign_extend_cache_locs_uniform_func(rows, table, starts, 1, 2, CPU).tolist() == [40, 41]


def test_shapes_are_checked_without_debug():
    functions, one = load_backend("triton", "cpu").create(CONFIG), torch.tensor([1])
    with pytest.raises(IllegalCallError, match="a vector of 1 slots is too short for 4"):
        functions.assign_draft_cache_locs_contiguous_func(one, torch.zeros(2, 8, dtype=torch.int32), one, one, 2, 2)
    with pytest.raises(IllegalCallError, match="size is 4, but there are 1 accept indices"):
        functions.fill_accept_out_cache_loc_func(one, one, one, 4)
