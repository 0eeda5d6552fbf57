"""Short stories with literal numbers, which bind the reference too, and illegal calls."""

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import torch

from kvconform.conformance.kit import Examples, step
from kvconform.conformance.pools.dcp import operations as op
from kvconform.conformance.pools.dcp.components import DSA, HOST, MHA, MLA
from kvconform.engine.component import Operation
from kvconform.engine.scenario import Call, Case
from kvconform.engine.tensors import TensorRecord

_TWO_RANKS: dict[str, Any] = {"dcp_size": 2, "size": 4, "page_size": 1, "dtype": "bfloat16", "layer_num": 1}
"""Each rank has the rows 0 to 4, so the slots are 0 to 9."""
_LATENT: dict[str, Any] = {"kv_lora_rank": 1, "qk_rope_head_dim": 1}
_MLA = Examples(MLA, _TWO_RANKS | _LATENT)
_MHA = Examples(MHA, _TWO_RANKS | {"head_num": 1, "head_dim": 1})
_DSA = Examples(DSA, _TWO_RANKS | _LATENT | {"size": 64, "page_size": 64})
_HOST = Examples(HOST, _TWO_RANKS | _LATENT | {"page_size": 2, "host_size": 6})


def _record(values: Sequence[float], *shape: int, dtype: torch.dtype = torch.bfloat16) -> TensorRecord:
    return TensorRecord.of(torch.tensor(values, dtype=dtype).view(shape))


def _marks(slots: list[int], sign: int = 1) -> TensorRecord:
    """A token's value is 10 more than its slot. Its V, or its rope value, is the negative of that."""
    return _record([sign * (10 + slot) for slot in slots], len(slots), 1, 1)


def _store_mla(slots: list[int]) -> op.SetParts:
    return op.SetParts(0, slots, _marks(slots), _marks(slots, -1))


def _store_mha(slots: list[int]) -> op.SetKv:
    return op.SetKv(0, slots, _marks(slots), _marks(slots, -1))


def _holds(field: str, *ranks: list[int]) -> dict[str, Any]:
    """The observations in which each rank has these values, from its row 1 on."""
    records = (msgspec.to_builtins(_record(values, 1, len(values), 1, 1)) for values in ranks)
    return {f"{field}_of_rank_{rank}": record for rank, record in enumerate(records)}


def _each(*results: Any) -> dict[str, Any]:
    return {op.name_of(rank): result for rank, result in enumerate(results)}


def _parts(slots: list[int]) -> dict[str, Any]:
    return {"nope": msgspec.to_builtins(_marks(slots)), "rope": msgspec.to_builtins(_marks(slots, -1))}


def cases() -> Iterator[Case]:
    yield from _row_stories()
    yield from _dsa_stories()
    yield from _host_stories()


def _row_stories() -> Iterator[Case]:
    for examples, store, field in ((_MLA, _store_mla, "latent"), (_MHA, _store_mha, "k")):
        stored = step(store([6, 7, 8, 9]), **_holds(field, [0, 0, 16, 18], [0, 0, 17, 19]))
        yield examples.story(
            "each-rank-stores-its-own-slots",
            step(store([7, 0, 2, 9, 0]), **_holds(field, [12, 0, 0, 0], [0, 0, 17, 19])),
        )
        yield examples.story(
            "rank-1-backs-up-its-rows-3-and-4",
            *(stored, step(op.Backup([6, 7, 8, 9]), name="b")),
            step(op.Restore("b", [4, 5, 2, 3]), **_holds(field, [18, 16, 16, 18], [19, 17, 17, 19])),
            level="standard",
        )
        yield examples.story(
            "the-last-token-of-a-backup-is-on-rank-0",
            *(stored, step(op.Backup([8, 9, 6]), name="b")),
            step(op.Restore("b", [2, 3, 4]), **_holds(field, [18, 16, 16, 18], [19, 0, 17, 19])),
            level="standard",
        )
        yield examples.story(
            "a-move-stays-on-its-rank",
            *(stored, step(op.MoveSlots([3, 7, 6], [7, 9, 8]), **_holds(field, [0, 0, 18, 18], [17, 0, 19, 19]))),
            level="standard",
        )
        yield examples.story(
            "slot-minus-1-is-not-the-last-ranks",
            *(stored, step(store([-1, 3, -1]), **_holds(field, [0, 0, 16, 18], [13, 0, 17, 19]))),
            step(op.MoveSlots([-1, 5, 0], [3, 7, -1]), **_holds(field, [0, 0, 16, 18], [13, 17, 17, 19])),
            level="standard",
        )
    yield _MLA.story(
        "three-ranks-take-turns",
        step(op.Lens([0, 1, 5, 6]), _each([0, 1, 2, 2], [0, 0, 2, 2], [0, 0, 1, 2])),
        step(op.Lens([2, 4], [2, 4]), _each([1, 1], [0, 2], [1, 1])),
        step(op.OwnRows([14, 3, 5, 9, 5]), _each([1, 3], [], [4, 1, 1])),
        step(_store_mla([14, 3, 5, 9])),
        step(op.GetParts(0, [14, 3, 5, 9]), _each(_parts([3, 9]), _parts([]), _parts([14, 5]))),
        dcp_size=3,
        level="standard",
    )
    rows = step(op.WriteRows([7, 0, 2, 8]), _each([-1, -1, 1, 4], [3, -1, -1, -1]))
    yield _MLA.story("other-slots-have-row-minus-1", rows, level="standard")
    yield _MLA.story(
        "a-replicated-pool-holds-every-token",
        step(_store_mla([4, 1]), **_holds("latent", [11, 0, 0, 14], [11, 0, 0, 14])),
        step(op.Backup([4]), name="b"),
        step(op.Restore("b", [3]), **_holds("latent", [11, 0, 14, 14], [11, 0, 14, 14])),
        dcp_replicated=True,
        level="standard",
    )


def _index_keys(slots: list[int]) -> op.SetIndex:
    """A key's scale is its slot."""
    keys = TensorRecord.of(torch.ones(len(slots), 128).to(torch.float8_e4m3fn))
    return op.SetIndex(0, slots, keys, _record(slots, len(slots), dtype=torch.float32))


def _scales(held: dict[int, int]) -> dict[str, Any]:
    """The observations in which both ranks have these scales at these slots. Slot 0 is not observed."""
    scales = torch.tensor([held.get(slot, 0) for slot in range(1, 256)], dtype=torch.float32)
    record = msgspec.to_builtins(TensorRecord.of(scales.view(torch.uint8).view(1, -1, 1, 4)))
    return {f"index_scale_of_rank_{rank}": record for rank in range(2)}


def _dsa_stories() -> Iterator[Case]:
    """Each rank has 128 rows, and the one widened page has the slots 128 to 255."""
    stored = step(_index_keys([128, 129, 255]), **_scales({128: 128, 129: 129, 255: 255}))
    yield _DSA.story("every-rank-has-the-index-key-of-the-last-slot", stored)
    yield _DSA.story(
        "a-backup-has-the-index-keys-of-all-ranks",
        *(stored, step(op.Backup([128, 129]), name="b")),
        step(op.Restore("b", [192, 193]), **_scales({128: 128, 129: 129, 192: 128, 193: 129})),
        level="standard",
    )


def _host_stories() -> Iterator[Case]:
    """Each rank has 6 host rows in pages of 2, so there are 12 host slots in widened pages of 4."""
    yield _HOST.story(
        "host-pages-are-widened",
        step(op.Alloc(8), _each(*[list(range(8))] * 2), available_size=[4, 4], logical_size=[12, 12], size=[6, 6]),
        step(op.Alloc(8), _each(None, None)),
        step(op.Free([0, 1, 2, 3]), _each(4, 4), available_size=[8, 8]),
        step(op.Alloc(8), _each(*[[8, 9, 10, 11, 0, 1, 2, 3]] * 2)),
        step(op.Clear(), available_size=[12, 12]),
    )
    pages = [_record([1, -1, 3, -3], 4), _record([2, -2, 4, -4], 4)]
    yield _HOST.story(
        "each-rank-transfers-its-own-rows",
        step(op.SetPage(8, pages)),
        step(op.ToDevice([8, 9, 10, 11], [4, 5, 6, 7], 0), **_holds("device_latent", [0, 1, 3, 0, 0], [0, 2, 4, 0, 0])),
        step(op.ToHost([4, 5, 6, 7], [4, 5, 6, 7])),
        step(op.GetPage(4), _each(*map(msgspec.to_builtins, pages))),
        level="standard",
    )


def illegal() -> Iterator[Case]:
    saved = step(op.Backup([6, 7, 8]), name="b")
    common: dict[str, list[Operation | Call]] = {
        "slots-out-of-turn": [op.Backup([7, 8]), op.Backup([6, 8]), saved, op.Restore("b", [3, 4, 5])],
        "wrong-restore": [saved, op.Restore("b", [2, 3]), op.Restore("b", [2, 3, 4, 5]), op.Restore("b", [2, 3, 2])],
        "past-the-last-rank": [op.Backup([10, 11]), op.OwnRows([10]), op.OwnRows([-1]), op.MoveSlots([3], [11])],
        "wrong-move": [op.MoveSlots([2], [3]), op.MoveSlots([3, 3], [5, 7]), op.MoveSlots([2, 4], [6])],
        "source-is-padding": [op.MoveSlots([3], [-1])],
        "wrong-lengths": [op.Lens([-1]), op.Lens([1], [-1]), op.Lens([1, 2], [0])],
    }
    stores = [_store_mla([2, 3, 3]), _store_mla([2, 10]), _store_mla([2, -2]), op.WriteRows([10]), op.WriteRows([-2])]
    yield from _MLA.but(fill=0).each_illegal({**common, "wrong-store": stores})
    yield _MHA.but(fill=0).illegal("wrong-store", _store_mha([2, 2, 3, 3]), _store_mha([10, 11]))
    off_the_page = op.Backup([130, 131]), op.Backup([128, 131]), op.Backup([0, 1])
    yield _DSA.but(fill=0).illegal("not-a-row", *off_the_page, _index_keys([256]))
    page = _record([0] * 4, 4)
    yield from _HOST.but(fill=0).each_illegal(
        {
            "part-of-a-widened-page": [op.Alloc(2), op.GetPage(2), op.GetPage(12), op.SetPage(1, [page, page])],
            "wrong-transfer": [
                *(op.ToHost([0, 1, 2], [4, 5, 6]), op.ToHost([1, 2], [4, 5]), op.ToHost([0, 1], [5, 6])),
                *(op.ToHost([0, 1, 0, 3], [4, 5, 6, 7]), op.ToHost([0, 13], [4, 5]), op.ToHost([0, 1], [4, 13])),
                *(op.ToDevice([0, 1, 2, 3], [4, 5, 4, 7], 0), op.ToDevice([0, 1], [4, 5, 6, 7], 0)),
            ],
        }
    )
