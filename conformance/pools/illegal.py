"""Calls that break a precondition. With `debug` on, each is refused, and not one byte changes."""

from collections.abc import Iterator
from typing import Any

from kvconform.conformance.kit import Examples
from kvconform.conformance.pools import operations as op
from kvconform.conformance.pools.components import MHA, MLA
from kvconform.conformance.pools.stories import rows
from kvconform.contract import MhaConfig, MlaConfig
from kvconform.engine.component import Operation
from kvconform.engine.scenario import Call, Case


def cases() -> Iterator[Case]:
    one, two, wide = rows("float16", [1], [2]), rows("float16", [1, 2], [3, 4]), rows("float32", [1], [2])
    common: dict[str, Any] = {"size": 8, "page_size": 4, "dtype": "float16", "layer_num": 2, "start_layer": 3}
    mha = MhaConfig(**common, head_num=1, head_dim=1)
    mla = MlaConfig(**common, kv_lora_rank=1, qk_rope_head_dim=1)
    for component, config, write in ((MHA, mha, op.SetKv), (MLA, mla, op.SetParts)):
        wrong: dict[str, list[Operation]] = {
            "slot-out-of-range": [
                *(write(3, [4, slot], one, one) for slot in (12, -2)),
                *(op.MoveSlots([4], [12]), op.MoveSlots([12], [4]), op.Backup([12]), op.Restore("b", [4, 12])),
            ],
            "repeated-slot": [
                *(write(3, [slot, slot], one, one) for slot in (1, 5, 11)),
                *(op.MoveSlots([5, 5], [6, 7]), op.Restore("b", [5, 5])),
            ],
            "layer-out-of-range": [write(2, [4, 5], one, one), write(5, [4, 5], one, one), op.Read(2, [4])],
            "wrong-shape": [
                *(write(3, [4, 5], one, two), write(3, [4], one, one)),
                *(op.MoveSlots([4, 5], [6]), op.Restore("b", [4])),
            ],
        }
        if component is MHA:
            wrong["wrong-commit"] = [op.SetPrefixes(3, [4, 5], one, one, commit_lens=[count]) for count in (-1, 3)]
            wrong["mixed-dtypes"] = [op.SetKv(3, [4, 5], one, wide)]
            wrong["wrong-scale"] = [op.SetKv(3, [4, 5], wide, wide, 1.0, scale) for scale in (0.0, -1.0, 1e39)]
        yield from Examples(component, config, [Call(op.Backup([6, 7]), name="b")], fill=0).each_illegal(wrong)
