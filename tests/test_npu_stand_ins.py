"""The stand-ins for Ascend's operators do what is promised, and refuse the rest before they write."""

import pytest
import torch

from kvconform.devices.ascend_operators import StandIns, UnpromisedCallError


def ones(*shape, dtype=torch.float16):
    return torch.ones(shape, dtype=dtype)


def slots(*values):
    return torch.tensor(values, dtype=torch.int32)


def scatter_arguments(dtype=torch.float16):
    target = torch.zeros(8, 2, 3, dtype=dtype)
    return {"target": target, "indices": slots([5], [2]), "updates": ones(2, 2, 3, dtype=dtype)}


def cache_arguments(dtype=torch.float16):
    caches = {"key_cache": torch.zeros(2, 4, 2, 3, dtype=dtype), "value_cache": torch.zeros(2, 4, 2, 5, dtype=dtype)}
    return {
        "key": ones(2, 2, 3, dtype=dtype),
        "value": ones(2, 2, 5, dtype=dtype),
        "slot_indices": slots(5, 2),
    } | caches


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.int8, torch.bool])
def test_a_scatter_replaces_the_selected_slices_of_a_strided_input(dtype):
    memory = torch.zeros(3, 2, 4, dtype=dtype)
    target = memory[..., ::2]
    indices = torch.tensor([[[2, 0]], [[0, 1]]])
    updates = torch.tensor([[[1, 0]], [[1, 1]]], dtype=dtype)
    assert StandIns().npu_scatter_nd_update_(target, indices, updates) is target
    assert memory.nonzero().tolist() == [[0, 1, 0], [0, 1, 2], [2, 0, 0]]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.int8])
def test_a_token_goes_to_its_page_and_offset_in_both_caches(dtype):
    arguments = cache_arguments(dtype)
    arguments["value"][1] = 7
    StandIns()._npu_reshape_and_cache(**arguments)
    assert arguments["key_cache"].sum((2, 3)).tolist() == [[0, 0, 6, 0], [0, 6, 0, 0]]
    assert arguments["value_cache"].sum((2, 3)).tolist() == [[0, 0, 70, 0], [0, 10, 0, 0]]


def test_any_writer_of_slot_0_may_win():
    operators, target, winners = StandIns(), torch.zeros(2), set()
    for _ in range(40):
        operators.npu_scatter_nd_update_(target, slots([0], [0], [1], [0]), torch.tensor([1.0, 2.0, 3.0, 4.0]))
        winners.add(tuple(target.tolist()))
    assert winners == {(1, 3), (2, 3), (4, 3)}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        *((scatter_arguments(dtype), "does not list") for dtype in (torch.uint8, torch.int32, torch.float8_e4m3fn)),
        ({"updates": ones(2, 2, 3, dtype=torch.bfloat16)}, "differ in dtype"),
        ({"indices": slots([5], [2]).short()}, "not int32 or int64"),
        ({"indices": slots(5, 2)}, "fewer than 2 dimensions"),
        ({"indices": slots([1, 1, 1, 1])}, "4 coordinates"),
        ({"target": torch.zeros([1] * 9, dtype=torch.float16)}, "9 dimensions"),
        ({"updates": ones(2, 6)}, "shape of the updates"),
        ({"updates": ones(1, 2, 3)}, "shape of the updates"),
        ({"indices": slots([5], [8])}, "out of range"),
        ({"indices": slots([5], [-1])}, "negative"),
        ({"indices": slots([5, 2]), "updates": ones(1, 3)}, "out of range"),
        ({"indices": slots([5], [5])}, "repeated"),
        ({"indices": slots().view(0, 1), "updates": ones(0, 2, 3)}, "empty"),
        ({"target": torch.zeros(8, 1, 2, 3, dtype=torch.float16), "updates": ones(2, 1, 2, 3)}, "FIA view"),
        ({"updates": ones(2, 2, 3).to("meta")}, "CPU tensors"),
    ],
)
def test_a_scatter_refuses_what_is_not_promised(change, cause):
    arguments = scatter_arguments() | change
    with pytest.raises(UnpromisedCallError, match=cause):
        StandIns().npu_scatter_nd_update_(*arguments.values())
    assert not arguments["target"].view(torch.uint8).any()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        *((cache_arguments(dtype), "does not list") for dtype in (torch.float32, torch.uint8, torch.float8_e5m2)),
        ({"value": ones(2, 2, 5, dtype=torch.bfloat16)}, "differ in dtype"),
        ({"slot_indices": slots(5, 2).long()}, "not int32"),
        ({"slot_indices": slots([5], [2])}, "not a vector"),
        ({"key_cache": torch.zeros(8, 2, 3, dtype=torch.float16)}, "a cache is not"),
        ({"value_cache": torch.zeros(4, 2, 2, 5, dtype=torch.float16)}, "shape of the value cache"),
        ({"key": ones(2, 6)}, "shape of the key"),
        ({"value": ones(3, 2, 5)}, "shape of the value"),
        ({"key": ones(2, 4, 3)[:, :2]}, "not contiguous"),
        ({"value": ones(2, 2, 10)[..., ::2]}, "not contiguous"),
        ({"slot_indices": slots(5, 0, 2)[::2]}, "not contiguous"),
        ({"key_cache": torch.zeros(2, 8, 2, 3, dtype=torch.float16)[:, :4]}, "not contiguous"),
        ({"slot_indices": slots(5, 8)}, "out of range"),
        ({"slot_indices": slots(5, -1)}, "negative"),
        ({"slot_indices": slots(5, 5)}, "repeated"),
        ({"slot_indices": slots(), "key": ones(0, 2, 3), "value": ones(0, 2, 5)}, "empty"),
    ],
)
def test_reshape_and_cache_refuses_what_is_not_promised(change, cause):
    arguments = cache_arguments() | change
    with pytest.raises(UnpromisedCallError, match=cause):
        StandIns()._npu_reshape_and_cache(**arguments)
    assert not any(arguments[name].view(torch.uint8).any() for name in ("key_cache", "value_cache"))


def test_rows_from_the_written_tensor_itself_are_refused():
    target = torch.zeros(8, 2, 3)
    with pytest.raises(UnpromisedCallError, match="overlaps"):
        StandIns().npu_scatter_nd_update_(target, slots([5], [2]), target[6:])
